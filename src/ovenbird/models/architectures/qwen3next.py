"""Qwen3-Next: the forerunner of Qwen3.5-MoE, whose delta net has its projections fused, key head by key head."""

from functools import partial

from ovenbird import graph as g
from ovenbird.graph import Node
from ovenbird.models.architecture import Architecture
from ovenbird.models.architectures import qwen2moe, qwen35
from ovenbird.models.convert.conversion import Conversion
from ovenbird.models.layers.basic import flatten, heads, linear, split
from ovenbird.models.layers.stack import Outputs, decoder, pre_norm_layer
from ovenbird.models.reader import Reader

_NAMES = qwen35.NAMES | {"linear_attn.in_proj_qkvz": "ssm_in", "linear_attn.in_proj_ba": "ssm_ba"}


def build(model: Reader) -> Outputs:
    model.assume({"ssm.v_head_reordered": False})
    return decoder(model, pre_norm_layer(mixer, qwen2moe.mlp, second_norm="post_attention_norm"))


def mixer(block: Reader, x: Node) -> Node:
    return delta_net(block, x) if qwen35.is_recurrent(block) else qwen35.attention(block, x)


def delta_net(block: Reader, x: Node) -> Node:
    inner, count, groups, key_size = qwen35.delta_sizes(block)

    def projections(name: str, *widths: int) -> list[Node]:
        shares = [width // groups for width in widths]
        return [flatten(part) for part in split(heads(linear(block, name, x, sum(widths)), sum(shares)), *shares)]

    keys = groups * key_size
    if block.has("ssm_in.weight"):
        *parts, gate = projections("ssm_in", keys, keys, inner, inner)
        mixed = g.concat(parts, -1)
    else:  # llama.cpp's later files have it sorted
        mixed = linear(block, "attn_qkv", x, 2 * keys + inner)
        gate = linear(block, "attn_gate", x, inner)
    beta, alpha = projections("ssm_ba", count, count)
    return qwen35.delta_rule(block, mixed, gate, beta, alpha)


def convert(conversion: Conversion) -> None:
    qwen35.convert_hybrid(conversion, _NAMES)
    qwen2moe.convert_mixture(conversion)


ARCHITECTURE = Architecture(
    "qwen3next",
    build,
    convert,
    {"qwen3_next": qwen35.DEFAULTS | {"norm_topk_prob": True}},
    build_drafter=partial(qwen35.build_drafter, mlp=qwen2moe.mlp),
)
