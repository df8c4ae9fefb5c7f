"""A mixture of experts: each token goes through the few MLPs that a router picks for it."""

from functools import reduce

import numpy as np

from ovenbird import graph as g
from ovenbird.graph import Node
from ovenbird.graph.ops import UnaryFunction
from ovenbird.models.layers.basic import (
    Gating,
    flatten,
    gated,
    gated_feed_forward,
    heads,
    linear,
    scaled,
    split,
    sum_heads,
)
from ovenbird.models.reader import Reader

# GGUF's numbers for a router's gating function.
SOFTMAX = 1
SIGMOID = 2

_MAX_GROUPS = 256
_RULED_OUT = 1e4  # below any corrected score, and within float16


def route(block: Reader, x: Node) -> tuple[Node, Node]:
    """The ids of each token's experts, and their shares of its result."""
    count = block.count("expert_count")
    function = block.count("expert_gating_func", SOFTMAX, least=0)
    if function > SIGMOID:
        raise block.unsupported(f"{block.prefix}expert_gating_func = {function}")
    scores = linear(block, "ffn_gate_inp", x, count)
    odds = g.unary("sigmoid", scores) if function == SIGMOID else g.soft_max(scores)
    is_corrected = block.has("exp_probs_b.bias")
    if is_corrected:  # it balances the load: it changes the choice, but not the shares
        scores = g.add(odds, block.weight("exp_probs_b.bias", count))
    groups = block.count("expert_group_count", 0, least=0, most=_MAX_GROUPS)
    if 0 < block.count("expert_group_used_count", groups, least=0) < groups:
        scores = _within_best_groups(block, scores if is_corrected else odds, 2 if function == SIGMOID else 1)
    ids = g.top_k(scores, block.count("expert_used_count", most=count))
    scales = block.weight("ffn_down_exps.scale", count) if block.has("ffn_down_exps.scale") else None
    shares = g.take(g.mul(odds, scales) if scales else odds, ids)
    if block.flag("expert_weights_norm", True):
        shares = g.div(shares, g.sum_rows(g.take(odds, ids) if scales else shares))
    return ids, scaled(shares, block.number("expert_weights_scale", 0, least=0) or 1)


def _within_best_groups(block: Reader, scores: Node, counted: int) -> Node:
    """DeepSeek's group-limited routing. A group's score is the sum of its best `counted`: two in V3, one in V2."""
    groups = block.divisor("expert_group_count", scores.dim(1))
    grouped = heads(scores, scores.dim(1) // groups)
    group_scores = flatten(g.sum_rows(g.take(grouped, g.top_k(grouped, counted))))
    best = g.top_k(group_scores, block.count("expert_group_used_count"))
    is_chosen = sum_heads(g.get_rows(g.constant(np.eye(groups)), best))  # [tokens, groups]
    return flatten(g.add(grouped, heads(g.scale(is_chosen, _RULED_OUT, -_RULED_OUT), 1)))


def expert_size(block: Reader) -> int:
    """Without its own key it is the MLP's size in Mixtral and Granite, but a share of that in Qwen and Nemotron."""
    if "expert_feed_forward_length" in block:
        return block.count("expert_feed_forward_length")
    return block.tensor("ffn_down_exps.weight", None, None, None).shape[-1]


def expert_linear(block: Reader, name: str, x: Node, ids: Node, size: int) -> Node:
    """[tokens, 1 or chosen, in] by the chosen experts' matrices `name`, plus their biases if the file has them."""
    count = block.count("expert_count")
    y = g.mul_mat_id(block.weight(f"{name}.weight", count, size, x.dim(-1)), x, ids)
    return g.add(y, g.get_rows(block.weight(f"{name}.bias", count, size), ids)) if block.has(f"{name}.bias") else y


def weighted_sum(results: Node, shares: Node) -> Node:
    """Each result is weighted as it is added, so that a backend can do it all in one pass."""
    count = results.dim(1)
    parts = split(flatten(results), *[results.dim(2)] * count)
    return reduce(g.add, map(g.mul, parts, split(shares, *[1] * count)))


def expert_mlps(block: Reader, x: Node, ids: Node, activation: UnaryFunction | Gating = "silu") -> Node:
    """[tokens, 1 or chosen, width] through the chosen experts' gated MLPs."""
    size = expert_size(block)
    if block.has("ffn_gate_up_exps.weight"):
        gate, up = split(expert_linear(block, "ffn_gate_up_exps", x, ids, 2 * size), size, size)
    else:
        gate = expert_linear(block, "ffn_gate_exps", x, ids, size)
        up = expert_linear(block, "ffn_up_exps", x, ids, size)
    return expert_linear(block, "ffn_down_exps", gated(activation, gate, up), ids, block.width)


def mix(block: Reader, x: Node, ids: Node, shares: Node, activation: UnaryFunction | Gating = "silu") -> Node:
    """The chosen experts' results, summed by their shares."""
    return weighted_sum(expert_mlps(block, heads(x, block.width), ids, activation), shares)


def experts(block: Reader, x: Node, activation: UnaryFunction | Gating = "silu") -> Node:
    """A router and its experts, in place of an MLP."""
    return mix(block, x, *route(block, x), activation)


def routed_and_shared(block: Reader, x: Node) -> Node:
    """Routed experts, and those that every token goes through, which are stored as one wider MLP."""
    routed = experts(block, x)
    shared_size = block.count("expert_shared_count", least=0) * expert_size(block)
    return g.add(routed, gated_feed_forward(block, x, size=shared_size, suffix="_shexp")) if shared_size else routed


def has_router(block: Reader) -> bool:
    """For mixtures that may give any layer a plain MLP."""
    return block.has("ffn_gate_inp.weight")


def is_dense(block: Reader) -> bool:
    """Whether this is one of the first layers, which some mixtures give a plain MLP."""
    return block.layer < block.count("leading_dense_block_count", 0, least=0)
