"""Models with the shapes of real ones and random weights. Their text is nonsense, and their speed is real."""

import json
import math
import random
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import gguf
import numpy as np

Shapes = dict[str, tuple[int, ...]]

_SPECIAL_TOKENS = ["<|begin_of_text|>", "<|end_of_text|>"]
_MERGES_PER_TOKEN = 280_147 / 128_000  # Llama 3's
_SMALL_VALUES = 1_000_003


@dataclass(frozen=True)
class Design:
    """The shape of a model. `extra` has the settings that are particular to its architecture, by their GGUF keys."""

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


_QWEN35 = {
    "ssm.conv_kernel": 4, "ssm.state_size": 128, "ssm.group_count": 16, "ssm.time_step_rank": 32,
    "ssm.inner_size": 4096, "full_attention_interval": 4,
    "rope.dimension_count": 64, "rope.dimension_sections": [11, 11, 10, 0],
}  # fmt: skip

DESIGNS = {
    # The widths that people run, with fewer layers and a smaller vocabulary so that three engines fit in memory.
    "Llama-8B": Design("llama", 65_536, 12, 4096, 14_336, 32, 8, 128, 131_072, 5e5, tied=False),
    "Qwen3.5-4B": Design("qwen35", 65_536, 12, 2560, 9216, 16, 4, 256, 262_144, 1e7, extra=_QWEN35),
    "Qwen3.5-35B-A3B": Design("qwen35moe", 65_536, 8, 2048, 512, 16, 2, 256, 262_144, 1e7, tied=False, extra={
        **_QWEN35, "expert_count": 256, "expert_used_count": 8, "expert_feed_forward_length": 512,
        "expert_shared_feed_forward_length": 512,
    }),
    "Gemma4-E4B": Design("gemma4", 65_536, 18, 2560, 10_240, 8, 2, 512, 131_072, 1e6, extra={
        "attention.sliding_window": 512, "attention.sliding_window_pattern": [layer % 6 < 5 for layer in range(18)],
        "attention.key_length_swa": 256, "attention.value_length_swa": 256, "attention.shared_kv_layers": 6,
        "rope.dimension_count": 512, "rope.dimension_count_swa": 256, "rope.freq_base_swa": 1e4,
        "embedding_length_per_layer_input": 256, "final_logit_softcapping": 30.0,
    }),
    # Small models, whole.
    "1B": Design("llama", 128_256, 16, 2048, 8192, 32, 8, 64, 131_072, 5e5),
    "1.1B": Design("llama", 49_152, 22, 2048, 5632, 32, 4, 64, 2048, 1e4, tied=False),
    "Gemma3-1B": Design("gemma3", 262_144, 26, 1152, 6912, 4, 1, 256, 32_768, 1e6, extra={
        "attention.sliding_window": 512,
    }),
    "Qwen3.5-0.8B": Design("qwen35", 248_320, 24, 1024, 3584, 8, 2, 256, 262_144, 1e7, extra={
        **_QWEN35, "ssm.time_step_rank": 16, "ssm.inner_size": 2048,
    }),
    "Qwen3-MoE-2B": Design("qwen3moe", 151_936, 16, 1024, 512, 16, 4, 128, 40_960, 1e6, tied=False, extra={
        "expert_count": 64, "expert_used_count": 8, "expert_feed_forward_length": 512,
    }),
    # The rest have their originals' experts and heads, with a quarter of the vocabulary so that it keeps its share.
    "gpt-oss-2B": Design("gpt-oss", 50_272, 10, 1440, 1440, 32, 4, 64, 131_072, 1.5e5, tied=False, extra={
        "expert_count": 32, "expert_used_count": 4, "expert_feed_forward_length": 1440, "attention.sliding_window": 128,
        "rope.scaling.type": "yarn", "rope.scaling.factor": 32.0, "rope.scaling.original_context_length": 4096,
    }),
    "GLM-Flash-2B": Design("deepseek2", 38_720, 13, 1024, 5120, 10, 1, 576, 202_752, 1e6, tied=False, extra={
        "expert_count": 64, "expert_used_count": 4, "expert_feed_forward_length": 768, "expert_shared_count": 1,
        "expert_gating_func": 2, "expert_weights_norm": True, "expert_weights_scale": 1.8,
        "leading_dense_block_count": 1, "rope.dimension_count": 64,
        "attention.q_lora_rank": 512, "attention.kv_lora_rank": 512, "attention.value_length": 512,
        "attention.key_length_mla": 256, "attention.value_length_mla": 256,
    }),
    "Granite-H-2B": Design("granitehybrid", 25_088, 12, 1536, 512, 12, 4, 128, 131_072, 1e4, extra={
        "expert_count": 64, "expert_used_count": 6, "expert_shared_feed_forward_length": 1024,
        "attention.head_count_kv": [4 if layer % 10 == 5 else 0 for layer in range(12)],
        "ssm.conv_kernel": 4, "ssm.state_size": 128, "ssm.group_count": 1, "ssm.time_step_rank": 48,
        "ssm.inner_size": 3072, "rope.scaling.finetuned": False,
        "embedding_scale": 12.0, "residual_scale": 0.22, "logit_scale": 6.0, "attention.scale": 1 / 128,
    }),
}  # fmt: skip


def _new_writer(name: str, target: Path, real_tokenizer: Path) -> tuple[gguf.GGUFWriter, Shapes]:
    """A writer that has the settings and vocabulary of the design `name`, and the tensors that it still needs."""
    design = DESIGNS[name]
    writer = gguf.GGUFWriter(target, design.architecture)
    writer.add_name(f"{name} with random weights")
    adders = {
        bool: writer.add_bool,
        int: writer.add_uint32,
        float: writer.add_float32,
        str: writer.add_string,
        list: writer.add_array,
    }
    for key, value in _settings(design).items():
        adders[type(value)](f"{design.architecture}.{key}", value)
    _add_vocabulary(writer, design.vocabulary, real_tokenizer)
    return writer, dict(_tensor_shapes(design))


def noise(count: int) -> np.ndarray:
    """Values of the size that trained weights have."""
    return 0.02 * np.random.default_rng(0).standard_normal(count, np.float32)


def write(
    name: str, target: Path, real_tokenizer: Path, type_of: Callable[[str], str], pools: Mapping[str, np.ndarray]
) -> None:
    """Write the design `name` as a GGUF file, whose vocabulary is grown from that of a real tokenizer.json.

    `type_of` gives a matrix's type from its name. `pools` has a row of bytes for each of some blocks of every such
    type, and a matrix repeats them. Their number should be a prime, so that its rows differ.
    """
    writer, shapes = _new_writer(name, target, real_tokenizer)
    pools = {**pools, "F32": noise(_SMALL_VALUES).reshape(-1, 1).view(np.uint8)}
    kinds = {tensor: "F32" if _is_small(tensor, shape) else type_of(tensor) for tensor, shape in shapes.items()}
    byte_shapes = {}
    for tensor, shape in shapes.items():
        kind = gguf.GGMLQuantizationType[kinds[tensor]]
        byte_shape = byte_shapes[tensor] = gguf.quant_shape_to_byte_shape(shape, kind)
        writer.add_tensor_info(tensor, byte_shape, np.dtype(np.uint8), math.prod(byte_shape), kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    generator = np.random.default_rng(0)
    for tensor, shape in shapes.items():
        if tensor.endswith("ssm_a"):  # the recurrence's rate of decay
            values = np.full(shape, -0.1, np.float32)
        elif any(part in tensor for part in ("norm", "ssm_dt", "rope_freqs", "output_scale")):
            values = np.ones(shape, np.float32)
        else:
            pool = pools[kinds[tensor]]
            values = np.resize(np.roll(pool, generator.integers(len(pool)), axis=0), byte_shapes[tensor])
        writer.write_tensor_data(values)
    writer.close()


def _is_small(tensor: str, shape: tuple[int, ...]) -> bool:
    """Whether llama.cpp leaves it in float32."""
    is_matrix = tensor.endswith(".weight") and len(shape) > 1
    return not is_matrix or any(part in tensor for part in ("norm", "conv1d", "gate_inp"))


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
        "gemma4": ("attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm", "post_norm"),
        "qwen35": ("attn_norm", "post_attention_norm"),
        "qwen35moe": ("attn_norm", "post_attention_norm"),
        "gpt-oss": ("attn_norm", "post_attention_norm"),
    }.get(design.architecture, ("attn_norm", "ffn_norm"))
    if per_layer := design.extra.get("embedding_length_per_layer_input", 0):
        yield "rope_freqs.weight", (design.head_size // 2,)
        yield "per_layer_token_embd.weight", (design.vocabulary, design.layers * per_layer)
        yield "per_layer_model_proj.weight", (design.layers * per_layer, design.width)
        yield "per_layer_proj_norm.weight", (per_layer,)
    for layer in range(design.layers):
        parts = {f"{norm}.weight": (design.width,) for norm in norms}
        parts |= _mixer(design, layer) | _mlp(design, layer)
        if per_layer:
            parts["inp_gate.weight"] = (per_layer, design.width)
            parts["proj.weight"] = (design.width, per_layer)
            parts["layer_output_scale.weight"] = (1,)
        if design.architecture == "gpt-oss":  # every matrix has a bias
            parts |= {name.replace("weight", "bias"): shape[:-1] for name, shape in parts.items() if len(shape) > 1}
            parts["attn_sinks.weight"] = (design.heads,)
        yield from ((f"blk.{layer}.{part}", shape) for part, shape in parts.items())
    yield "output_norm.weight", (design.width,)
    if not design.tied:
        yield "output.weight", (design.vocabulary, design.width)


def _mixer(design: Design, layer: int) -> Shapes:
    if design.architecture == "deepseek2":
        return _latent_attention(design)
    if design.architecture == "granitehybrid" and not design.extra["attention.head_count_kv"][layer]:
        return _mamba(design)
    if (layer + 1) % design.extra.get("full_attention_interval", 1):
        return _delta_net(design)
    return _attention(design, layer)


def _attention(design: Design, layer: int) -> Shapes:
    windows = design.extra.get("attention.sliding_window_pattern")
    size = design.extra["attention.key_length_swa"] if windows and windows[layer] else design.head_size
    queries = design.heads * size
    keys = design.kv_heads * size
    gated = design.architecture.startswith("qwen35")
    norms = (
        ()
        if design.architecture in ("llama", "gpt-oss", "granitehybrid")
        else ("attn_q_norm.weight", "attn_k_norm.weight")
    )
    return {
        "attn_q.weight": (2 * queries if gated else queries, design.width),
        "attn_k.weight": (keys, design.width),
        "attn_v.weight": (keys, design.width),
        "attn_output.weight": (design.width, queries),
        **dict.fromkeys(norms, (size,)),
    }


def _delta_net(design: Design) -> Shapes:
    keys = ("conv_kernel", "state_size", "group_count", "time_step_rank", "inner_size")
    kernel, state, groups, heads, inner = (design.extra[f"ssm.{key}"] for key in keys)
    channels = 2 * groups * state + inner
    return {
        "attn_qkv.weight": (channels, design.width),
        "attn_gate.weight": (inner, design.width),
        "ssm_beta.weight": (heads, design.width),
        "ssm_alpha.weight": (heads, design.width),
        "ssm_conv1d.weight": (channels, kernel),
        "ssm_a": (heads,),
        "ssm_dt.bias": (heads,),
        "ssm_norm.weight": (state,),
        "ssm_out.weight": (design.width, inner),
    }


def _latent_attention(design: Design) -> Shapes:
    keys = ("q_lora_rank", "kv_lora_rank", "key_length_mla", "value_length_mla")
    query_rank, rank, key_size, value_size = (design.extra[f"attention.{key}"] for key in keys)
    rotated = design.extra["rope.dimension_count"]
    return {
        "attn_q_a.weight": (query_rank, design.width),
        "attn_q_a_norm.weight": (query_rank,),
        "attn_q_b.weight": (design.heads * key_size, query_rank),
        "attn_kv_a_mqa.weight": (rank + rotated, design.width),
        "attn_kv_a_norm.weight": (rank,),
        "attn_k_b.weight": (design.heads, rank, key_size - rotated),
        "attn_v_b.weight": (design.heads, value_size, rank),
        "attn_output.weight": (design.width, design.heads * value_size),
    }


def _mamba(design: Design) -> Shapes:
    keys = ("conv_kernel", "state_size", "group_count", "time_step_rank", "inner_size")
    kernel, state, groups, heads, inner = (design.extra[f"ssm.{key}"] for key in keys)
    channels = 2 * groups * state + inner
    return {
        "ssm_in.weight": (inner + channels + heads, design.width),
        "ssm_conv1d.weight": (channels, kernel),
        "ssm_conv1d.bias": (channels,),
        "ssm_a": (heads, 1),
        "ssm_d": (heads, 1),
        "ssm_dt.bias": (heads,),
        "ssm_norm.weight": (groups, inner // groups),
        "ssm_out.weight": (design.width, inner),
    }


def _mlp(design: Design, layer: int) -> Shapes:
    def matrices(suffix: str, size: int, *experts: int) -> Shapes:
        shapes = {"gate": (size, design.width), "up": (size, design.width), "down": (design.width, size)}
        return {f"ffn_{part}{suffix}.weight": (*experts, *shape) for part, shape in shapes.items()}

    extra = design.extra
    if "expert_count" not in extra or layer < extra.get("leading_dense_block_count", 0):
        return matrices("", design.hidden)
    count = extra["expert_count"]
    size = extra.get("expert_feed_forward_length", design.hidden)
    parts = {"ffn_gate_inp.weight": (count, design.width), **matrices("_exps", size, count)}
    if shared := extra.get("expert_shared_feed_forward_length", size * extra.get("expert_shared_count", 0)):
        parts |= matrices("_shexp", shared)
    if design.architecture == "qwen35moe":
        parts["ffn_gate_inp_shexp.weight"] = (design.width,)
    if design.architecture == "deepseek2":
        parts["exp_probs_b.bias"] = (count,)
    return parts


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
