"""Qwen3.5: three layers of gated delta net to each one of gated attention."""

import numpy as np

from ovenbird import graph as g
from ovenbird.graph import Node
from ovenbird.graph.ops import UnaryFunction
from ovenbird.models.architecture import Architecture
from ovenbird.models.architectures import qwen2moe
from ovenbird.models.convert.conversion import Conversion
from ovenbird.models.convert.mapping import (
    all_but_every,
    convert_decoder,
    convert_rope_sections,
    drop_channel_axis,
    layers_of_type,
)
from ovenbird.models.layers.attention import attend, project, project_out, read_heads
from ovenbird.models.layers.basic import convolve, flatten, gated, gated_feed_forward, heads, linears, rms_norm, split
from ovenbird.models.layers.prediction import Prediction, predict
from ovenbird.models.layers.rope import Rope
from ovenbird.models.layers.stack import Outputs, Part, decoder, pre_norm_layer
from ovenbird.models.reader import Reader

DEFAULTS = {
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "max_position_embeddings": 32768,
    "linear_conv_kernel_dim": 4,
}
NAMES = {
    "post_attention_layernorm": "post_attention_norm",
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
    **qwen2moe.NAMES,
}
_PERIOD = 4
_UNIT_EPSILON = 1e-6


def build(model: Reader, mlp: Part = gated_feed_forward) -> Outputs:
    return decoder(model, pre_norm_layer(mixer, mlp, second_norm="post_attention_norm"))


def build_drafter(model: Reader, target: Reader, mlp: Part = gated_feed_forward) -> Prediction:
    return predict(model, pre_norm_layer(attention, mlp, second_norm="post_attention_norm"))


def mixer(block: Reader, x: Node) -> Node:
    return delta_net(block, x) if is_recurrent(block) else attention(block, x)


def is_recurrent(block: Reader) -> bool:
    by_period = not block.ends_period(block.count("full_attention_interval", _PERIOD))
    return block.flag("attention.recurrent_layers", by_period)


def attention(block: Reader, x: Node, index: g.SparseIndex | None = None) -> Node:
    """Each query head is followed by its gate."""
    sizes = read_heads(block)
    q, k, v = project(block, x, sizes._replace(queries=2 * sizes.queries))
    q, gate = split(heads(q, 2 * sizes.key_size), sizes.key_size, sizes.key_size)
    q, k = Rope().apply(block, rms_norm(block, "attn_q_norm", q), rms_norm(block, "attn_k_norm", k))
    return project_out(block, gated("sigmoid", flatten(gate), attend(block, q, k, v, index=index)))


def delta_net(block: Reader, x: Node, gate_activation: UnaryFunction = "silu") -> Node:
    inner, count, groups, key_size = delta_sizes(block)
    mixed, gate = linears(block, x, "attn_qkv_gate", attn_qkv=2 * groups * key_size + inner, attn_gate=inner)
    beta, alpha = linears(block, x, "ssm_beta_alpha", ssm_beta=count, ssm_alpha=count)
    return delta_rule(block, mixed, gate, beta, alpha, gate_activation)


def delta_sizes(block: Reader) -> tuple[int, int, int, int]:
    """The width of the values, the numbers of value heads and of key heads, and a key head's size."""
    inner = block.count("ssm.inner_size")
    count = block.divisor("ssm.time_step_rank", inner)
    return inner, count, block.divisor("ssm.group_count", count), block.count("ssm.state_size")


def delta_rule(
    block: Reader, mixed: Node, gate: Node, beta: Node, alpha: Node, gate_activation: UnaryFunction = "silu"
) -> Node:
    """The delta net after its projections. `mixed` has the queries, the keys and the values."""
    inner, count, groups, key_size = delta_sizes(block)
    keys = groups * key_size
    mixed = g.unary("silu", convolve(block, "ssm_conv1d", mixed, block.count("ssm.conv_kernel", least=2)))
    q, k, v = split(mixed, keys, keys, inner)
    q, k = (g.scale(g.rms_norm(heads(part, key_size), _UNIT_EPSILON / key_size), key_size**-0.5) for part in (q, k))
    if not block.flag("ssm.v_head_reordered", True):  # adjacent value heads share a key head, so each gets a copy
        q, k = (heads(g.concat([part] * (count // groups), -1), key_size) for part in (q, k))
    step = g.add(alpha, block.weight("ssm_dt" if block.has("ssm_dt") else "ssm_dt.bias", count))  # Ollama's name first
    decay = g.mul(g.unary("softplus", step), block.weight("ssm_a", count))
    y = g.gated_delta_net(q, k, heads(v, inner // count), decay, g.unary("sigmoid", beta), key=block.name("state"))
    y = gated(gate_activation, heads(gate, inner // count), rms_norm(block, "ssm_norm", y))
    return project_out(block, flatten(y), "ssm_out")


def convert(conversion: Conversion, names: dict[str, str] = NAMES) -> None:
    convert_hybrid(conversion, names)
    convert_rope_sections(conversion, (11, 11, 10))
    _deal_value_heads(conversion)


def convert_hybrid(conversion: Conversion, names: dict[str, str]) -> None:
    """What Qwen3-Next has too."""
    config = conversion.config
    convert_decoder(conversion, names)
    conversion.copy_counts(
        {
            "ssm.conv_kernel": "linear_conv_kernel_dim",
            "ssm.state_size": "linear_key_head_dim",
            "ssm.group_count": "linear_num_key_heads",
            "ssm.time_step_rank": "linear_num_value_heads",
        }
    )
    period = config.count("full_attention_interval", _PERIOD)
    conversion.metadata |= {
        "ssm.inner_size": config.count("linear_num_value_heads") * config.count("linear_value_head_dim"),
        "full_attention_interval": period,
        "attention.recurrent_layers": layers_of_type(conversion, "linear_attention", all_but_every(conversion, period)),
    }
    for norm in ("attn_norm", "post_attention_norm", "attn_q_norm", "attn_k_norm", "output_norm"):
        conversion.update(f"{norm}.weight", lambda values: values + 1)
    for norm in ("enorm", "hnorm", "shared_head_norm"):
        conversion.update(f"nextn.{norm}.weight", lambda values: values + 1)
    conversion.update("ssm_a", lambda logs: -np.exp(logs))
    drop_channel_axis(conversion, "ssm_conv1d.weight")


def _deal_value_heads(conversion: Conversion) -> None:
    """A checkpoint has the value heads of each key head together. GGUF deals them out, one to each key head in turn."""
    metadata = conversion.metadata
    groups = metadata["ssm.group_count"]
    inner = metadata["ssm.inner_size"]
    count = metadata["ssm.time_step_rank"]
    share = count // conversion.config.divisor("linear_num_key_heads", count)
    keys = 2 * groups * metadata["ssm.state_size"]

    def dealt(length: int) -> np.ndarray:
        return np.arange(length).reshape(groups, share, -1).swapaxes(0, 1).reshape(-1)

    for name in ("attn_qkv.weight", "ssm_conv1d.weight"):
        conversion.reorder(name, keys + inner, lambda _: np.concatenate([np.arange(keys), keys + dealt(inner)]))
    for name in ("ssm_alpha.weight", "ssm_beta.weight", "ssm_dt.bias", "ssm_a"):
        conversion.reorder(name, count, dealt)
    conversion.reorder("attn_gate.weight", inner, dealt)
    conversion.reorder("ssm_out.weight", inner, dealt, axis=-1)


ARCHITECTURE = Architecture(
    "qwen35", build, convert, {"qwen3_5_text": DEFAULTS}, wrappers=("qwen3_5",), build_drafter=build_drafter
)
