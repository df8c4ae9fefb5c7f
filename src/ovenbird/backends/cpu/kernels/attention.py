"""Attention over pages, reading each once for all the query heads and nearby tokens that share it.

The softmax is online, as in FlashAttention: keys are taken in segments, and no row of scores is ever whole. Segments
are fixed by absolute position. Each gives a partial result of its own, and those are folded from left to right, so the
bits are the same whether one thread does them all or, for a lone token, many.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from ovenbird.backends.cache import PAGE_TOKENS
from ovenbird.backends.cpu.codegen.control import Variable, loop, pieces, repeat, select, tiles, when
from ovenbird.backends.cpu.codegen.maths import (
    ceil_div,
    clamp,
    exp,
    fma,
    fold_lanes,
    maximum,
    minimum,
    tanh,
    unclamped_exp,
)
from ovenbird.backends.cpu.codegen.values import Index, Pointer, Value, as_value, constant, vector
from ovenbird.backends.cpu.kernels.arguments import ByteRows, FloatRows, Floats, IntRows, Rows
from ovenbird.backends.cpu.kernels.float_matmul import Tile
from ovenbird.backends.cpu.kernels.kernel import WIDTH, Call, Kernel
from ovenbird.backends.cpu.kernels.pages import PageLayout
from ovenbird.backends.cpu.kernels.strips import MAX_LANES
from ovenbird.backends.shared.buffers import Extent
from ovenbird.backends.shared.language import F32, I32, I64, isa
from ovenbird.graph.ops import AttentionInput

SEGMENT = 4 * PAGE_TOKENS
SPLIT_TOKENS = 4  # the most tokens whose segments are ever shared between threads
_BLOCK_ROWS = 24  # queries that take their turns on a page while it is in the first-level cache
_VALUE_VECTORS = 4  # of a value's columns in one tile, if that is more than WIDTH
_MAX_VALUE_COLUMNS = _VALUE_VECTORS * MAX_LANES
_JOINED_HEADS = 4  # in one chunk of `JoinSegments`
_SQUARE = 8  # tokens and columns that are transposed at once
_NOTHING = -1e30  # the top score of no keys: finite, so that differences are too
_NEGLIGIBLE = -50.0  # a weight below exp of this is zero, which keeps subnormal numbers out of the sums


class _Partial(NamedTuple):
    """The state of a query's online softmax: the weighted sum of values, the top score and the sum of the weights."""

    values: Pointer
    size: int

    def clear(self) -> None:
        for column, lanes in pieces(self.size, WIDTH):
            (self.values + column).store(constant(0, F32, lanes))
        self.weigh(as_value(_NOTHING), as_value(0.0))

    def weigh(self, top: Value, total: Value) -> None:
        self.values[self.size] = top
        self.values[self.size + 1] = total

    def absorb(self, later: "_Partial") -> None:
        """Absorbing nothing, or into nothing, changes no bit."""
        tops = vector([self.values[self.size], later.values[self.size]])
        top = maximum(tops[0], tops[1])
        factors = exp(tops - top)

        def combined(column: Index, lanes: int | None) -> Value:
            return fma((later.values + column).load(lanes), factors[1], (self.values + column).load(lanes) * factors[0])

        for column, lanes in pieces(self.size, WIDTH):
            (self.values + column).store(combined(column, lanes))
        self.weigh(top, combined(self.size + 1, None))

    def finish(self, out: Pointer, sink: Value | None) -> None:
        """A sink is one more score, which takes its share of the weights and has no value."""
        total = self.values[self.size + 1]
        if sink is not None:
            total += exp(sink - self.values[self.size])
        factor = 1.0 / total
        for column, lanes in pieces(self.size, WIDTH):
            (out + column).store((self.values + column).load(lanes) * factor)


@dataclass(frozen=True)
class AttentionShape:
    """The sizes and the mask of one attention.

    `group` is the cache group whose tables apply. Without one the keys are in consecutive pages, and there are `keys`
    of them, or else one for each query.
    """

    extent: Extent
    layout: PageLayout
    group_size: int  # query heads for each key head: grouped-query attention
    group: int | None
    keys: int = 0
    causal: bool = False
    window: int | None = None
    radius: int | None = None
    extras: tuple[AttentionInput, ...] = ()
    within: range | None = None
    chunked: bool = False

    @property
    def heads(self) -> int:
        return self.layout.heads * self.group_size

    @property
    def partial_floats(self) -> int:
        return self.layout.values.size + 8

    @property
    def shares_keys(self) -> bool:
        """Whether sequences with the same pages `within` see the same keys, as beams see one window of sound."""
        return bool(self.within) and not (self.causal or self.extras) and self.radius is None

    def most_segments(self, longest: int) -> int:
        """The most that one query can see."""
        seen = (self.window or longest) + (SPLIT_TOKENS if "lookahead" in self.extras else 0)
        return min(math.ceil(longest / SEGMENT), math.ceil(seen / SEGMENT) + 1)

    def pieces_per_query(self, call: Call) -> Value:
        """1, or one for each segment if there are too few queries to keep the threads busy."""
        tokens = call.length(self.extent)
        longest = call.batch.longest if self.group is not None else self.keys or tokens
        segments = minimum(ceil_div(longest, SEGMENT), self.most_segments(1 << 30))
        few = (tokens <= SPLIT_TOKENS) & (tokens * self.layout.heads < call.batch.threads * 4)
        return select(few & (call.batch.threads > 1), segments, 1)

    def partial(self, first: Pointer, index: Index) -> _Partial:
        return _Partial(first + index * self.partial_floats, self.layout.values.size)


class Extras(NamedTuple):
    """The arguments of attention's variants, each as one row per token. A constant is the same row for all.

    The relative bias has its first and last entries repeated PAGE_TOKENS times more, so a page's are adjacent.
    Sparse attention has a word for each page, with a bit for each key in it that the token sees.
    """

    sinks: FloatRows
    bias: FloatRows
    lookahead: IntRows
    chosen: IntRows
    bounds: IntRows


class _Extras:
    """Those of the `Extras` that an attention has."""

    def __init__(self, given: Extras, names: tuple[AttentionInput, ...]) -> None:
        self.sinks = given.sinks if "sinks" in names else None
        self.bias = given.bias if "relative_bias" in names else None
        self.lookahead = given.lookahead if "lookahead" in names else None
        self.chosen = given.chosen if "index_keys" in names else None
        self.bounds = given.bounds if "bounds" in names else None

    def sink(self, token: Value, head: Value) -> Value | None:
        return self.sinks.at(token)[head] if self.sinks else None


@dataclass(frozen=True)
class Attend(Kernel):
    """Paged attention. It writes `out`, or `partials` for `JoinSegments` if too few queries keep the threads busy."""

    shape: AttentionShape
    scale: float
    soft_cap: float | None
    bias_start: int = 0
    bias_entries: int = 0

    @property
    def block_tokens(self) -> int:
        return max(1, _BLOCK_ROWS // self.shape.group_size)

    @property
    def scratch_bytes(self) -> int:
        rows = self.block_tokens * self.shape.group_size
        return 4 * (SEGMENT * _MAX_VALUE_COLUMNS + rows * (SEGMENT + 2 * self.shape.partial_floats))

    def run(self, call: Call, q: FloatRows, pages: ByteRows, out: Floats, partials: Floats, variants: Extras) -> None:
        shape = self.shape
        extras = _Extras(variants, shape.extras)
        tokens = call.length(shape.extent)
        parts = shape.pieces_per_query(call)
        sequences = call.batch.spans if shape.group is not None and not shape.shares_keys else 1
        each = select(parts > 1, 1, clamp(tokens // sequences, 1, self.block_tokens))
        blocks = ceil_div(tokens, each)
        chunk = call.chunk_of(shape.layout.heads * blocks * parts)
        head = chunk // parts // blocks
        part = chunk % parts
        first = Variable(chunk // parts % blocks * each)
        end = minimum(first.value + each, tokens)
        with repeat() as over_spans:
            over_spans.leave_if(first.value >= end)
            block = _Block(self, call, q, pages, extras, head, first.value, end)
            oldest = block.low // SEGMENT + part
            newest = ceil_div(block.high, SEGMENT)
            block.online_softmax(oldest, select(parts > 1, minimum(oldest + 1, newest), newest))
            with loop(0, block.rows) as row:
                query = block.token_of(row) * shape.heads + block.head_of(row)
                with when(parts.equals(1)):
                    sink = extras.sink(block.token_of(row), block.head_of(row))
                    block.running(row).finish(out + query * shape.layout.values.size, sink)
                with when(parts > 1):
                    kept = shape.partial(partials, query * parts + part).values
                    for column, lanes in pieces(shape.partial_floats, WIDTH):
                        (kept + column).store((block.running(row).values + column).load(lanes))
            first.value = block.end


class _Block:
    """The queries of one key head, for adjacent tokens that see the same pages. A row is one query."""

    def __init__(
        self, kernel: Attend, call: Call, q: Rows, pages: Rows, extras: _Extras, head: Value, first: Value, end: Value
    ) -> None:
        self._extras = extras
        self._uncached_keys = as_value(kernel.shape.keys or call.length(kernel.shape.extent))
        self.kernel = kernel
        self.shape = kernel.shape
        self.layout = kernel.shape.layout
        self._q = q
        self._pages = pages
        self._head = head
        self._first = first
        # A segment of larger heads would push the keys in use out of the first-level cache.
        self._prefetch_level = 1 if self.layout.keys.size < 128 else 2
        self._span = call.batch.span_of(first) if self.shape.group is not None else None
        self.end = minimum(end, self._span.end_row) if self._span else end
        if self.shape.shares_keys:
            self.end = self._end_of_sharing(call, end)
        self.rows = (self.end - first) * self.shape.group_size
        self.low = self._visible(first)[0]
        self.high = self._visible(self.end - 1)[1]
        if extras.lookahead:  # then the last token need not see furthest
            furthest = Variable(self.high)
            with loop(first, self.end) as token:
                furthest.value = maximum(furthest.value, self._visible(token)[1])
            self.high = furthest.value
        self._latent_values = Rows(call.scratch, _MAX_VALUE_COLUMNS)  # [token, column]
        self._scores = Rows(self._latent_values.at(SEGMENT), SEGMENT)
        self._partials = self._scores.at(kernel.block_tokens * self.shape.group_size)

    def _end_of_sharing(self, call: Call, limit: Value) -> Value:
        """The block takes in the following sequences, for as long as they have all of the range on the same pages."""
        own = self._span
        group = self.shape.group
        within = self.shape.within
        assert own and group is not None and within
        end = Variable(self.end)
        with repeat() as joining:
            joining.leave_if(end.value >= limit)
            other = call.batch.span_of(end.value)
            joining.leave_if(minimum(own.position(own.end_row), other.position(other.end_row)) < within.stop)
            with loop(within.start // PAGE_TOKENS, math.ceil(within.stop / PAGE_TOKENS)) as entry:
                joining.leave_if(other.page(group, entry).differs(own.page(group, entry)))
            end.value = minimum(limit, other.end_row)
        return end.value

    def token_of(self, row: Value) -> Value:
        return self._first + row // self.shape.group_size

    def head_of(self, row: Value) -> Value:
        return self._head * self.shape.group_size + row % self.shape.group_size

    def running(self, row: Value) -> _Partial:
        return self.shape.partial(self._partials, row * 2)

    def online_softmax(self, first_segment: Value, end_segment: Value) -> None:
        """For each segment: score its keys, weigh its values, and fold the result into the running one."""
        with loop(0, self.rows) as row:
            self.running(row).clear()
        with loop(first_segment * SEGMENT, end_segment * SEGMENT, SEGMENT) as start:
            low = maximum(self.low, start)
            high = minimum(self.high, start + SEGMENT)
            page_starts = (low // PAGE_TOKENS * PAGE_TOKENS, high, PAGE_TOKENS)
            with self._pages_in_use(page_starts) as position:
                for row, size in tiles(0, self.rows, isa().float_tiles):
                    self._score([row + offset for offset in range(size)], position)
            with loop(0, self.rows) as row:
                self._softmax_weights(row, page_starts)
            for column, width in pieces(self.layout.values.size, max(WIDTH, _VALUE_VECTORS * isa().lanes)):
                if self.layout.latent:
                    self._transpose_values(column, width, page_starts)
                most = isa().sum_registers // math.ceil(width / isa().lanes)
                for row, size in tiles(0, self.rows, [size for size in isa().float_tiles if size <= most]):
                    self._weighted_sum([row + offset for offset in range(size)], column, width, page_starts, low)
            with loop(0, self.rows) as row:
                self.running(row).absorb(self._latest(row))

    @contextmanager
    def _pages_in_use(self, page_starts: tuple[Value, Value, int]) -> Iterator[Value]:
        """A loop over pages. Sparse attention skips those in which no token of the block sees a key."""
        with loop(*page_starts) as position:
            seen = Variable(constant(0, I32))
            if chosen := self._extras.chosen:
                with loop(self._first, self.end) as token, when(position < self._visible(token)[1]):
                    seen.value |= chosen.at(token)[position // PAGE_TOKENS]
            with when(seen.value.differs(0)) if chosen else nullcontext():
                yield position

    def _score(self, rows: list[Value], position: Value) -> None:
        """The queries by one page of keys. Its values are needed next, so they are fetched meanwhile."""
        layout = self.layout
        page = self._page(position)
        keys = layout.keys_of(page, self._head)
        if layout.latent:  # its values are in the keys, so the next page is fetched instead
            ahead = layout.keys_of(self._page(minimum(position + PAGE_TOKENS, self.high - 1)), self._head)
        else:
            ahead = layout.values_of(page, self._head)
        queries = [self._q.at(self.token_of(row)) + self.head_of(row) * layout.keys.size for row in rows]
        tile = Tile(len(rows), PAGE_TOKENS)
        with loop(0, layout.keys.size) as column:
            layout.keys.address(ahead, 0, column).prefetch(self._prefetch_level)
            tile.add([query[column] for query in queries], lambda at, lanes: layout.keys.load(keys, at, column, lanes))
        tile.store([self._scores.at(row) + position % SEGMENT for row in rows])

    def _softmax_weights(self, row: Value, page_starts: tuple[Value, Value, int]) -> None:
        """Turn a row's scores into weights, which are exactly zero for keys that it must not see."""
        low, high = self._visible(self.token_of(row))
        is_plain = self.kernel.scale > 0 and not (self.kernel.soft_cap or self._extras.bias or self._extras.chosen)
        # Far from the diagonal a plain row sees its whole segment, and its scale can wait for the exponential.
        hides_some = (low > page_starts[0]) | (high < ceil_div(page_starts[1], PAGE_TOKENS) * PAGE_TOKENS)
        with when(hides_some) if is_plain else nullcontext(), loop(*page_starts) as position:
            at = self._scores.at(row) + position % SEGMENT
            scores = at.load(PAGE_TOKENS) if is_plain else self._adjusted(at.load(PAGE_TOKENS), row, position)
            at.store(select(self._sees(row, position, low, high), scores, -math.inf))

        tops = Variable(constant(_NOTHING, F32, PAGE_TOKENS))
        with loop(*page_starts) as position:
            tops.value = maximum((self._scores.at(row) + position % SEGMENT).load(PAGE_TOKENS), tops.value)
        scale = self.kernel.scale if is_plain else 1.0
        top = fold_lanes(tops.value, maximum) * scale
        totals = Variable(constant(0, F32, PAGE_TOKENS))
        with loop(*page_starts) as position:
            at = self._scores.at(row) + position % SEGMENT
            below = at.load(PAGE_TOKENS) * scale - top
            weights = select(below < _NEGLIGIBLE, 0.0, unclamped_exp(below))
            at.store(weights)
            totals.value += weights
        self._latest(row).weigh(top, fold_lanes(totals.value))

    def _adjusted(self, scores: Value, row: Value, position: Value) -> Value:
        scores *= self.kernel.scale
        if cap := self.kernel.soft_cap:
            scores = tanh(scores * (1 / cap)) * cap
        return scores + self._bias(self._extras.bias, row, position) if self._extras.bias else scores

    def _sees(self, row: Value, position: Value, low: Value, high: Value) -> Value:
        """For each key of the page that starts at `position`."""
        places = vector(range(PAGE_TOKENS), I32)
        positions = places + position.to(I32)
        visible = (positions >= low.to(I32)) & (positions < high.to(I32))
        if chosen := self._extras.chosen:
            visible &= (chosen.at(self.token_of(row))[position // PAGE_TOKENS] >> places & 1).differs(0)
        return visible

    def _bias(self, bias: Rows, row: Value, position: Value) -> Value:
        """A row's relative bias for the page of keys that starts at `position`."""
        assert self._span
        token = self.token_of(row)
        entries = self.kernel.bias_entries
        first = clamp(position - self._span.position(token) - self.kernel.bias_start, -PAGE_TOKENS, entries)
        padded = bias.at(token) + self.head_of(row) * (entries + 2 * PAGE_TOKENS)
        return (padded + PAGE_TOKENS + first).load(PAGE_TOKENS)

    def _transpose_values(self, column: Index, width: int, page_starts: tuple[Value, Value, int]) -> None:
        """Copy some columns of a segment's latent keys, which lie as [column, token], to where values are read."""
        layout = self.layout
        with self._pages_in_use(page_starts) as position, loop(0, PAGE_TOKENS, _SQUARE) as token:
            keys = layout.keys_of(self._page(position), self._head)
            for first, count in pieces(width, _SQUARE):
                columns = [column + first + min(offset, count - 1) for offset in range(_SQUARE)]
                square = [layout.keys.load(keys, token, each, _SQUARE) for each in columns]
                for offset, values in enumerate(_transposed(square)):
                    (self._latent_values.at(position % SEGMENT + token + offset) + first).store(values)

    def _weighted_sum(
        self, rows: list[Value], column: Index, width: int, page_starts: tuple[Value, Value, int], low: Value
    ) -> None:
        """The weights by some columns of the segment's values, while the next segment's keys are fetched."""
        layout = self.layout
        tile = Tile(len(rows), width)

        def stored(values: Pointer, position: Value, token: Value, at: int, lanes: int) -> Value:
            if layout.latent:
                return (self._latent_values.at(position % SEGMENT + token) + at).load(lanes)
            return layout.values.load(values, token, column + at, lanes)

        with self._pages_in_use(page_starts) as position:
            values = layout.values_of(self._page(position), self._head)
            ahead = layout.keys_of(self._page(minimum(position + SEGMENT, self.high - 1)), self._head)
            weights = [self._scores.at(row) + position % SEGMENT for row in rows]
            with loop(maximum(low - position, 0), minimum(page_starts[1] - position, PAGE_TOKENS)) as token:
                if not layout.latent:
                    for at in range(0, width, WIDTH):
                        layout.values.address(ahead, token, column + at).prefetch(self._prefetch_level)
                tile.add([each[token] for each in weights], partial(stored, values, position, token))
        tile.store([self._latest(row).values + column for row in rows])

    def _latest(self, row: Value) -> _Partial:
        return self.shape.partial(self._partials, row * 2 + 1)

    def _visible(self, token: Value) -> tuple[Value, Value]:
        """The first position that a token sees, and the end."""
        low, high = self._reach(token)
        if within := self.shape.within:
            return maximum(low, within.start), minimum(high, within.stop)
        return low, high

    def _reach(self, token: Value) -> tuple[Value, Value]:
        shape = self.shape
        span = self._span
        if bounds := self._extras.bounds:
            first, end = (clamp(bounds.at(token)[side].to(I64), 0, self._uncached_keys) for side in (0, 1))
            return first, end
        if span is None:
            return as_value(0), self._uncached_keys
        position = span.position(token)
        end = span.position(span.end_row)
        if shape.radius is not None:
            return maximum(position - shape.radius, 0), minimum(position + shape.radius + 1, end)
        low = maximum(position + 1 - shape.window, 0) if shape.window else as_value(0)
        if shape.window and shape.chunked:
            low = position - position % shape.window
        if lookahead := self._extras.lookahead:
            return low, minimum(position + 1 + maximum(lookahead.at(token)[0].to(I64), 0), end)
        return low, position + 1 if shape.causal else end

    def _page(self, position: Value) -> Pointer:
        entry = position // PAGE_TOKENS
        group = self.shape.group
        return self._pages.at(self._span.page(group, entry) if self._span and group is not None else entry)


def _transposed(rows: list[Value]) -> list[Value]:
    """A square of 8 by 8, in three rounds of the shuffles that take one instruction on x86 and Arm."""

    def exchange(rows: list[Value], distance: int, low: list[int], shift: int) -> list[Value]:
        pairs = [(rows[index], rows[index + distance]) for index in range(_SQUARE) if not index & distance]
        return [a.pick([lane + step for lane in low], b) for a, b in pairs for step in (0, shift)]

    rows = exchange(rows, 1, [0, 8, 1, 9, 4, 12, 5, 13], 2)
    rows = exchange(rows, 2, [0, 1, 8, 9, 4, 5, 12, 13], 2)
    rows = exchange(rows, 4, [0, 1, 2, 3, 8, 9, 10, 11], 4)
    return rows[::2] + rows[1::2]


@dataclass(frozen=True)
class JoinSegments(Kernel):
    """The last step of the online softmax, where `Attend` shared a query's segments between threads."""

    shape: AttentionShape

    @property
    def scratch_bytes(self) -> int:
        return 4 * self.shape.partial_floats

    def run(self, call: Call, out: Floats, partials: Floats, variants: Extras) -> None:
        shape = self.shape
        extras = _Extras(variants, shape.extras)
        parts = shape.pieces_per_query(call)
        groups = math.ceil(shape.heads / _JOINED_HEADS)
        chunk = call.chunk_of(select(parts > 1, call.length(shape.extent) * groups, 0))
        token = chunk // groups
        first = chunk % groups * _JOINED_HEADS
        running = shape.partial(call.scratch, 0)
        with loop(first, minimum(first + _JOINED_HEADS, shape.heads)) as head:
            query = token * shape.heads + head
            running.clear()
            with loop(0, parts) as part:
                running.absorb(shape.partial(partials, query * parts + part))
            running.finish(out + query * shape.layout.values.size, extras.sink(token, head))
