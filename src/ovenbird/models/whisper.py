"""Whisper: an encoder that hears one window of audio, and a decoder that attends to it.

Tensors have OpenAI's names, as in whisper.cpp's files. Unprefixed sizes are the decoder's.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ovenbird import graph as g
from ovenbird.formats.fields import Fields
from ovenbird.formats.model_file import ModelFile
from ovenbird.graph import Graph, Node
from ovenbird.models.layers.basic import flatten, heads, layer_norm, linear
from ovenbird.models.reader import MAX_LAYERS, Reader

# The alignment heads are those of the cross-attention that follow the sound, written as layer.head.
# whisper.cpp's files do not name them. These are OpenAI's, by layers, heads and the size of the vocabulary.
# large-v1 has the sizes of large-v2, and is taken for it.
_PUBLISHED = {
    (4, 6, 51864): "1.0 2.0 2.5 3.0 3.1 3.2 3.3 3.4",
    (4, 6, 51865): "2.2 3.0 3.2 3.3 3.4 3.5",
    (6, 8, 51864): "3.3 4.7 5.1 5.5 5.7",
    (6, 8, 51865): "3.1 4.2 4.3 4.7 5.1 5.2 5.4 5.6",
    (12, 12, 51864): "6.6 7.0 7.3 7.8 8.2 8.5 8.7 9.0 9.4 9.8 9.10 10.0 10.1 10.2 10.3 10.6 10.11 11.2 11.4",
    (12, 12, 51865): "5.3 5.9 8.0 8.4 8.7 8.8 9.0 9.7 9.9 10.5",
    (24, 16, 51864): "11.4 14.1 14.12 14.14 15.4 16.0 16.4 16.9 17.12 17.14 18.7 18.10 18.15 20.0 20.3 20.9 20.14 "
    "21.12",
    (24, 16, 51865): "13.15 15.4 15.15 16.1 20.0 23.4",
    (32, 20, 51865): "10.12 13.17 16.11 16.12 16.13 17.15 17.16 18.4 18.11 18.19 19.11 21.2 21.3 22.3 22.9 22.12 23.5 "
    "23.7 23.13 25.5 26.1 26.12 27.15",
    (32, 20, 51866): "7.0 10.17 12.18 13.12 16.1 17.14 19.11 21.4 24.1 25.6",
    (4, 20, 51866): "2.4 2.11 3.3 3.6 3.11 3.14",
}
FRAMES_PER_POSITION = 2
TOKEN_TABLE = "decoder.token_embedding.weight"

_EPSILON = 1e-5
_TAPS = 3
_TEXT_ALIGNMENT = 32  # the text starts on a page of its own, so that no page of sound is ever copied
_MAX_POSITIONS = 2048
_MAX_HEADS = 64
_MAX_MEL_BINS = 256
_WITHOUT_BIAS = (".key.weight", TOKEN_TABLE, "decoder.proj.weight")

_CHECKPOINT_SIZES = {
    "vocab_size": "vocab_size",
    "mel_bins": "num_mel_bins",
    "embedding_length": "d_model",
    "encoder.context_length": "max_source_positions",
    "encoder.head_count": "encoder_attention_heads",
    "encoder.block_count": "encoder_layers",
    "context_length": "max_target_positions",
    "head_count": "decoder_attention_heads",
    "block_count": "decoder_layers",
}
_CHECKPOINT_NAMES = {  # applied in this order
    r"^model\.": "",
    r"^proj_out": "decoder.proj",
    r"^encoder\.layer_norm": "encoder.ln_post",
    r"^decoder\.layer_norm": "decoder.ln",
    r"embed_positions\.weight": "positional_embedding",
    r"embed_tokens": "token_embedding",
    r"\.layers\.": ".blocks.",
    r"final_layer_norm": "mlp_ln",
    r"_layer_norm": "_ln",
    r"self_attn": "attn",
    r"encoder_attn": "cross_attn",
    r"q_proj": "query",
    r"k_proj": "key",
    r"v_proj": "value",
    r"out_proj": "out",
    r"fc1": "mlp.0",
    r"fc2": "mlp.2",
}


@dataclass(frozen=True)
class Whisper:
    """A Whisper model's two graphs, and its sizes.

    The encoder takes "mel" [1, mel_bins, frames]. It gives "hidden", and rows for each array of the decoder's cache.
    Those rows fill the first positions of the decoder's sequence, and its text has `context` more from `text_start`.
    It gives "logits", and the "queries" of the alignment heads, whose `aligning_keys` are an array and a head each.
    """

    encoder: Graph
    decoder: Graph
    mel_bins: int
    frames: int
    text_start: int
    context: int
    vocabulary_size: int
    aligning_keys: list[tuple[str, int]]
    encoder_of: Callable[[int], Graph]  # the same encoder, for a window of fewer frames


def build_whisper(file: ModelFile) -> Whisper:
    metadata = {**file.metadata, "whisper.attention.layer_norm_epsilon": _EPSILON}
    model = Reader(replace(file, metadata=metadata), "whisper", None)
    for name in file.tensors:  # to the shared layers a bias is optional, which would let a damaged file pass
        bias = name.removesuffix("weight") + "bias"
        if name.endswith(".weight") and not name.endswith(_WITHOUT_BIAS) and not model.has(bias):
            raise model.damaged(f"the tensor {bias} is missing")
    bins = model.count("mel_bins", least=8, most=_MAX_MEL_BINS)
    frames = FRAMES_PER_POSITION * model.count("encoder.context_length", most=_MAX_POSITIONS)
    context = model.count("context_length", least=16, most=_MAX_POSITIONS)
    encoder = _encoder(model, bins, frames)
    sound = range(frames // FRAMES_PER_POSITION)
    start = -(-len(sound) // _TEXT_ALIGNMENT) * _TEXT_ALIGNMENT
    logits, queries = _decode(model, sound, range(start, start + context))
    model.check_leftovers()
    aligning = alignment_heads(model)
    chosen = [flatten(g.narrow(queries[layer], 1, head, head + 1)) for layer, head in aligning]
    return Whisper(
        encoder=encoder,
        decoder=Graph({"logits": logits, "queries": g.get_rows(g.concat(chosen, 1), g.output_rows())}),
        mel_bins=bins,
        frames=frames,
        text_start=start,
        context=context,
        vocabulary_size=logits.dim(-1),
        aligning_keys=[(f"layer{layer}.keys", head) for layer, head in aligning],
        encoder_of=partial(_encoder, model, bins),
    )


def checkpoint_metadata(config: Fields, generation: Fields) -> dict[str, object]:
    config.choice("activation_function", ["gelu"], "gelu")
    metadata: dict[str, object] = {ours: config.count(theirs) for ours, theirs in _CHECKPOINT_SIZES.items()}
    pairs = generation.values.get("alignment_heads")
    if isinstance(pairs, list) and all(isinstance(pair, list) for pair in pairs):
        metadata["alignment_heads"] = [number for pair in pairs for number in pair]
    return {f"whisper.{key}": value for key, value in metadata.items()}


def checkpoint_tensor_name(name: str) -> str:
    for pattern, replacement in _CHECKPOINT_NAMES.items():
        name = re.sub(pattern, replacement, name)
    return name


def _encoder(model: Reader, bins: int, frames: int) -> Graph:
    hidden = _encode(model, g.input("mel", (1, bins, frames)))
    size = _head_size(model, "head_count")
    crossed = {}
    for index in range(model.layers):
        for part in ("key", "value"):
            projected = linear(model, f"decoder.blocks.{index}.cross_attn.{part}", hidden, model.width)
            crossed[f"layer{index}.{part}s"] = heads(projected, size)
    return Graph({"hidden": hidden, **crossed})


def _encode(model: Reader, mel: Node) -> Node:
    x = _convolve(model, "encoder.conv1", mel, stride=1)
    x = _convolve(model, "encoder.conv2", g.permute(x, (0, 2, 1)), stride=FRAMES_PER_POSITION)
    x = g.reshape(x, x.shape[1:])
    places = model.weight("encoder.positional_embedding", model.count("encoder.context_length"), model.width)
    x = g.add(x, places if places.shape == x.shape else g.narrow(places, 0, 0, x.dim(0)))
    size = _head_size(model, "encoder.head_count")
    for index in range(model.count("encoder.block_count", most=MAX_LAYERS)):
        block = f"encoder.blocks.{index}"
        with g.in_layer(index):
            q, k, v = _project(model, f"{block}.attn", x, size, "query", "key", "value")
            x = g.add(x, _merge(model, f"{block}.attn", g.attention(q, k, v, scale=size**-0.5)))
            x = g.named(g.add(x, _mlp(model, f"{block}.mlp", x)), f"{block}.out")
    return layer_norm(model, "encoder.ln_post", x)


def _decode(model: Reader, sound: range, text: range) -> tuple[Node, list[Node]]:
    """The logits, and each layer's queries of the sound. A layer's two attentions see two parts of one cache."""
    table = model.weight(TOKEN_TABLE, model.count("vocab_size"), model.width)
    places = model.tensor("decoder.positional_embedding", len(text), model.width)
    shifted = g.constant(np.pad(places.to_array(), [(text.start, 0), (0, 0)]), name=places.name)
    x = g.add(g.get_rows(table, model.tokens), g.get_rows(shifted, model.positions))
    size = _head_size(model, "head_count")
    queries = []
    for index in range(model.layers):
        block = f"decoder.blocks.{index}"
        with g.in_layer(index):
            q, k, v = _project(model, f"{block}.attn", x, size, "query", "key", "value")
            attend = partial(g.attention, k=k, v=v, scale=size**-0.5, key=f"layer{index}")
            x = g.add(x, _merge(model, f"{block}.attn", attend(q, causal=True, within=text)))
            queries += _project(model, f"{block}.cross_attn", x, size, "query")
            x = g.add(x, _merge(model, f"{block}.cross_attn", attend(queries[-1], within=sound)))
            x = g.named(g.add(x, _mlp(model, f"{block}.mlp", x)), f"{block}.out")
    x = layer_norm(model, "decoder.ln", g.get_rows(x, g.output_rows()))
    if model.has("decoder.proj.weight"):
        return linear(model, "decoder.proj", x, table.dim(0)), queries
    return g.mul_mat(table, x), queries


def _convolve(model: Reader, name: str, x: Node, stride: int) -> Node:
    """[1, channels, frames] to [1, frames / stride, width], written out for the convolution pass to fuse."""
    kernels = g.reshape(model.weight(f"{name}.weight", model.width, x.dim(1), _TAPS), (model.width, -1))
    product = g.mul_mat(kernels, g.im2col(x, (_TAPS,), stride, padding=1))
    return g.unary("gelu_erf", g.add(product, g.reshape(model.weight(f"{name}.bias", model.width, 1), (-1,))))


def _project(model: Reader, name: str, x: Node, size: int, *parts: str) -> list[Node]:
    x = layer_norm(model, f"{name}_ln", x)
    return [heads(linear(model, f"{name}.{part}", x, model.width), size) for part in parts]


def _merge(model: Reader, name: str, mixed: Node) -> Node:
    return linear(model, f"{name}.out", flatten(mixed), model.width)


def _mlp(model: Reader, name: str, x: Node) -> Node:
    size = model.tensor(f"{name}.0.weight", None, model.width).rows
    inner = linear(model, f"{name}.0", layer_norm(model, f"{name}_ln", x), size)
    return linear(model, f"{name}.2", g.unary("gelu_erf", inner), model.width)


def _head_size(model: Reader, key: str) -> int:
    size, left = divmod(model.width, model.count(key, most=_MAX_HEADS))
    if left:
        raise model.damaged(f"whisper.{key} does not divide the width of {model.width}")
    return size


def alignment_heads(model: Reader) -> list[tuple[int, int]]:
    """Those that the model names, or else those of the published model of its size, or else all of its later half."""
    layers = model.layers
    heads = model.count("head_count")
    everything = [(layer, head) for layer in range(layers) for head in range(heads)]
    published = _PUBLISHED.get((layers, heads, model.count("vocab_size")), "").replace(".", " ")
    named = model.counts("alignment_heads") or [int(number) for number in published.split()]
    pairs = set(zip(named[::2], named[1::2], strict=False))
    # A distilled model may still name its teacher's, which it does not have.
    return sorted(pairs) if pairs and pairs <= set(everything) else everything[layers // 2 * heads :]
