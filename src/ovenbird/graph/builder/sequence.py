"""Ops that look along a sequence. `key` names the slot of the cache in which one keeps its state between runs."""

from collections.abc import Iterable

from ovenbird.graph import ops
from ovenbird.graph.builder.checks import require, require_floats, require_ids
from ovenbird.graph.node import Axis, Node

MAX_TAPS = 64  # backends unroll them; models have 3 or 4


def rope(x: Node, positions: Node, frequencies: Iterable[float], *, interleaved: bool, magnitude: float = 1.0) -> Node:
    """Turn pair i of each head of [tokens, heads, size] by position * frequencies[i], and scale it by `magnitude`.

    With n frequencies, pair i is (2i, 2i + 1) if `interleaved` and otherwise (i, n + i). Later values pass through.
    """
    require_floats("rope", x)
    require_ids("rope", positions)
    op = ops.Rope(tuple(map(float, frequencies)), interleaved, float(magnitude))
    fits = len(x.shape) == 3 and positions.shape == x.shape[:1] and 0 < 2 * len(op.frequencies) <= x.dim(2)
    require(fits, f"rope needs [tokens, heads, {2 * len(op.frequencies)} or more] and [tokens]", x, positions)
    return Node(op, (x, positions), x.shape)


def attention(
    q: Node,
    k: Node,
    v: Node,
    *,
    scale: float,
    key: str | None = None,
    causal: bool = False,
    window: int | None = None,
    soft_cap: float | None = None,
) -> Node:
    """soft_max(q k * scale) v, over [rows, heads, size]. Adjacent query heads share a key head.

    With a `key`, k and v are the batch's new rows: they join their sequences in the cache, and a query sees its own
    sequence, all of it unless `causal`. Layers that share keys and values pass the same `key`, `k` and `v`.
    Without one, every query sees all of k and v, which have a fixed length. Either way they are rounded to float16.
    With `soft_cap`, a score s becomes soft_cap * tanh(s / soft_cap).
    """
    require_floats("attention", q, k, v)
    ranks = len(q.shape) == len(k.shape) == len(v.shape) == 3
    fits = ranks and k.shape[:2] == v.shape[:2] and q.shape[2] == k.shape[2] and q.dim(1) % k.dim(1) == 0
    require(fits, "attention needs [rows, heads, size] with a whole number of query heads per key head", q, k, v)
    require(window is None or (causal and window > 0), "a window must be positive, and needs causal attention")
    require(soft_cap is None or soft_cap > 0, "a soft cap must be positive")
    if key is None:
        require(not k.dynamic_axis and not causal, "causal attention, and keys of a dynamic length, need a cache key")
        slot = None
    else:
        _require_tokens("cached attention", q, k)
        slot = ops.KVSlot(key, k.dim(1), k.dim(2), v.dim(2), window)
    return Node(ops.Attention(float(scale), slot, causal, soft_cap), (q, k, v), (*q.shape[:2], v.shape[2]))


def ssm_conv(x: Node, kernel: Node, *, key: str) -> Node:
    """A causal convolution of each channel of [tokens, channels] by its row of [channels, taps], oldest tap first."""
    _require_tokens("ssm_conv", x)
    require_floats("ssm_conv", kernel)
    fits = len(x.shape) == len(kernel.shape) == 2 and kernel.shape[0] == x.shape[1] and 1 < kernel.dim(1) <= MAX_TAPS
    require(fits, f"ssm_conv needs [tokens, channels] and [channels, 2 to {MAX_TAPS} taps]", x, kernel)
    return Node(ops.SsmConv(ops.StateSlot(key, (kernel.dim(1) - 1, x.dim(1)))), (x, kernel), x.shape)


def ssm_scan(x: Node, step: Node, a: Node, b: Node, c: Node, *, key: str) -> Node:
    """Mamba-2's recurrence. For each head: state = state * exp(step * a) + outer(b, x * step), and out = c @ state.

    x is [tokens, heads, size], step [tokens, heads], a [heads], and b and c [tokens, groups, state size].
    Adjacent heads share a group.
    """
    _require_tokens("ssm_scan", x, step, b, c)
    require_floats("ssm_scan", a)
    ranks = len(x.shape) == len(b.shape) == 3 and b.shape == c.shape
    fits = ranks and step.shape == x.shape[:2] and a.shape == x.shape[1:2] and x.dim(1) % b.dim(1) == 0
    require(fits, "ssm_scan needs a step and a rate per head, and a whole number of heads per group", x, step, a, b, c)
    return Node(ops.SsmScan(ops.StateSlot(key, (x.dim(1), b.dim(2), x.dim(2)))), (x, step, a, b, c), x.shape)


def gated_delta_net(q: Node, k: Node, v: Node, gate: Node, beta: Node, *, key: str) -> Node:
    """For each head: state *= exp(gate); state += outer(k, (v - k @ state) * beta); out = q @ state / sqrt(key size).

    q and k are [tokens, key heads, key size], v [tokens, heads, size], and gate and beta [tokens, heads].
    Head h uses key head h % key heads.
    """
    _require_tokens("gated_delta_net", q, k, v, gate, beta)
    ranks = len(q.shape) == len(v.shape) == 3 and q.shape == k.shape
    fits = ranks and gate.shape == beta.shape == v.shape[:2] and v.dim(1) % k.dim(1) == 0
    require(fits, "gated_delta_net needs a gate and a beta per head, and whole heads per key", q, k, v, gate, beta)
    slot = ops.StateSlot(key, (v.dim(1), k.dim(2), v.dim(2)))
    return Node(ops.GatedDeltaNet(slot), (q, k, v, gate, beta), v.shape)


def _require_tokens(op: str, *nodes: Node) -> None:
    require_floats(op, *nodes)
    require(all(node.dynamic_axis == Axis.TOKENS for node in nodes), f"{op} needs the token axis first", *nodes)
