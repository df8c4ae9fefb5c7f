"""Qwen3.5-MoE: Qwen3.5 with routed experts, and one that every token shares."""

from functools import partial

from ovenbird import graph as g
from ovenbird.graph import Node
from ovenbird.models.architecture import Architecture
from ovenbird.models.architectures import qwen35
from ovenbird.models.convert.conversion import Conversion
from ovenbird.models.convert.mapping import convert_experts
from ovenbird.models.layers.basic import gated, gated_feed_forward
from ovenbird.models.layers.experts import experts
from ovenbird.models.layers.stack import Outputs
from ovenbird.models.reader import Reader


def build(model: Reader) -> Outputs:
    return qwen35.build(model, mlp)


def mlp(block: Reader, x: Node) -> Node:
    shared = gated_feed_forward(block, x, size=block.count("expert_shared_feed_forward_length"), suffix="_shexp")
    share = g.mul_mat(block.weight("ffn_gate_inp_shexp.weight", 1, block.width), x)
    return g.add(experts(block, x), gated("sigmoid", share, shared))


def convert(conversion: Conversion) -> None:
    qwen35.convert(conversion)
    convert_experts(conversion)
    conversion.copy_counts({"expert_shared_feed_forward_length": "shared_expert_intermediate_size"})


ARCHITECTURE = Architecture(
    "qwen35moe",
    build,
    convert,
    {"qwen3_5_moe_text": qwen35.DEFAULTS},
    wrappers=("qwen3_5_moe",),
    build_drafter=partial(qwen35.build_drafter, mlp=mlp),
)
