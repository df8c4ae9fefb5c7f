"""Attention, and the variants of it that models use."""

from dataclasses import replace
from typing import NamedTuple

from ovenbird.graph import ops
from ovenbird.graph.builder.checks import require, require_floats, require_ids, require_tokens
from ovenbird.graph.builder.layout import narrow
from ovenbird.graph.node import Axis, Node

_BLOCK_SIZES = (1, 2, 4, 8, 16, 32)  # a block never crosses a page of the cache


class SparseIndex(NamedTuple):
    """The indexer of sparse attention: `queries` [tokens, heads, size] and `keys` [tokens, 1, size].

    A sequence is cut into blocks of `block_size` tokens. A block's score is relu(query . key), summed over the heads,
    with the index key of its last token. A token sees the best `blocks_kept` of the blocks that are complete at its
    position, and the unfinished one. Of equal blocks the earlier wins.
    """

    queries: Node
    keys: Node
    block_size: int
    blocks_kept: int


def attention(
    q: Node,
    k: Node,
    v: Node | int,
    *,
    scale: float,
    key: str | None = None,
    causal: bool = False,
    window: int | None = None,
    chunked: bool = False,
    soft_cap: float | None = None,
    radius: int | None = None,
    sinks: Node | None = None,
    relative_bias: Node | None = None,
    bias_start: int | None = None,
    lookahead: Node | None = None,
    index: SparseIndex | None = None,
    within: range | None = None,
    bounds: Node | None = None,
) -> Node:
    """soft_max(q k * scale) v, over [rows, heads, size]. Adjacent query heads share a key head.

    With a `key`, k and v are the batch's new rows: they join their sequences in the cache, and a query sees its own
    sequence, all of it unless `causal`. Layers that share keys and values pass the same `key`, `k` and `v`.
    Without one, every query sees all of k and v, even across sequences. Either way they are rounded to float16.
    With `soft_cap`, a score s becomes soft_cap * tanh(s / soft_cap).

    Without a `key`, `bounds` can cut the rows into runs that see only themselves, such as the windows of a picture.
    It is int32 [tokens, 2]: the first row of each one's run, and the row after its last.

    The rest need a `key`. Below, an offset is a key's position minus the query's.

    - A number as `v` is latent attention: the values are that many first columns of k, and only k is cached.
    - `window` keeps a causal query to the last so many positions. `radius` keeps any other to offsets of that size.
    - If `chunked`, the window does not slide: a query sees back to the latest position that is a multiple of it.
    - `sinks`, [heads] or [tokens, heads], is one more score in each soft_max, with no value behind it.
    - `relative_bias`, [heads, n] or [tokens, heads, n], adds entry offset - `bias_start` to each score, or the
      nearest entry that there is. By default offset 0 is in the middle.
    - `lookahead`, int32 [tokens], lets a causal query also see so many later tokens, as far as the batch has them.
    - `index` makes causal attention sparse.
    - `within` keeps every query to the keys at these positions. Each query must be left with at least one.
    """
    latent = isinstance(v, int)
    v = narrow(k, -1, 0, v) if isinstance(v, int) else v
    require_floats("attention", q, k, v)
    ranks = len(q.shape) == len(k.shape) == len(v.shape) == 3
    fits = ranks and k.shape[:2] == v.shape[:2] and q.shape[2] == k.shape[2] and q.dim(1) % k.dim(1) == 0
    require(fits, "attention needs [rows, heads, size] with a whole number of query heads per key head", q, k, v)
    require(window is None or (causal and window > 0), "a window must be positive, and needs causal attention")
    require(window or not chunked, "chunked attention needs a window, which is the size of a chunk")
    require(radius is None or (not causal and radius >= 0), "a radius cannot be negative, or limit causal attention")
    require(soft_cap is None or soft_cap > 0, "a soft cap must be positive")
    require(within is None or (within.step == 1 and 0 <= within.start < within.stop), "within is a range of positions")
    require(within is None or index is None, "sparse attention cannot be kept within a range")

    op = ops.Attention(float(scale), None, causal, soft_cap, radius, within=within, chunked=chunked)
    extras: dict[ops.AttentionInput, Node] = {}
    if sinks is not None:
        _require_per_head("sinks", sinks, sinks.shape, q)
        extras["sinks"] = sinks
    if relative_bias is not None:
        _require_per_head("relative_bias", relative_bias, relative_bias.shape[:-1], q)
        op = replace(op, bias_start=-(relative_bias.dim(-1) // 2) if bias_start is None else bias_start)
        extras["relative_bias"] = relative_bias
    if lookahead is not None:
        require_ids("lookahead", lookahead)
        require(causal and lookahead.shape == (Axis.TOKENS,), "lookahead is [tokens], for causal attention", lookahead)
        extras["lookahead"] = lookahead
    if index is not None:
        _check_index(index)
        require(causal and not window and not lookahead, "sparse attention is causal, with no window or lookahead")
        op = replace(op, block_size=index.block_size, blocks_kept=index.blocks_kept)
        extras["index_queries"] = index.queries
        extras["index_keys"] = index.keys

    if key is None:
        require(not causal, "causal attention needs a cache key")
        require(k.dynamic_axis in (None, q.dynamic_axis), "keys of a dynamic length need queries of that length", q, k)
        require(not (extras or latent or within) and radius is None, "this variant of attention needs a cache key")
        if bounds is not None:
            require_ids("bounds", bounds)
            require(bounds.shape == (Axis.TOKENS, 2), "bounds are [tokens, 2]", bounds)
            require_tokens("attention within bounds", q, k)
            require(q.shape == k.shape and not soft_cap, "bounds need a key for each query, and no soft cap", q, k)
            extras["bounds"] = bounds
            op = replace(op, extras=("bounds",))
    else:
        require(bounds is None, "attention within bounds has no cache")
        require_tokens("cached attention", q, k)
        slot = ops.KVSlot(key, k.dim(1), k.dim(2), v.dim(2), window, latent, index.keys.dim(2) if index else 0)
        op = replace(op, slot=slot, extras=tuple(extras))
    return Node(op, (q, k, v, *extras.values()), (*q.shape[:2], v.shape[2]))


def attend_to_cache(q: Node, slot: ops.KVSlot, *, scale: float) -> Node:
    """Causal attention to the keys and values that an earlier run left in `slot`, up to each query's own position."""
    require_tokens("attend_to_cache", q)
    fits = len(q.shape) == 3 and q.dim(2) == slot.key_size and q.dim(1) % slot.heads == 0
    require(fits, f"attend_to_cache needs heads of {slot.key_size}, a whole number for each of {slot.heads}", q)
    return Node(ops.Attention(float(scale), slot, causal=True, stores=False), (q,), (*q.shape[:2], slot.value_size))


def _require_per_head(name: str, node: Node, leading: tuple[int | Axis, ...], q: Node) -> None:
    require_floats(name, node)
    require(leading in (q.shape[1:2], q.shape[:2]), f"{name} must start with [heads] or [tokens, heads]", node, q)


def _check_index(index: SparseIndex) -> None:
    queries, keys, block_size, blocks_kept = index
    require_tokens("a sparse index", queries, keys)
    fits = len(queries.shape) == 3 and keys.shape[1:] == (1, queries.shape[2])
    require(fits, "a sparse index needs [tokens, heads, size] and [tokens, 1, size]", queries, keys)
    require(block_size in _BLOCK_SIZES and blocks_kept > 0, f"a sparse index keeps blocks of one of {_BLOCK_SIZES}")
