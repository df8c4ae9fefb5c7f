"""The ops that keep state in the cache, one sequence at a time."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise

import numpy as np

from ovenbird.backends.batch import Batch
from ovenbird.backends.cache import FLOAT16_MAX, HostCache, page_rows
from ovenbird.backends.reference.stateless import attend
from ovenbird.graph import Node, ops


def evaluate(node: Node, batch: Batch, cache: HostCache, arguments: list[np.ndarray]) -> np.ndarray:
    op = node.op
    assert isinstance(op, ops.Attention | ops.StoreKeys | ops.SsmConv | ops.SsmScan | ops.GatedDeltaNet | ops.NgramIds)
    assert op.slot

    def rows(start: int, stop: int) -> list[np.ndarray]:
        return [x[start:stop] if source.dynamic_axis else x for source, x in zip(node.inputs, arguments, strict=True)]

    results = []
    for span, first, last in zip(batch.spans, batch.row_starts, batch.row_starts[1:], strict=False):
        table = span.tables[cache.layout.group_of(op.slot)]
        if isinstance(op, ops.StoreKeys):
            _store(op.slot, cache, table, span.start, rows(first, last))
            results.append(rows(first, last)[0])
            continue
        if isinstance(op, ops.Attention):
            results.append(_attention(op, op.slot, cache, table, span.start, *rows(first, last)))
            continue
        recurrence = partial(_ngram_ids, op) if isinstance(op, ops.NgramIds) else _RECURRENCES[type(op)]
        states = cache.pages[op.slot.key]
        if span.start == 0:
            states[table[0]] = 0
        first_drafted = last - len(table) + 1
        results.append(recurrence(states[table[0]], *rows(first, first_drafted)))
        for row, (before, page) in enumerate(pairwise(table), first_drafted):
            states[page] = states[before]
            results.append(recurrence(states[page], *rows(row, row + 1)))
    return np.concatenate(results)


def _store(slot: ops.KVSlot, cache: HostCache, table: Sequence[int], start: int, arrays: list[np.ndarray]) -> None:
    for name, rows in zip(slot.arrays, arrays, strict=True):
        cache.pages[name][page_rows(table, start, start + len(rows))] = rows.clip(-FLOAT16_MAX, FLOAT16_MAX)


def _attention(
    op: ops.Attention, slot: ops.KVSlot, cache: HostCache, table: Sequence[int], start: int, *inputs: np.ndarray
) -> np.ndarray:
    q = inputs[0]
    extras = op.by_name(inputs[3:])
    stop = start + len(q)
    window = slot.window or stop
    oldest = max(0, start - window + 1)

    def cached(array: str) -> np.ndarray:
        return cache.pages[f"{slot.key}.{array}"][page_rows(table, oldest, stop)]

    if op.stores:
        arrays = list(inputs[1:2] if slot.latent else inputs[1:3])
        _store(slot, cache, table, start, [*arrays, extras["index_keys"]] if slot.index_size else arrays)
    keys = cached("keys")
    values = keys[..., : slot.value_size] if slot.latent else cached("values")
    offsets = np.arange(oldest, stop) - np.arange(start, stop)[:, None]  # [queries, keys]
    visible = offsets > -window
    if op.causal:
        visible &= offsets <= (extras["lookahead"].clip(0)[:, None] if "lookahead" in extras else 0)
    if op.chunked:
        visible &= offsets >= -(np.arange(start, stop)[:, None] % window)
    if op.radius is not None:
        visible &= abs(offsets) <= op.radius
    if op.within:
        positions = np.arange(oldest, stop)
        visible &= (positions >= op.within.start) & (positions < op.within.stop)
    if "index_keys" in extras:
        visible &= _chosen_keys(op, extras["index_queries"], cached("index")[:, 0])
    bias = sinks = None
    if (entries := extras.get("relative_bias")) is not None:
        entries = np.broadcast_to(entries, (*q.shape[:2], entries.shape[-1]))
        bias = np.take_along_axis(entries, (offsets - op.bias_start).clip(0, entries.shape[-1] - 1)[:, None], -1)
    if "sinks" in extras:
        sinks = np.broadcast_to(extras["sinks"], q.shape[:2])
    return attend(op, q, keys, values, visible, bias, sinks)


def _chosen_keys(op: ops.Attention, queries: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """[queries, keys]: what sparse attention lets the last tokens of a sequence see."""
    size = op.block_size
    scores = np.maximum(queries @ keys[size - 1 :: size].astype(np.float32).T, 0).sum(1)  # [queries, blocks]
    blocks = np.arange(len(keys)) // size
    chosen = []
    for length, own in enumerate(scores, len(keys) - len(queries) + 1):
        complete = length // size
        best = np.argsort(-own[:complete], stable=True)[: op.blocks_kept]
        chosen.append(np.isin(blocks, best) | (blocks >= complete))
    return np.array(chosen)


def _ngram_ids(op: ops.NgramIds, state: np.ndarray, tokens: np.ndarray) -> np.ndarray:
    """The state has the earlier tokens, latest first, each less the separator: so zero stands for a separator."""
    heads = len(op.sizes) // len(state)
    rows = []
    for token in tokens.tolist():
        hashed = token * op.multipliers[0]
        hashes = []
        for earlier, multiplier in zip(state.astype(int).tolist(), op.multipliers[1:], strict=True):
            hashed ^= (earlier + op.separator) * multiplier
            hashes += [hashed % 2**64] * heads
        rows.append([offset + each % size for each, size, offset in zip(hashes, op.sizes, op.offsets, strict=True)])
        state[...] = 0 if token == op.separator else [token - op.separator, *state[:-1]]
    return np.array(rows)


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
