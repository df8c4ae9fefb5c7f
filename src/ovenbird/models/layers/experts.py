"""A mixture of experts: each token goes through the few feed-forward networks that a router picks for it."""

import functools

from ovenbird import graph as g
from ovenbird.graph import Node
from ovenbird.graph.ops import UnaryFunction
from ovenbird.models.layers.basic import flatten, gated, linear, split
from ovenbird.models.reader import Reader


def route(block: Reader, x: Node) -> tuple[Node, Node]:
    """The ids of each token's experts, and their shares of its result."""
    count = block.count("expert_count")
    scores = linear(block, "ffn_gate_inp", x, count)
    ids = g.top_k(scores, block.count("expert_used_count", most=count))
    odds = g.soft_max(scores)
    scales = block.weight("ffn_down_exps.scale", count) if block.has("ffn_down_exps.scale") else None
    shares = g.take(g.mul(odds, scales) if scales else odds, ids)
    if not block.flag("expert_weights_norm", True):
        return ids, shares
    return ids, g.div(shares, g.sum_rows(g.take(odds, ids) if scales else shares))


def mix(block: Reader, x: Node, ids: Node, shares: Node, activation: UnaryFunction = "silu") -> Node:
    count, used = block.count("expert_count"), ids.dim(1)
    size = block.count(block.spelling("expert_feed_forward_length", "feed_forward_length"))

    def by_experts(name: str, rows: Node, length: int) -> Node:
        return g.mul_mat_id(block.weight(f"ffn_{name}_exps.weight", count, length, rows.dim(-1)), rows, ids)

    x = g.reshape(x, (x.shape[0], 1, -1))
    if block.has("ffn_gate_up_exps.weight"):
        gate, up = split(by_experts("gate_up", x, 2 * size), size, size)
    else:
        gate, up = by_experts("gate", x, size), by_experts("up", x, size)
    results = by_experts("down", gated(activation, gate, up), block.width)
    weighted = flatten(g.mul(results, g.reshape(shares, (*shares.shape, 1))))
    return functools.reduce(g.add, split(weighted, *[block.width] * used))


def experts(block: Reader, x: Node) -> Node:
    return mix(block, x, *route(block, x))
