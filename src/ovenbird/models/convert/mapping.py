"""How transformers names and describes what most decoders have, in the spellings of its versions 4 and 5."""

import math
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from ovenbird.formats.derived import Derived
from ovenbird.formats.fields import Fields
from ovenbird.models.convert.conversion import Conversion, Planned, matrices_of
from ovenbird.models.layers.rope import base_frequencies, yarn_magnitude
from ovenbird.models.reader import MAX_HEAD_SIZE

SIZES = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "attention.head_count": "num_attention_heads",
}
DECODER_NAMES = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    "mlp.gate": "ffn_gate_inp",
    "mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
    "mlp.experts.gate_proj.weight": "ffn_gate_exps.weight",
    "mlp.experts.up_proj.weight": "ffn_up_exps.weight",
    "mlp.experts.down_proj.weight": "ffn_down_exps.weight",
    "mlp.experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "mlp.experts.down_proj": "ffn_down_exps.weight",
}
SHARED_EXPERT_NAMES = {f"mlp.shared_experts.{part}_proj": f"ffn_{part}_shexp" for part in ("gate", "up", "down")}
POST_NORM_NAMES = {"post_attention_layernorm": "post_attention_norm", "post_feedforward_layernorm": "post_ffw_norm"}
TANH_GELUS = ("gelu_pytorch_tanh", "gelu_new", "gelu_fast")  # one function, which the graph calls "gelu"
_ROPE_TYPES = ("default", "mrope", "linear", "llama3", "yarn", "longrope", "su", "proportional")
_BESIDE_ROPE = ("rope_theta", "partial_rotary_factor", "original_max_position_embeddings")
_NEVER_ROTATES = 1e30


def convert_decoder(
    conversion: Conversion,
    names: Mapping[str, str] = {},
    *,
    activations: Sequence[str] = ("silu", "swish"),
    layer_norm_epsilon: str | None = None,
    prefix: str = "",
    buffers: tuple[str, ...] = (),
) -> None:
    """The sizes, positions and tensors of a Llama-like model. `names` adds to the usual ones.

    A model with layer norms in place of RMS norms names the field that has their epsilon. `prefix` and `buffers`
    are those of `Conversion.rename`.
    """
    config = conversion.config
    activation = "hidden_activation" if "hidden_activation" in config.defaults else "hidden_act"
    config.choice(activation, activations, activations[0])
    conversion.copy_counts(SIZES)
    size = head_size(config)
    conversion.metadata |= {
        "attention.head_count_kv": key_heads(config),
        "attention.key_length": size,
        "attention.value_length": size,
    }
    if layer_norm_epsilon:
        conversion.copy_numbers({"attention.layer_norm_epsilon": layer_norm_epsilon})
    else:
        conversion.metadata["attention.layer_norm_rms_epsilon"] = config.number("rms_norm_eps", 1e-6)
    if config.is_list("intermediate_size"):
        conversion.metadata["feed_forward_length"] = config.counts("intermediate_size", conversion.layers)
    elif "intermediate_size" in config:
        conversion.copy_counts({"feed_forward_length": "intermediate_size"})
    if not config.flag("is_causal", True):
        conversion.metadata["attention.causal"] = False
    conversion.rename({**DECODER_NAMES, **names}, prefix=prefix, buffers=buffers)
    conversion.check_switch("attention_bias", "attn_q.bias", "attn_qkv.bias", "attn_output.bias")
    conversion.check_switch("mlp_bias", "ffn_up.bias", "ffn_up_shexp.bias")
    convert_rope(conversion, size)


def head_size(config: Fields) -> int:
    usual = config.count("hidden_size") // config.count("num_attention_heads")
    return config.count("head_dim", usual, most=MAX_HEAD_SIZE)


def key_heads(config: Fields) -> int:
    return config.count("num_key_value_heads", config.count("num_attention_heads"))


def convert_experts(conversion: Conversion) -> None:
    """The numbers and the size of the routed experts, and their matrices."""
    count = conversion.config.spelling("n_routed_experts", "num_local_experts", "num_experts")
    conversion.copy_counts({"expert_count": count, "expert_used_count": "num_experts_per_tok"})
    if "moe_intermediate_size" in conversion.config:
        conversion.copy_counts({"expert_feed_forward_length": "moe_intermediate_size"})
    conversion.split_experts()


def transpose_experts(conversion: Conversion, name: str, parts: Sequence[str]) -> None:
    """For a stack that is saved as [experts, in, out]. Its outputs are those of each of the `parts` in turn."""
    stack = conversion.take(name, None, None, None)
    count, columns, outputs = stack.shape
    rows = outputs // len(parts)
    if outputs % len(parts):
        raise conversion.config.damaged(f"the gates and ups in {stack.name} are not of one size")
    layer = name[: name.index("ffn_")]
    for number, part in enumerate(parts):
        own_rows = partial(_rows_of_transposed, slice(number * rows, (number + 1) * rows))
        planned = Planned((count, rows, columns), matrices_of(stack), own_rows)
        if isinstance(stack, Derived) and stack.transpose:  # FP8, which so keeps its size
            matrices = stack.transpose()
            planned = Planned(planned.shape, tuple(m.slice_rows(number * rows, (number + 1) * rows) for m in matrices))
        conversion.tensors[f"{layer}ffn_{part}_exps.weight"] = planned


def _rows_of_transposed(rows: slice, matrix: np.ndarray) -> np.ndarray:
    return matrix.T[rows]


def convert_router(conversion: Conversion, gating: int) -> None:
    """The settings of a router in the style of DeepSeek's."""
    config = conversion.config
    conversion.metadata |= {
        "expert_gating_func": gating,
        "expert_weights_norm": config.flag("norm_topk_prob"),
        "expert_weights_scale": config.number("routed_scaling_factor", 1),
        "expert_group_count": config.count("n_group", 1),
        "expert_group_used_count": config.count("topk_group", 1),
    }


def layer_types(conversion: Conversion, known: Sequence[str], key: str = "layer_types") -> list[str]:
    return [entry.choice("", known) for entry in conversion.config.entries(key, conversion.layers)]


def drop_channel_axis(conversion: Conversion, ending: str) -> None:
    """A convolution of each channel by itself is saved as [channels, 1, taps]."""
    conversion.update(ending, lambda kernel: kernel.squeeze(1))


def layers_of_type(conversion: Conversion, kind: str, otherwise: Sequence[bool]) -> list[bool]:
    """Which layers are of `kind` and not full attention. Older configurations have no list, but imply `otherwise`."""
    if "layer_types" not in conversion.config:
        return list(otherwise)
    return [each == kind for each in layer_types(conversion, (kind, "full_attention"))]


def all_but_every(conversion: Conversion, period: int) -> list[bool]:
    return [(index + 1) % period > 0 for index in range(conversion.layers)]


def convert_window(conversion: Conversion, otherwise: Sequence[bool] | None = None) -> None:
    """`otherwise` says which layers slide when the configuration does not list them; by default, all."""
    slides = layers_of_type(conversion, "sliding_attention", otherwise or [True] * conversion.layers)
    if (window := conversion.config.count("sliding_window", 0, least=0)) and any(slides):
        if not conversion.config.flag("is_causal", True):
            window *= 2  # transformers looks so far to each side, and GGUF gives the whole width
        conversion.metadata |= {"attention.sliding_window": window, "attention.sliding_window_pattern": slides}


def interleaved_rows(rows: int, heads: int) -> np.ndarray:
    """The order that makes RoPE's pairs neighbours, in a matrix whose heads each have them half a head apart."""
    return np.arange(rows).reshape(heads, 2, -1).swapaxes(1, 2).reshape(-1)


def interleave_pairs(conversion: Conversion) -> None:
    config = conversion.config
    size = head_size(config)
    if conversion.metadata["rope.dimension_count"] != size or size % 2:
        raise config.unsupported("a partial_rotary_factor or an odd head_dim in this architecture")
    for part, count in (("attn_q", config.count("num_attention_heads")), ("attn_k", key_heads(config))):
        for suffix in ("weight", "bias"):
            conversion.reorder(f"{part}.{suffix}", count * size, lambda rows: interleaved_rows(rows, rows // size))


def rope_settings(config: Fields) -> Fields:
    """Those of the full-attention layers, gathered from wherever they are.

    Version 5 has `rope_parameters`, or one such object per layer type. Version 4 has `rope_scaling`, which people also
    add by hand for a longer context, and a few fields beside it.
    """
    values = {key: config.values.get(key) for key in _BESIDE_ROPE}
    parameters = config.section("rope_parameters")
    for section in (parameters, parameters.section("full_attention"), config.section("rope_scaling")):
        values |= {"rope_type" if key == "type" else key: value for key, value in section.items()}
    if "original_max_position_embeddings" in config:  # as in Phi-3, where it overrules the others
        values["original_max_position_embeddings"] = config.values["original_max_position_embeddings"]
    prefix = config.spelling("rope_scaling", "rope_parameters") + "."
    return Fields(config.source, {prefix + key: value for key, value in values.items()}, prefix)


def usual_rope(config: Fields, parameters: Mapping[str, object]) -> dict[str, object]:
    """For `derived`, in a model whose RoPE is scaled unless its configuration says otherwise."""
    return {} if "rope_parameters" in config or "rope_scaling" in config else {"rope_parameters": parameters}


def convert_rope(conversion: Conversion, head: int) -> None:
    config = conversion.config
    metadata = conversion.metadata
    rope = rope_settings(config)
    kind = rope.choice("rope_type", _ROPE_TYPES, "default")
    base = rope.number("rope_theta", 10_000)
    share = min(rope.number("partial_rotary_factor", 1), 1)
    if share < 1 and kind != "proportional" and "partial_rotary_factor" not in config.defaults:
        raise config.unsupported("a partial_rotary_factor in this architecture")
    size = head if kind == "proportional" else int(head * share)
    metadata |= {"rope.freq_base": base, "rope.dimension_count": size}
    context = config.count("max_position_embeddings")
    original = rope.count("original_max_position_embeddings", context, least=2)
    factor = rope.number("factor", context / original)
    if kind == "linear":
        metadata |= {"rope.scaling.type": kind, "rope.scaling.factor": rope.number("factor")}
    elif kind == "llama3":
        turns = original * base_frequencies(base, size) / (2 * math.pi)
        slowed = np.interp(turns, [rope.number("low_freq_factor"), rope.number("high_freq_factor")], [1, 0])
        conversion.add("rope_freqs.weight", 1 / (1 - slowed + slowed / factor))
    elif kind == "proportional":
        rotating = np.arange(head // 2) < head * share // 2
        conversion.add("rope_freqs.weight", np.where(rotating, rope.number("factor", 1), _NEVER_ROTATES))
    elif kind in ("longrope", "su") or "long_factor" in rope:  # the first Phi-3 releases call it "yarn"
        for length in ("long", "short"):
            factors = [entry.number("") for entry in rope.entries(f"{length}_factor", size // 2)]
            conversion.add(f"rope_factors_{length}.weight", factors)
        magnitude = math.sqrt(1 + math.log(max(factor, 1)) / math.log(original))
        metadata |= {
            "rope.scaling.type": "longrope",
            "rope.scaling.original_context_length": original,
            "rope.scaling.attn_factor": rope.number("attention_factor", magnitude),
        }
    elif kind == "yarn":
        metadata |= {"rope.scaling.original_context_length": original, **_yarn(rope, factor)}
        metadata["context_length"] = max(context, int(original * factor))  # which people who add YaRN leave as it was


def convert_local_rope(conversion: Conversion, usual_base: float) -> None:
    """The windowed layers' own RoPE, which is never scaled."""
    local = conversion.config.section("rope_parameters").section("sliding_attention")
    local.choice("rope_type", ("default",), "default")
    conversion.metadata["rope.freq_base_swa"] = local.number("rope_theta", usual_base)


def convert_rope_sections(conversion: Conversion, usual: Sequence[int]) -> None:
    """How many of RoPE's pairs follow the time, the row and the column of a picture's token."""
    rope = rope_settings(conversion.config)
    sections = rope.counts("mrope_section", 3) if "mrope_section" in rope else usual
    conversion.metadata["rope.dimension_sections"] = np.array([*sections, 0], np.int32)


def _yarn(rope: Fields, factor: float) -> dict[str, object]:
    above = rope.number("mscale", 0, least=0)
    below = rope.number("mscale_all_dim", 0, least=0)
    usual = yarn_magnitude(factor)
    magnitude = yarn_magnitude(factor, above) / yarn_magnitude(factor, below) if above and below else usual
    return {
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": factor,
        "rope.scaling.yarn_truncate": rope.flag("truncate", True),
        "rope.scaling.attn_factor": rope.number("attention_factor", magnitude) / usual,
        "rope.scaling.yarn_beta_fast": rope.number("beta_fast", 32),
        "rope.scaling.yarn_beta_slow": rope.number("beta_slow", 1),
    }
