"""The ops that keep state in the cache, one sequence at a time."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from ovenbird.backends.batch import Batch
from ovenbird.backends.cache import HostCache, page_rows
from ovenbird.backends.reference.stateless import attend
from ovenbird.graph import Node, ops

_FLOAT16_MAX = float(np.finfo(np.float16).max)


def evaluate(node: Node, batch: Batch, cache: HostCache, arguments: list[np.ndarray]) -> np.ndarray:
    op = node.op
    assert isinstance(op, ops.Attention | ops.SsmConv | ops.SsmScan | ops.GatedDeltaNet) and op.slot
    results = []
    for span, first, last in zip(batch.spans, batch.row_starts, batch.row_starts[1:], strict=False):
        table = span.tables[cache.layout.group_of(op.slot)]
        own = [x[first:last] if source.dynamic_axis else x for source, x in zip(node.inputs, arguments, strict=True)]
        if isinstance(op, ops.Attention):
            results.append(_attention(op, op.slot, cache, table, span.start, *own))
        else:
            state = cache.pages[op.slot.key][table[0]]
            if span.start == 0:
                state[...] = 0
            results.append(_RECURRENCES[type(op)](state, *own))
    return np.concatenate(results)


def _attention(
    op: ops.Attention, slot: ops.KVSlot, cache: HostCache, table: Sequence[int], start: int, *qkv: np.ndarray
) -> np.ndarray:
    q, k, v = qkv
    stop = start + len(q)
    keys, values = cache.pages[f"{slot.key}.keys"], cache.pages[f"{slot.key}.values"]
    new = page_rows(table, start, stop)
    keys[new], values[new] = k.clip(-_FLOAT16_MAX, _FLOAT16_MAX), v.clip(-_FLOAT16_MAX, _FLOAT16_MAX)
    window = slot.window or stop
    oldest = max(0, start - window + 1)
    age = np.arange(start, stop)[:, None] - np.arange(oldest, stop)
    seen = page_rows(table, oldest, stop)
    return attend(op, q, keys[seen], values[seen], (age < window) & ((age >= 0) | (not op.causal)))


def _ssm_conv(state: np.ndarray, x: np.ndarray, kernel: np.ndarray) -> np.ndarray:
    history = np.concatenate([state, x])
    state[...] = history[len(x) :]
    return np.sum([history[tap : tap + len(x)] * kernel[:, tap] for tap in range(kernel.shape[1])], axis=0)


def _ssm_scan(state: np.ndarray, *inputs: np.ndarray) -> np.ndarray:
    x, step, a, b, c = inputs
    b, c = (np.repeat(grouped, x.shape[1] // b.shape[1], axis=1) for grouped in (b, c))
    out = np.empty_like(x)
    for t in range(len(x)):
        state *= np.exp(step[t] * a)[:, None, None]
        state += b[t, :, :, None] * (x[t] * step[t, :, None])[:, None, :]
        out[t] = np.einsum("hn,hnp->hp", c[t], state)
    return out


def _gated_delta_net(state: np.ndarray, *inputs: np.ndarray) -> np.ndarray:
    q, k, v, gate, beta = inputs
    q, k = (np.tile(shared, (1, v.shape[1] // k.shape[1], 1)) for shared in (q, k))
    out = np.empty_like(v)
    for t in range(len(v)):
        state *= np.exp(gate[t])[:, None, None]
        surprise = (v[t] - np.einsum("hk,hkv->hv", k[t], state)) * beta[t, :, None]
        state += k[t, :, :, None] * surprise[:, None, :]
        out[t] = np.einsum("hk,hkv->hv", q[t], state) / math.sqrt(k.shape[2])
    return out


_RECURRENCES: dict[type, Callable[..., np.ndarray]] = {
    ops.SsmConv: _ssm_conv,
    ops.SsmScan: _ssm_scan,
    ops.GatedDeltaNet: _gated_delta_net,
}
