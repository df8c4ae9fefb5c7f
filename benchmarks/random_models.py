"""Models with the shapes of real ones and random weights. Their text is nonsense, and their speed is real."""

import json
import math
import random
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import gguf
import numpy as np

Shapes = dict[str, tuple[int, ...]]

_SPECIAL_TOKENS = ["<|begin_of_text|>", "<|end_of_text|>"]
_MERGES_PER_TOKEN = 280_147 / 128_000  # Llama 3's
_NOISE_VALUES = 16_777_213  # a prime, so that no two rows of a matrix are alike


@dataclass(frozen=True)
class Design:
    architecture: str
    vocabulary: int
    layers: int
    width: int
    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    context: int
    rope_base: float
    tied: bool = True
    extra: dict[str, object] = field(default_factory=dict)


DESIGNS = {
    "1B": Design("llama", 128_256, 16, 2048, 8192, 32, 8, 64, 131_072, 5e5),
    "Gemma3-1B": Design("gemma3", 262_144, 26, 1152, 6912, 4, 1, 256, 32_768, 1e6, extra={
        "attention.sliding_window": 512,
    }),
    "Qwen3.5-0.8B": Design("qwen35", 248_320, 24, 1024, 3584, 8, 2, 256, 262_144, 1e7, extra={
        "ssm.conv_kernel": 4, "ssm.state_size": 128, "ssm.group_count": 16, "ssm.time_step_rank": 16,
        "ssm.inner_size": 2048, "full_attention_interval": 4,
        "rope.dimension_count": 64, "rope.dimension_sections": [11, 11, 10, 0],
    }),
    "Qwen3-MoE-2B": Design("qwen3moe", 151_936, 16, 1024, 512, 16, 4, 128, 40_960, 1e6, tied=False, extra={
        "expert_count": 64, "expert_used_count": 8, "expert_feed_forward_length": 512,
    }),
}  # fmt: skip


def write(name: str, target: Path, real_tokenizer: Path) -> None:
    """The design `name` as a float16 GGUF, whose vocabulary is grown from that of a real tokenizer.json."""
    design = DESIGNS[name]
    writer = gguf.GGUFWriter(target, design.architecture)
    writer.add_name(f"{name} with random weights")
    for key, value in _settings(design).items():
        add = {int: writer.add_uint32, float: writer.add_float32, list: writer.add_array}[type(value)]
        add(f"{design.architecture}.{key}", value)
    _add_vocabulary(writer, design.vocabulary, real_tokenizer)
    shapes = dict(_tensor_shapes(design))
    for tensor, shape in shapes.items():
        dtype = _dtype(tensor, shape)
        writer.add_tensor_info(tensor, shape, dtype, math.prod(shape) * dtype.itemsize)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    generator = np.random.default_rng(0)
    noise = (0.02 * generator.standard_normal(_NOISE_VALUES, np.float32)).astype(np.float16)
    for tensor, shape in shapes.items():
        if len(shape) == 1:  # norms' gains, and the recurrence's rate of decay
            values = np.full(shape, -0.1 if tensor.endswith("ssm_a") else 1)
        else:
            values = np.resize(np.roll(noise, generator.integers(_NOISE_VALUES)), shape)
        writer.write_tensor_data(values.astype(_dtype(tensor, shape), copy=False))
    writer.close()


def _dtype(tensor: str, shape: tuple[int, ...]) -> np.dtype:
    return np.dtype(np.float32 if len(shape) == 1 or "conv1d" in tensor or "gate_inp" in tensor else np.float16)


def _settings(design: Design) -> dict[str, object]:
    return {
        "block_count": design.layers,
        "context_length": design.context,
        "embedding_length": design.width,
        "feed_forward_length": design.hidden,
        "attention.head_count": design.heads,
        "attention.head_count_kv": design.kv_heads,
        "attention.key_length": design.head_size,
        "attention.value_length": design.head_size,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": design.rope_base,
        **design.extra,
    }


def _tensor_shapes(design: Design) -> Iterator[tuple[str, tuple[int, ...]]]:
    yield "token_embd.weight", (design.vocabulary, design.width)
    norms = {
        "gemma3": ("attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm"),
        "qwen35": ("attn_norm", "post_attention_norm"),
    }.get(design.architecture, ("attn_norm", "ffn_norm"))
    for layer in range(design.layers):
        recurrent = (layer + 1) % design.extra.get("full_attention_interval", 1)
        parts = {f"{norm}.weight": (design.width,) for norm in norms}
        parts |= (_delta_net(design) if recurrent else _attention(design)) | _feed_forward(design)
        yield from ((f"blk.{layer}.{part}", shape) for part, shape in parts.items())
    yield "output_norm.weight", (design.width,)
    if not design.tied:
        yield "output.weight", (design.vocabulary, design.width)


def _attention(design: Design) -> Shapes:
    queries, keys = design.heads * design.head_size, design.kv_heads * design.head_size
    gated = design.architecture == "qwen35"
    norms = () if design.architecture == "llama" else ("attn_q_norm.weight", "attn_k_norm.weight")
    return {
        "attn_q.weight": (2 * queries if gated else queries, design.width),
        "attn_k.weight": (keys, design.width),
        "attn_v.weight": (keys, design.width),
        "attn_output.weight": (design.width, queries),
        **dict.fromkeys(norms, (design.head_size,)),
    }


def _delta_net(design: Design) -> Shapes:
    keys = ("conv_kernel", "state_size", "group_count", "time_step_rank", "inner_size")
    kernel, state, groups, heads, inner = (design.extra[f"ssm.{key}"] for key in keys)
    channels = 2 * groups * state + inner
    return {
        "attn_qkv_gate.weight": (channels + inner, design.width),
        "ssm_beta_alpha.weight": (2 * heads, design.width),
        "ssm_conv1d.weight": (channels, kernel),
        "ssm_a": (heads,),
        "ssm_dt.bias": (heads,),
        "ssm_norm.weight": (state,),
        "ssm_out.weight": (design.width, inner),
    }


def _feed_forward(design: Design) -> Shapes:
    up = (design.hidden, design.width)
    matrices = {"gate": up, "up": up, "down": up[::-1]}
    if not (experts := design.extra.get("expert_count")):
        return {f"ffn_{part}.weight": shape for part, shape in matrices.items()}
    stacks = {f"ffn_{part}_exps.weight": (experts, *shape) for part, shape in matrices.items()}
    return {"ffn_gate_inp.weight": (experts, design.width), **stacks}


def _grow_vocabulary(size: int, real_tokenizer: Path) -> tuple[list[str], list[str]]:
    """A real vocabulary, then made-up words and their pieces. As in Llama 3, several merges may make one token."""
    real = json.loads(real_tokenizer.read_text("utf-8"))["model"]["vocab"]
    known = dict.fromkeys([*gguf.vocab.bytes_to_unicode().values(), *(token for token in real if token[:2] != "<|")])
    words = [token for token in known if token.isalpha() and token.removeprefix("Ġ").isascii()]
    generator = random.Random(0)
    while len(known) < size:
        word = generator.choice(words) + generator.choice(words[:2000]).removeprefix("Ġ")
        known |= dict.fromkeys(word[:stop] for stop in range(2, len(word) + 1))
    tokens = dict.fromkeys(list(known)[:size])
    splits = [
        [f"{t[:cut]} {t[cut:]}" for cut in range(1, len(t)) if t[:cut] in tokens and t[cut:] in tokens] for t in tokens
    ]
    spare = [merge for ways in splits for merge in ways[1:]]
    left_out = set(generator.sample(spare, max(0, sum(map(len, splits)) - round(size * _MERGES_PER_TOKEN))))
    return list(tokens), [merge for ways in splits for merge in ways if merge not in left_out]


def _add_vocabulary(writer: gguf.GGUFWriter, size: int, real_tokenizer: Path) -> None:
    ordinary = size - len(_SPECIAL_TOKENS)
    tokens, merges = _grow_vocabulary(ordinary, real_tokenizer)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("llama-bpe")
    writer.add_token_list(tokens + _SPECIAL_TOKENS)
    writer.add_token_types([gguf.TokenType.NORMAL] * ordinary + [gguf.TokenType.CONTROL] * len(_SPECIAL_TOKENS))
    writer.add_token_merges(merges)
    writer.add_bos_token_id(ordinary)
    writer.add_eos_token_id(ordinary + 1)
    writer.add_add_bos_token(True)
