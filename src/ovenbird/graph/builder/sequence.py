"""Ops that look along a sequence. `key` names the slot of the cache in which one keeps its state between runs."""

from collections.abc import Iterable, Sequence

from ovenbird.graph import ops
from ovenbird.graph.builder.checks import require, require_floats, require_ids, require_tokens
from ovenbird.graph.node import Axis, DType, Node

MAX_TAPS = 64  # backends unroll them; models have 3 or 4


def rope(
    x: Node,
    positions: Node,
    frequencies: Iterable[float],
    *,
    interleaved: bool,
    magnitude: float = 1.0,
    axes: Iterable[int] = (),
) -> Node:
    """Rotate pair i of each head of [tokens, heads, size] by position * frequencies[i], and scale it by `magnitude`.

    With n frequencies, pair i is (2i, 2i + 1) if `interleaved` and otherwise (i, n + i). Later values pass through.
    Positions are [tokens]. With `axes` they are [tokens, axes], and pair i takes its position from column axes[i].
    """
    require_floats("rope", x)
    require_ids("rope", positions)
    op = ops.Rope(tuple(map(float, frequencies)), interleaved, float(magnitude), tuple(map(int, axes)))
    fits = len(x.shape) == 3 and positions.shape[0] == x.shape[0] and 0 < 2 * len(op.frequencies) <= x.dim(2)
    require(fits, f"rope needs [tokens, heads, {2 * len(op.frequencies)} or more] and [tokens]", x, positions)
    require(len(positions.shape) == 1 + bool(op.axes), "rope needs `axes` for positions [tokens, axes]", positions)
    if op.axes:
        fits = len(op.axes) == len(op.frequencies) and 0 <= min(op.axes) <= max(op.axes) < positions.dim(1)
        require(fits, "rope needs one column of the positions for each frequency", positions)
    return Node(op, (x, positions), x.shape)


def ngram_ids(
    tokens: Node, multipliers: Sequence[int], sizes: Sequence[int], offsets: Sequence[int], *, separator: int, key: str
) -> Node:
    """Hash the last 2, 3... tokens to rows of a table, as [tokens, heads]. Each length has an equal share of the heads.

    The hash is the exclusive or of each token times multipliers[its age], in 64 bits. A head's row is
    offset + hash % size. Tokens before the sequence's start, or before an earlier `separator`, count as separators.
    """
    require_ids("ngram_ids", tokens)
    require(tokens.shape == (Axis.TOKENS,), "ngram_ids needs one id per token", tokens)
    earlier = len(multipliers) - 1
    fits = 0 < earlier < MAX_TAPS and 0 < len(sizes) == len(offsets) and len(sizes) % earlier == 0
    require(fits, "ngram_ids needs as many heads for each length of n-gram")
    fits = all(size > 0 <= offset and offset + size < 2**31 for size, offset in zip(sizes, offsets, strict=True))
    require(fits and all(0 <= each < 2**63 for each in multipliers), "ngram_ids needs rows that int32 can number")
    op = ops.NgramIds(ops.StateSlot(key, (earlier,)), tuple(multipliers), tuple(sizes), tuple(offsets), separator)
    return Node(op, (tokens,), (Axis.TOKENS, len(sizes)), DType.I32)


def ssm_conv(x: Node, kernel: Node, *, key: str) -> Node:
    """A causal convolution of each channel of [tokens, channels] by its row of [channels, taps], oldest tap first."""
    require_tokens("ssm_conv", x)
    require_floats("ssm_conv", kernel)
    fits = len(x.shape) == len(kernel.shape) == 2 and kernel.shape[0] == x.shape[1] and 1 < kernel.dim(1) <= MAX_TAPS
    require(fits, f"ssm_conv needs [tokens, channels] and [channels, 2 to {MAX_TAPS} taps]", x, kernel)
    return Node(ops.SsmConv(ops.StateSlot(key, (kernel.dim(1) - 1, x.dim(1)))), (x, kernel), x.shape)


def ssm_scan(x: Node, step: Node, a: Node, b: Node, c: Node, *, key: str) -> Node:
    """Mamba-2's recurrence. For each head: state = state * exp(step * a) + outer(b, x * step), and out = c @ state.

    x is [tokens, heads, size], step [tokens, heads], a [heads], and b and c [tokens, groups, state size].
    Adjacent heads share a group.
    """
    require_tokens("ssm_scan", x, step, b, c)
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
    require_tokens("gated_delta_net", q, k, v, gate, beta)
    ranks = len(q.shape) == len(v.shape) == 3 and q.shape == k.shape
    fits = ranks and gate.shape == beta.shape == v.shape[:2] and v.dim(1) % k.dim(1) == 0
    require(fits, "gated_delta_net needs a gate and a beta per head, and whole heads per key", q, k, v, gate, beta)
    slot = ops.StateSlot(key, (v.dim(1), k.dim(2), v.dim(2)))
    return Node(ops.GatedDeltaNet(slot), (q, k, v, gate, beta), v.shape)
