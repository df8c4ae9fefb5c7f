"""Qwen4 and Qwen3.8-Flash-Next: Qwen3.5 with several residual streams, sparse attention and n-gram embeddings."""

from typing import Any, cast

import numpy as np

from ovenbird import graph as g
from ovenbird.formats.fields import Fields
from ovenbird.formats.tensor import TensorType
from ovenbird.graph import Node
from ovenbird.graph.builder.sequence import MAX_TAPS
from ovenbird.graph.ops import UnaryFunction
from ovenbird.graph.passes.drafter import PREVIOUS, Features
from ovenbird.models.architecture import Architecture
from ovenbird.models.architectures import qwen2moe, qwen35
from ovenbird.models.convert.conversion import Conversion, Planned
from ovenbird.models.convert.mapping import convert_experts, drop_channel_axis
from ovenbird.models.layers.basic import (
    flatten,
    gated,
    gated_feed_forward,
    heads,
    linear,
    linears,
    rms_norm,
    split,
    sum_heads,
)
from ovenbird.models.layers.prediction import Prediction, next_token, shared_head
from ovenbird.models.layers.rope import Rope
from ovenbird.models.layers.stack import Outputs, Part, embed, outputs, run_layers
from ovenbird.models.reader import MAX_HEAD_SIZE, Reader

_NGRAMS = {"ngram_size": 3, "heads_per_ngram": 8, "ple_conv_kernel_size": 4, "split_ngram_parts": 512}
_DEFAULTS = qwen35.DEFAULTS | _NGRAMS | {"partial_rotary_factor": 1, "hc_count": 4, "hc_lowrank": 320}
_INDEXER = {"indexer_n_heads": 4, "indexer_head_dim": 256, "indexer_budget": 2048, "indexer_compress_ratio": 4}
MODEL_TYPES = {
    "qwen4_exp_text": _DEFAULTS,
    "qwen4_moe_text": _DEFAULTS | _INDEXER,
    "qwen4_text": _DEFAULTS | _INDEXER | {"indexer_n_heads": 16},
}
_HASH_KEYS = {
    "layer_multipliers": "ple.layer_multipliers",
    "ngram_heads_offsets": "ple.head_offsets",
    "ngram_heads_vocab_sizes": "ple.head_vocab_sizes",
}
_CONNECTIONS = {
    "attn_hyper_connection": "hc_attn",
    "mlp_hyper_connection": "hc_ffn",
    "hyper_connection_mixer": "output_hc",
}
_CONNECTION_PARTS = {
    "hc_norm": "norm",
    "input_mix_weight_down": "down",
    "input_mix_weight_up": "up",
    "block_inject_weight": "inject",
}
_NAMES = qwen35.NAMES | {
    "self_attn.indexer.index_qk_proj": "indexer.qk_proj",
    "self_attn.indexer.q_layernorm": "indexer.q_norm",
    "self_attn.indexer.k_layernorm": "indexer.k_norm",
    "ple.key_proj": "ple_key",
    "ple.value_proj": "ple_value",
    "ple.conv1d": "ple_conv1d",
    "ple.ple_embedding.ngram_embedding": "ple_table",
    **{f"ple.norm_{part}": f"ple_norm_{part}" for part in ("key", "query", "conv")},
    **{f"ple.ple_embedding.{name}": key for name, key in _HASH_KEYS.items()},
    **{
        f"{module}.{part}": f"{prefix}_{suffix}"
        for module, prefix in _CONNECTIONS.items()
        for part, suffix in _CONNECTION_PARTS.items()
    },
}
_NORMS_FROM_ZERO = (  # besides those whose names end as Qwen3.5's do, such as hc_attn_norm
    "hc_ffn_norm",
    "output_hc_norm",
    "hc_head_norm",
    "indexer.q_norm",
    "indexer.k_norm",
    *(f"ple_norm_{part}" for part in ("key", "query", "conv")),
)
_GATES = ("sigmoid", "silu")
_MAX_STREAMS = 64
_MAX_SHARDS = 1 << 16


def build(model: Reader) -> Outputs:
    count = model.count("hyper_connection.count", least=2, most=_MAX_STREAMS)
    ngram_layers = model.counts("ple.layers", most=model.layers - 1)
    if len(ngram_layers) > 1:
        raise model.unsupported(f"more than one of {model.prefix}ple.layers")

    def layer(block: Reader, streams: Node) -> Node:
        if block.layer in ngram_layers:
            streams = g.add(streams, _ngram_features(block, streams))
        streams = _hyper_connection(block, "hc_attn", streams, mixer)
        return _hyper_connection(block, "hc_ffn", streams, mlp)

    streams = g.concat([heads(embed(model), model.width)] * count, 1)  # [tokens, count, width]
    streams = run_layers(model, streams, layer)
    return outputs(model, _merge_streams(model, "output_hc", streams))


def build_drafter(model: Reader, target: Reader) -> Prediction:
    """It reads all of the streams. Its attention is dense, which is the same up to the indexer's budget of tokens."""
    block = model.block(model.layers)
    count = model.count("hyper_connection.count", least=2, most=_MAX_STREAMS)
    previous = heads(g.input(PREVIOUS, (g.Axis.TOKENS, count * model.width)), model.width)
    token = g.concat([heads(next_token(block), model.width)] * count, 1)
    joined = g.concat([token, _norm_streams(block, "nextn.hnorm", previous)], -1)
    streams = _hyper_connection(block, "hc_attn", linear(block, "nextn.eh_proj", joined, model.width), qwen35.attention)
    streams = _hyper_connection(block, "hc_ffn", streams, mlp)
    logits = shared_head(model, _merge_streams(block, "nextn.hc_head", streams))
    return Prediction(logits, flatten(streams), Features((f"blk.{model.layers - 1}.out",)))


def _merge_streams(block: Reader, name: str, streams: Node) -> Node:
    normed = _norm_streams(block, f"{name}_norm", streams)
    low_rank = linear(block, f"{name}_down", flatten(normed), block.count("hyper_connection.low_rank"))
    return _read_streams(block, name, normed, low_rank)


def _hyper_connection(block: Reader, name: str, streams: Node, part: Part) -> Node:
    """A part reads a gated mean of the streams, and its result is added to each with a weight of its own."""
    count = streams.dim(1)
    normed = _norm_streams(block, f"{name}_norm", streams)
    sizes = {f"{name}_down": block.count("hyper_connection.low_rank"), f"{name}_inject": count}
    low_rank, weights = linears(block, flatten(normed), f"{name}_down_inject", **sizes)
    result = part(block, _read_streams(block, name, normed, low_rank))
    if result.shape[0] != streams.shape[0]:
        streams = block.wanted(streams)
        weights = block.wanted(weights)
    weights = g.scale(g.unary("sigmoid", g.scale(weights, 1 / count)), 2)
    return g.add(streams, g.mul(heads(result, block.width), heads(weights, 1)))


def _read_streams(block: Reader, name: str, normed: Node, low_rank: Node) -> Node:
    count = normed.dim(1)
    gates = linear(block, f"{name}_up", g.unary("silu", g.scale(low_rank, 1 / count)), normed.row_size)
    return g.scale(sum_heads(gated("sigmoid", heads(gates, block.width), normed)), 1 / count)


def _norm_streams(block: Reader, name: str, streams: Node) -> Node:
    weight = g.reshape(block.weight(f"{name}.weight", streams.row_size), streams.shape[1:])
    return g.mul(rms_norm(block, None, streams), weight)


def mixer(block: Reader, x: Node) -> Node:
    if qwen35.is_recurrent(block):
        return qwen35.delta_net(block, x, cast(UnaryFunction, block.choice("ssm.gate_activation", _GATES, "sigmoid")))
    return qwen35.attention(block, x, _sparse_index(block, x))


def mlp(block: Reader, x: Node) -> Node:
    return qwen2moe.mlp(block, x) if block.count("expert_count", 0, least=0) else gated_feed_forward(block, x)


def _sparse_index(block: Reader, x: Node) -> g.SparseIndex | None:
    """A block's index key is the mean of its tokens' keys, normalised, then rotated to its first token's position."""
    block_size = block.count("attention.compress_ratios", 0, least=0, most=MAX_TAPS)
    if not block_size:
        block.skip(*(f"indexer.{part}.weight" for part in ("q_proj", "k_proj", "q_norm", "k_norm")))
        return None
    size = block.count("attention.indexer.key_length", most=MAX_HEAD_SIZE)
    queries = heads(linear(block, "indexer.q_proj", x, block.count("attention.indexer.head_count") * size), size)
    keys = linear(block, "indexer.k_proj", x, size)
    half = block.count("rope.dimension_count", least=2, most=size) // 2
    # RoPE takes pairs of (1, 0) to their cosines and sines. One convolution delays those and averages the keys.
    unit = g.mul(g.scale(heads(g.narrow(keys, 1, 0, 1), 1), 0, 1), g.constant(np.arange(2 * half) < half))
    queries, angles = (Rope().apply(block, each)[0] for each in (rms_norm(block, "indexer.q_norm", queries), unit))
    taps = np.concatenate([np.full((size, block_size), 1 / block_size), np.eye(block_size)[[0] * 2 * half]])
    pooled = g.ssm_conv(g.concat([keys, flatten(angles)], 1), g.constant(taps), key=block.name("index_pool"))
    keys, cos, sin = split(pooled, size, half, half)
    keys = rms_norm(block, "indexer.k_norm", keys)
    first, second = split(keys, half, half)
    parts = [g.sub(g.mul(first, cos), g.mul(second, sin)), g.add(g.mul(second, cos), g.mul(first, sin))]
    if size > 2 * half:
        parts.append(g.narrow(keys, 1, 2 * half, size))
    blocks_kept = block.count("attention.indexer.top_k") // block_size
    return g.SparseIndex(queries, heads(g.concat(parts, 1), size), block_size, blocks_kept)


def _ngram_features(block: Reader, streams: Node) -> Node:
    """What the last few tokens add to each stream: a value, gated by how well a key of theirs matches the stream."""
    embeddings = _ngram_embeddings(block.block(None))
    keys = heads(linear(block, "ple_key", embeddings, streams.row_size), block.width)
    products = g.mul(_norm_streams(block, "ple_norm_key", keys), _norm_streams(block, "ple_norm_query", streams))
    scores = g.scale(g.sum_rows(products), block.width**-0.5)
    roots = g.div(scores, g.unary("sqrt", g.clamp(g.unary("abs", scores), 1e-12)))  # the square root, with its sign
    values = gated("sigmoid", roots, heads(linear(block, "ple_value", embeddings, block.width), block.width))

    # A dilated convolution is a plain one with zeros between its taps.
    dilation = block.count("ple.ngram_size")
    taps = block.count("ple.conv_kernel", least=2, most=(MAX_TAPS - 1) // dilation + 1)
    kernel = np.zeros((streams.row_size, (taps - 1) * dilation + 1))
    kernel[:, ::dilation] = block.array("ple_conv1d.weight", streams.row_size, taps)
    normed = flatten(_norm_streams(block, "ple_norm_conv", values))
    nearby = g.ssm_conv(normed, g.constant(kernel, name=block.name("ple_conv1d")), key=block.name("ple_conv"))
    return g.add(values, heads(g.unary("silu", nearby), block.width))


def _ngram_embeddings(model: Reader) -> Node:
    """The table has tens of gigabytes. Backends read only the rows that are asked for, straight from the file."""
    length = model.count("ple.ngram_size", least=2, most=MAX_TAPS)
    count = (length - 1) * model.count("ple.heads_per_ngram", most=MAX_HEAD_SIZE)
    multipliers = model.counts("ple.layer_multipliers", length, most=2**63 - 1)
    sizes = model.counts("ple.head_vocab_sizes", count, most=2**31)
    offsets = model.counts("ple.head_offsets", count, most=2**31)
    table = model.weight("per_layer_token_embd.weight", None, model.count("embedding_length_per_layer_input"))
    if max(np.add(offsets, sizes)) > table.dim(0):
        raise model.damaged(f"{model.prefix}ple.head_offsets reach beyond the {table.dim(0):,} rows of {table.name}")
    separator = model.count("ple.eos_token_id", least=0)
    rows = g.get_rows(table, g.ngram_ids(model.tokens, multipliers, sizes, offsets, separator=separator, key="ngrams"))
    if model.has("per_layer_token_embd.scale"):
        rows = g.mul(rows, model.weight("per_layer_token_embd.scale", 1))
    return flatten(rows)


def derived(config: Fields) -> dict[str, Any]:
    """transformers has a name of its own for the attention layers, which published checkpoints do not use."""
    if not config.is_list("layer_types"):
        return {}
    kinds = config.values["layer_types"]
    return {"layer_types": ["full_attention" if kind == "indexed_attention" else kind for kind in kinds]}


def convert(conversion: Conversion) -> None:
    config = conversion.config
    shard_count = config.count("split_ngram_parts", most=_MAX_SHARDS)
    shards = {f"ple.ple_embedding.ngram_embedding.shard_{n}": f"ple_table_{n}" for n in range(shard_count)}
    qwen35.convert(conversion, _NAMES | shards)
    for norm in _NORMS_FROM_ZERO:
        conversion.update(f"{norm}.weight", lambda values: values + 1)
    if config.values["model_type"] != "qwen4_text":
        convert_experts(conversion)
        conversion.copy_counts({"expert_shared_feed_forward_length": "shared_expert_intermediate_size"})
        conversion.metadata["expert_weights_norm"] = config.flag("norm_topk_prob", True)
    conversion.copy_counts(
        {
            "hyper_connection.count": "hc_count",
            "hyper_connection.low_rank": "hc_lowrank",
            "attention.indexer.head_count": "indexer_n_heads",
            "attention.indexer.key_length": "indexer_head_dim",
            "attention.indexer.top_k": "indexer_budget",
        }
    )
    block_size = config.count("indexer_compress_ratio")
    recurrent = conversion.metadata["attention.recurrent_layers"]
    conversion.metadata |= {
        "attention.compress_ratios": [0 if recurs else block_size for recurs in recurrent],
        "ssm.gate_activation": config.choice("output_gate_type", _GATES, "silu"),
    }
    size = config.count("indexer_head_dim")
    rows = {"indexer.q_proj.weight": config.count("indexer_n_heads") * size, "indexer.k_proj.weight": size}
    conversion.split_rows("indexer.qk_proj.weight", rows)
    for name in conversion.named("nextn.e_proj.weight"):  # GGUF has the two projections as one matrix
        width = config.count("hidden_size")
        halves = [conversion.take(name.replace("e_proj", half), width, width) for half in ("e_proj", "h_proj")]
        conversion.add(name.replace("e_proj", "eh_proj"), np.hstack([half.to_array() for half in halves]))
    layers = config.counts("ple_layer_ids")
    if len(layers) > 1:
        raise config.unsupported("more than one of ple_layer_ids")
    if layers:
        _convert_ngrams(conversion, layers[0] - 1, shard_count)
    else:
        config.skip(*_NGRAMS)


def _convert_ngrams(conversion: Conversion, index: int, shard_count: int) -> None:
    config = conversion.config
    layer = f"blk.{index}."
    whole = f"{layer}ple_table.weight"
    names = [whole] if whole in conversion.tensors else [f"{layer}ple_table_{n}.weight" for n in range(shard_count)]
    shards = tuple(conversion.take(name, None, None) for name in names)
    if len({(shard.type, shard.shape[1]) for shard in shards}) > 1:
        raise config.damaged("the shards of its n-gram table are unlike each other")
    shape = (sum(shard.rows for shard in shards), shards[0].shape[1])
    conversion.tensors["per_layer_token_embd.weight"] = Planned(shape, shards)
    drop_channel_axis(conversion, "ple_conv1d.weight")
    conversion.copy_counts(
        {
            "ple.ngram_size": "ngram_size",
            "ple.heads_per_ngram": "heads_per_ngram",
            "ple.conv_kernel": "ple_conv_kernel_size",
        }
    )
    ends = config.counts("eos_token_id") if config.is_list("eos_token_id") else []
    conversion.metadata |= {
        "ple.layers": [index],
        "ple.eos_token_id": ends[0] if ends else config.count("eos_token_id", least=0),
        "embedding_length_per_layer_input": shape[1],
    }
    for key in _HASH_KEYS.values():
        constants = conversion.take(layer + key, None)
        if constants.type != TensorType.I64:
            raise config.damaged(f"the tensor {constants.name} must hold 64-bit integers")
        conversion.metadata[key] = constants.data.view("<u8")


ARCHITECTURE = Architecture(
    "qwen4exp",
    build,
    convert,
    MODEL_TYPES,
    derived=derived,
    build_drafter=build_drafter,
    wrappers=("qwen4", "qwen4_exp", "qwen4_moe"),
    integer_tensors=tuple(_HASH_KEYS),
    float32_tensors=("_conv.", "_query."),
)
