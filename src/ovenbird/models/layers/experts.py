"""A mixture of experts: each token goes through the few MLPs that a router picks for it."""

from collections.abc import Callable
from functools import partial, reduce

from ovenbird import graph as g
from ovenbird.graph import Node
from ovenbird.graph.ops import UnaryFunction
from ovenbird.models.layers.basic import flatten, gated, linear, scaled, split
from ovenbird.models.reader import Reader

# GGUF's numbers for a router's gating function.
SOFTMAX = 1
SIGMOID = 2

Gating = Callable[[Node, Node], Node]  # from the gate and up projections to what the down projection takes


def route(block: Reader, x: Node) -> tuple[Node, Node]:
    """The ids of each token's experts, and their shares of its result."""
    count = block.count("expert_count")
    groups = block.count("expert_group_count", 0, least=0)
    if 0 < block.count("expert_group_used_count", groups, least=0) < groups:
        raise block.unsupported(f"routing within groups of experts ({block.prefix}expert_group_count = {groups})")
    function = block.count("expert_gating_func", SOFTMAX, least=0)
    if function > SIGMOID:
        raise block.unsupported(f"{block.prefix}expert_gating_func = {function}")
    scores = linear(block, "ffn_gate_inp", x, count)
    odds = g.unary("sigmoid", scores) if function == SIGMOID else g.soft_max(scores)
    if block.has("exp_probs_b.bias"):  # it balances the load: it changes the choice, but not the shares
        scores = g.add(odds, block.weight("exp_probs_b.bias", count))
    ids = g.top_k(scores, block.count("expert_used_count", most=count))
    scales = block.weight("ffn_down_exps.scale", count) if block.has("ffn_down_exps.scale") else None
    shares = g.take(g.mul(odds, scales) if scales else odds, ids)
    if block.flag("expert_weights_norm", True):
        shares = g.div(shares, g.sum_rows(g.take(odds, ids) if scales else shares))
    return ids, scaled(shares, block.number("expert_weights_scale", 0, least=0) or 1)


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


def mix(block: Reader, x: Node, ids: Node, shares: Node, activation: UnaryFunction | Gating = "silu") -> Node:
    """The chosen experts' gated MLPs, summed by their shares."""
    size = expert_size(block)
    x = g.reshape(x, (x.shape[0], 1, -1))
    if block.has("ffn_gate_up_exps.weight"):
        gate, up = split(expert_linear(block, "ffn_gate_up_exps", x, ids, 2 * size), size, size)
    else:
        gate = expert_linear(block, "ffn_gate_exps", x, ids, size)
        up = expert_linear(block, "ffn_up_exps", x, ids, size)
    gating = partial(gated, activation) if isinstance(activation, str) else activation
    return weighted_sum(expert_linear(block, "ffn_down_exps", gating(gate, up), ids, block.width), shares)


def experts(block: Reader, x: Node, activation: UnaryFunction | Gating = "silu") -> Node:
    return mix(block, x, *route(block, x), activation)


def is_dense(block: Reader) -> bool:
    """Whether this is one of the first layers, which some mixtures give a plain MLP."""
    return block.layer < block.count("leading_dense_block_count", 0, least=0)
