"""Granite 3's mixtures: Granite with experts, and in some an MLP that every token shares."""

from collections.abc import Mapping

from ovenbird import graph as g
from ovenbird.graph import Node
from ovenbird.models.architecture import Architecture
from ovenbird.models.architectures import granite
from ovenbird.models.convert.conversion import Conversion
from ovenbird.models.convert.mapping import convert_experts
from ovenbird.models.layers.basic import gated_feed_forward
from ovenbird.models.layers.experts import experts
from ovenbird.models.layers.stack import Outputs, pre_norm_layer
from ovenbird.models.reader import Reader

_NAMES = {
    "block_sparse_moe.router.layer": "ffn_gate_inp",
    "block_sparse_moe.input_linear": "ffn_gate_up_exps",
    "block_sparse_moe.output_linear": "ffn_down_exps",
    "block_sparse_moe.router": "ffn_gate_inp",
    "block_sparse_moe.experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "block_sparse_moe.experts.down_proj": "ffn_down_exps.weight",
    "shared_mlp.input_linear": "shared_gate_up",
}


def build(model: Reader) -> Outputs:
    return granite.granite_decoder(model, pre_norm_layer(granite.attention, mlp))


def mlp(block: Reader, x: Node) -> Node:
    if not block.count("expert_count", 0, least=0):
        return granite.mlp(block, x)
    y = experts(block, x)
    if size := block.count("expert_shared_feed_forward_length", 0, least=0):
        y = g.add(y, gated_feed_forward(block, x, size=size, suffix="_shexp"))
    return granite.damped(block, y)


def convert(conversion: Conversion, names: Mapping[str, str] = {}) -> None:
    """Without experts, the shared MLP is the only one."""
    config = conversion.config
    has_experts = config.count("num_local_experts", 8, least=0) > 0
    suffix = "_shexp" if has_experts else ""
    granite.convert(conversion, {**_NAMES, "shared_mlp.output_linear": f"ffn_down{suffix}", **names})
    if has_experts:
        convert_experts(conversion)
    if "shared_intermediate_size" in config.defaults and (size := config.count("shared_intermediate_size", least=0)):
        conversion.split_rows("shared_gate_up.weight", {f"ffn_{part}{suffix}.weight": size for part in ("gate", "up")})
        conversion.metadata["expert_shared_feed_forward_length" if has_experts else "feed_forward_length"] = size


ARCHITECTURE = Architecture(
    "granitemoe",
    build,
    convert,
    {"granitemoe": granite.DEFAULTS, "granitemoeshared": granite.DEFAULTS | {"shared_intermediate_size": 0}},
    interleaves_pairs=True,
)
