"""Attention over pages, reading each once for all the query heads and nearby tokens that share it.

Keys are taken in segments fixed by absolute position. Each segment gives a partial result of its own, and those are
folded from left to right, so the bits are the same whether one thread does them all or, for a lone token, many.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from ovenbird.backends.cache import PAGE_TOKENS
from ovenbird.backends.cpu.codegen.control import Variable, loop, pieces, repeat, select, tiles, when
from ovenbird.backends.cpu.codegen.maths import ceil_div, clamp, exp, fma, fold_lanes, isa, maximum, minimum, tanh
from ovenbird.backends.cpu.codegen.values import F32, I8, I32, Index, Pointer, Value, as_value, constant, vector
from ovenbird.backends.cpu.kernels.float_matmul import Tile
from ovenbird.backends.cpu.kernels.kernel import WIDTH, Call, Extent, Kernel, Rows
from ovenbird.backends.cpu.kernels.pages import PageLayout

SEGMENT = 4 * PAGE_TOKENS
SPLIT_TOKENS = 4  # the most tokens whose segments are ever shared between threads
_BLOCK_ROWS = 24  # queries that take their turns on a page while it is in the first-level cache
_NOTHING = -1e30  # the top score of no keys: finite, so that differences are too
_NEGLIGIBLE = -50.0  # a weight below exp of this is zero, which keeps subnormal numbers out of the sums


class _Partial(NamedTuple):
    """A query's result over some keys: the weighted sum of values, then the top score and the sum of the weights."""

    values: Pointer
    size: int

    def clear(self) -> None:
        for column, lanes in pieces(self.size, WIDTH):
            (self.values + column).store(constant(0, F32, lanes))
        self.weigh(as_value(_NOTHING), as_value(0.0))

    def weigh(self, top: Value, total: Value) -> None:
        self.values[self.size], self.values[self.size + 1] = top, total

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

    def finish(self, out: Pointer) -> None:
        factor = 1.0 / self.values[self.size + 1]
        for column, lanes in pieces(self.size, WIDTH):
            (out + column).store((self.values + column).load(lanes) * factor)


@dataclass(frozen=True)
class AttentionShape:
    """`group` is the cache group whose tables apply. Without one, there are `keys` keys in consecutive pages."""

    extent: Extent
    layout: PageLayout
    group_size: int  # query heads for each key head: grouped-query attention
    group: int | None
    keys: int = 0
    causal: bool = False
    window: int | None = None

    @property
    def partial_floats(self) -> int:
        return self.layout.values.size + 8

    def most_segments(self, longest: int) -> int:
        """The most that one query can see."""
        return min(math.ceil(longest / SEGMENT), math.ceil((self.window or longest) / SEGMENT) + 1)

    def pieces_per_query(self, call: Call) -> Value:
        """1, or one for each segment if there are too few queries to keep the threads busy."""
        tokens, longest = call.length(self.extent), self.keys or call.batch.longest
        segments = minimum(ceil_div(longest, SEGMENT), self.most_segments(1 << 30))
        few = (tokens <= SPLIT_TOKENS) & (tokens * self.layout.heads < call.batch.threads * 4)
        return select(few & (call.batch.threads > 1), segments, 1)

    def partial(self, first: Pointer, index: Index) -> _Partial:
        return _Partial(first + index * self.partial_floats, self.layout.values.size)


@dataclass(frozen=True)
class Attend(Kernel):
    """Arguments: the queries as rows, the pages as rows of bytes, the result, and room for partial results."""

    shape: AttentionShape
    scale: float
    soft_cap: float | None

    @property
    def block_tokens(self) -> int:
        return max(1, _BLOCK_ROWS // self.shape.group_size)

    @property
    def scratch_bytes(self) -> int:
        return 4 * self.block_tokens * self.shape.group_size * (SEGMENT + 2 * self.shape.partial_floats)

    def run(self, call: Call) -> None:
        shape = self.shape
        q, pages, out, partials = call.rows(), call.rows(I8), call.pointer(), call.pointer()
        tokens, parts = call.length(shape.extent), shape.pieces_per_query(call)
        sequences = call.batch.spans if shape.group is not None else 1
        each = select(parts > 1, 1, clamp(tokens // sequences, 1, self.block_tokens))
        blocks = ceil_div(tokens, each)
        chunk = call.chunk_of(shape.layout.heads * blocks * parts)
        head, part = chunk // parts // blocks, chunk % parts
        first = Variable(chunk // parts % blocks * each)
        end = minimum(first.value + each, tokens)
        with repeat() as over_spans:
            over_spans.leave_if(first.value >= end)
            block = _Block(self, call, q, pages, head, first.value, end)
            oldest = block.low // SEGMENT + part
            newest = ceil_div(block.high, SEGMENT)
            block.attend(oldest, select(parts > 1, minimum(oldest + 1, newest), newest))
            with loop(0, block.rows) as row:
                query = block.token_of(row) * (shape.layout.heads * shape.group_size) + block.head_of(row)
                with when(parts.equals(1)):
                    block.running(row).finish(out + query * shape.layout.values.size)
                with when(parts > 1):
                    kept = shape.partial(partials, query * parts + part).values
                    for column, lanes in pieces(shape.partial_floats, WIDTH):
                        (kept + column).store((block.running(row).values + column).load(lanes))
            first.value = block.end


class _Block:
    """The queries of one key head, for adjacent tokens of one sequence. A row is one query."""

    def __init__(self, kernel: Attend, call: Call, q: Rows, pages: Rows, head: Value, first: Value, end: Value) -> None:
        self.kernel, self.shape, self.layout = kernel, kernel.shape, kernel.shape.layout
        self._q, self._pages, self._head, self._first = q, pages, head, first
        self._span = call.batch.span_of(first) if self.shape.group is not None else None
        self.end = minimum(end, self._span.end_row) if self._span else end
        self.rows = (self.end - first) * self.shape.group_size
        self.low, self.high = self._visible(first)[0], self._visible(self.end - 1)[1]
        self._scores = Rows(call.scratch, SEGMENT)
        self._partials = self._scores.at(kernel.block_tokens * self.shape.group_size)

    def token_of(self, row: Value) -> Value:
        return self._first + row // self.shape.group_size

    def head_of(self, row: Value) -> Value:
        return self._head * self.shape.group_size + row % self.shape.group_size

    def running(self, row: Value) -> _Partial:
        return self.shape.partial(self._partials, row * 2)

    def attend(self, first_segment: Value, end_segment: Value) -> None:
        with loop(0, self.rows) as row:
            self.running(row).clear()
        with loop(first_segment * SEGMENT, end_segment * SEGMENT, SEGMENT) as start:
            low, high = maximum(self.low, start), minimum(self.high, start + SEGMENT)
            page_starts = (low // PAGE_TOKENS * PAGE_TOKENS, high, PAGE_TOKENS)
            with loop(*page_starts) as position:
                for row, size in tiles(0, self.rows, isa().float_tiles):
                    self._score([row + offset for offset in range(size)], position)
            with loop(0, self.rows) as row:
                self._weigh(row, page_starts)
            for row, size in tiles(0, self.rows, isa().float_tiles):
                for column, width in pieces(self.layout.values.size, WIDTH):
                    self._mix([row + offset for offset in range(size)], column, width, page_starts, low)
            with loop(0, self.rows) as row:
                self.running(row).absorb(self._latest(row))

    def _score(self, rows: list[Value], position: Value) -> None:
        """The queries by one page of keys. Its values are needed next, so they are fetched meanwhile."""
        layout, page = self.layout, self._page(position)
        keys, values = layout.keys_of(page, self._head), layout.values_of(page, self._head)
        queries = [self._q.at(self.token_of(row)) + self.head_of(row) * layout.keys.size for row in rows]
        tile = Tile(len(rows), PAGE_TOKENS)
        with loop(0, layout.keys.size) as column:
            layout.keys.address(values, 0, column).prefetch()
            tile.add([query[column] for query in queries], lambda at, lanes: layout.keys.load(keys, at, column, lanes))
        tile.store([self._scores.at(row) + position % SEGMENT for row in rows])

    def _weigh(self, row: Value, page_starts: tuple[Value, Value, int]) -> None:
        """Turn a row's scores into weights, which are exactly zero for keys that it must not see."""
        low, high = (bound.to(I32) for bound in self._visible(self.token_of(row)))
        tops, totals = Variable(constant(_NOTHING, F32, PAGE_TOKENS)), Variable(constant(0, F32, PAGE_TOKENS))
        with loop(*page_starts) as position:
            at = self._scores.at(row) + position % SEGMENT
            scores = at.load(PAGE_TOKENS) * self.kernel.scale
            if cap := self.kernel.soft_cap:
                scores = tanh(scores * (1 / cap)) * cap
            positions = vector(range(PAGE_TOKENS), I32) + position.to(I32)
            scores = select((positions >= low) & (positions < high), scores, -math.inf)
            at.store(scores)
            tops.value = maximum(scores, tops.value)
        top = fold_lanes(tops.value, maximum)
        with loop(*page_starts) as position:
            at = self._scores.at(row) + position % SEGMENT
            below = at.load(PAGE_TOKENS) - top
            weights = select(below < _NEGLIGIBLE, 0.0, exp(below))
            at.store(weights)
            totals.value += weights
        self._latest(row).weigh(top, fold_lanes(totals.value))

    def _mix(
        self, rows: list[Value], column: Index, width: int, page_starts: tuple[Value, Value, int], low: Value
    ) -> None:
        """The weights by some columns of the segment's values, while the next segment's keys are fetched."""
        layout, tile = self.layout, Tile(len(rows), width)
        with loop(*page_starts) as position:
            values = layout.values_of(self._page(position), self._head)
            ahead = layout.keys_of(self._page(minimum(position + SEGMENT, self.high - 1)), self._head)
            weights = [self._scores.at(row) + position % SEGMENT for row in rows]
            with loop(maximum(low - position, 0), minimum(page_starts[1] - position, PAGE_TOKENS)) as token:
                layout.values.address(ahead, token, column).prefetch()
                tile.add(
                    [each[token] for each in weights],
                    lambda at, lanes: layout.values.load(values, token, column + at, lanes),
                )
        tile.store([self._latest(row).values + column for row in rows])

    def _latest(self, row: Value) -> _Partial:
        return self.shape.partial(self._partials, row * 2 + 1)

    def _visible(self, token: Value) -> tuple[Value, Value]:
        """The first position that a token sees, and the end."""
        shape, span = self.shape, self._span
        if span is None:
            return as_value(0), as_value(shape.keys)
        high = span.position(token + 1 if shape.causal else span.end_row)
        return maximum(high - shape.window, 0) if shape.window else as_value(0), high

    def _page(self, position: Value) -> Pointer:
        entry, group = position // PAGE_TOKENS, self.shape.group
        return self._pages.at(self._span.page(group, entry) if self._span and group is not None else entry)


@dataclass(frozen=True)
class JoinSegments(Kernel):
    """Finishes what `Attend` left in pieces, if it did. Arguments: the result, and the partial results."""

    shape: AttentionShape

    @property
    def scratch_bytes(self) -> int:
        return 4 * self.shape.partial_floats

    def run(self, call: Call) -> None:
        shape, out, partials = self.shape, call.pointer(), call.pointer()
        parts, heads = shape.pieces_per_query(call), shape.layout.heads * shape.group_size
        token = call.chunk_of(select(parts > 1, call.length(shape.extent), 0))
        running = shape.partial(call.scratch, 0)
        with loop(token * heads, (token + 1) * heads) as query:
            running.clear()
            with loop(0, parts) as part:
                running.absorb(shape.partial(partials, query * parts + part))
            running.finish(out + query * shape.layout.values.size)
