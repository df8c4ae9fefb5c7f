"""The recurrent ops, for one sequence, as matrix products over a block of tokens with no loop inside the block.

Within a block, `decay[h, t, s]` is how much of what token s added to the state is left at token t. The work grows with
the square of a block's length: a dynamic model is given one block at a time, and a static one unrolls its chunk.
"""

import math
from collections.abc import Callable

import numpy as np

from ovenbird.backends.openvino import ports
from ovenbird.backends.openvino.api import (
    Value,
    floats,
    gather,
    integers,
    length,
    matmul,
    narrow,
    opset,
    transpose,
    unsqueeze,
)
from ovenbird.backends.openvino.translation import Translation
from ovenbird.graph import Node, ops

BLOCK = 64
_ROWS, _COLUMNS = np.indices((BLOCK, BLOCK))
# Masks on [t, s]: the triangle with its diagonal, the one without, and the identity. Then come the lower
# left corners that join runs of 1, 2, 4... tokens into runs twice as long.
_PATTERNS = [_ROWS >= _COLUMNS, _ROWS > _COLUMNS, _ROWS == _COLUMNS] + [
    (_ROWS > _COLUMNS) & ((_ROWS ^ _COLUMNS) >> level == 1) for level in range(BLOCK.bit_length() - 1)
]


class _Block:
    """The decays within a block, from the logarithm of each token's own, [heads, tokens, 1]."""

    def __init__(self, patterns: list[Value], logs: Value) -> None:
        self.lower, self.below, self.identity, *self.corners = patterns
        # Summed directly: the difference of two running sums would lose the small ones.
        self.decay = opset.exp(matmul(self.lower, logs * self.below)) * self.lower
        self.from_start = opset.exp(matmul(self.lower, logs))
        self.to_end = transpose(narrow(self.decay, 1, -1), 0, 2, 1)

    def read(self, state: Value, queries: Value, keys: Value, added: Value) -> Value:
        """Each token's query times the state as it is at that token."""
        return matmul(queries, state) * self.from_start + matmul(matmul(queries, keys, flip_b=True) * self.decay, added)

    def advance(self, state: Value, keys: Value, added: Value) -> Value:
        return state * narrow(self.from_start, 1, -1) + matmul(keys, added * self.to_end, flip_a=True)


def ssm_conv(t: Translation, node: Node, op: ops.SsmConv, x: Value, kernel: Value) -> Value:
    kept, _ = op.slot.shape
    history = opset.concat([t.recall(op.slot.key, op.slot.shape), x], 0)
    count = t.parameter(ports.REAL_TOKENS, [1], "i32")
    t.keep(op.slot.key, gather(history, count + integers(range(kept))))
    out = x * gather(kernel, integers(kept), 1)
    for tap in range(kept):
        out += narrow(history, 0, tap, tap - kept) * gather(kernel, integers(tap), 1)
    return out


def ssm_scan(t: Translation, node: Node, op: ops.SsmScan, x: Value, step: Value, a: Value, b: Value, c: Value) -> Value:
    heads = node.dim(1)
    groups = node.inputs[3].dim(1)
    b, c = (gather(grouped, integers(np.arange(heads) // (heads // groups)), 1) for grouped in (b, c))
    step = _real_only(t, step)
    return _scan(t, op.slot, lambda block, state, keys, added: added, step * unsqueeze(a, 1), c, b, x * step)


def gated_delta_net(
    t: Translation, node: Node, op: ops.GatedDeltaNet, q: Value, k: Value, v: Value, gate: Value, beta: Value
) -> Value:
    heads, key_size, _ = op.slot.shape
    q, k = (gather(shared, integers(np.arange(heads) % node.inputs[0].dim(1)), 1) for shared in (q, k))
    q *= floats(1 / math.sqrt(key_size))
    return _scan(t, op.slot, _surprises, _real_only(t, gate), q, k, v, _real_only(t, beta))


def _surprises(block: _Block, state: Value, keys: Value, values: Value, beta: Value) -> Value:
    """What each token adds depends on what those before it added: solve (I + overlap) added = surprise.

    The triangle is inverted by doubling the length of the runs that are solved, which is as stable as substitution.
    """
    overlap = matmul(keys, keys, flip_b=True) * block.decay * beta
    inverse = block.identity - overlap * block.corners[0]
    for corners in block.corners[1:]:
        inverse -= matmul(matmul(inverse, overlap * corners), inverse)
    return matmul(inverse, (values - matmul(keys, state) * block.from_start) * beta)


def _real_only(t: Translation, per_head: Value) -> Value:
    """[tokens, heads, 1], zero for padding, which then neither fades the state nor adds to it."""
    if t.form.tokens:
        real = opset.less(integers(np.arange(t.form.tokens)[:, None]), t.parameter(ports.REAL_TOKENS, [1], "i32"))
        per_head *= opset.convert(real, "f32")
    return unsqueeze(per_head, 2)


def _scan(t: Translation, slot: ops.StateSlot, additions: Callable[..., Value], *per_token: Value) -> Value:
    """state = state * exp(log) + outer(key, added), and out = query @ state.

    `per_token` has the logs, queries and keys, and then what else `additions` needs, each as [tokens, heads, size].
    """
    state = t.recall(slot.key, slot.shape)
    tokens = t.form.tokens
    by_head = [transpose(value, 1, 0, 2) for value in per_token]
    outs = []
    for start in range(0, tokens or 1, BLOCK):
        logs, queries, keys, *rest = (narrow(x, 1, start, start + BLOCK) for x in by_head) if tokens else by_head
        block = _Block(_patterns(t, min(BLOCK, tokens - start) if tokens else None, logs), logs)
        added = additions(block, state, keys, *rest)
        outs.append(block.read(state, queries, keys, added))
        state = block.advance(state, keys, added)
    t.keep(slot.key, state)
    return transpose(opset.concat(outs, 1), 1, 0, 2)


def _patterns(t: Translation, size: int | None, logs: Value) -> list[Value]:
    def cut() -> list[Value]:
        if size:
            return [floats(pattern[:size, :size]) for pattern in _PATTERNS[: 4 + max(0, (size - 1).bit_length() - 1)]]
        stop = opset.concat([length(logs, 1)] * 2, 0)
        return [opset.slice(floats(pattern), integers([0, 0]), stop, integers([1, 1])) for pattern in _PATTERNS]

    return t.once(("patterns", size), cut)
