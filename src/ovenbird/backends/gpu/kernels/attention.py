"""Attention with an online softmax: scores are never stored, only their running maximum and sum."""

from dataclasses import dataclass
from functools import reduce
from operator import and_
from typing import NamedTuple

from ovenbird.backends.cache import PAGE_TOKENS
from ovenbird.backends.gpu.batch_words import BatchWords, Sizes, SpanWords
from ovenbird.backends.gpu.kernels.indexing import EachOutput
from ovenbird.backends.gpu.kernels.kernel import Kernel
from ovenbird.backends.gpu.kernels.pages import Pages
from ovenbird.backends.gpu.kernels.rope import Heads
from ovenbird.backends.gpu.wgsl.arrays import Array, Indices, Local, unravel
from ovenbird.backends.gpu.wgsl.control import Variable, barrier, loop, return_if, thread, when, workgroup
from ovenbird.backends.gpu.wgsl.maths import LOWEST, ceil_div, clamp, dot, exp, maximum, minimum, tanh
from ovenbird.backends.gpu.wgsl.reductions import MAXIMUM, SUM, across_workgroup
from ovenbird.backends.gpu.wgsl.values import Index, Value, as_value, select, vector
from ovenbird.backends.shared.buffers import Buffer, Extent, extent_of, fixed_lengths
from ovenbird.backends.shared.language import F32, I32
from ovenbird.graph import ops

SEGMENTS = 16
SPLIT_TOKENS = 16  # the most in a step that is split along the context
_UNSPLIT_CONTEXT = 256
_FEW_ROWS = 4
_MAX_QUERIES = 8
_MAX_QUERY_VALUES = 4096  # in workgroup memory


class Context(NamedTuple):
    """What queries attend to: pages of a `group` of the cache, or else pages with so many `rows`, which all see."""

    keys: Pages
    values: Pages
    group: int | None
    rows: Extent
    window: int | None = None

    def most_keys(self, sizes: Sizes) -> int:
        return sizes.length(self.rows) if self.group is None else min(sizes.context, self.window or sizes.context)

    def is_split(self, sizes: Sizes, queries: Extent) -> bool:
        """Whether there are too few queries, for so many keys, to keep a GPU busy."""
        return sizes.length(queries) <= SPLIT_TOKENS and self.most_keys(sizes) > _UNSPLIT_CONTEXT

    def page(self, span: "SpanWords | _Everything", position: Value) -> Value:
        if isinstance(span, SpanWords) and self.group is not None:
            return span.page(self.group, position // PAGE_TOKENS)
        return position // PAGE_TOKENS


class Extras(NamedTuple):
    """The inputs of attention's variants. `chosen` has a bit for each block that a sparse query sees."""

    sinks: Buffer | None
    bias: Buffer | None
    lookahead: Buffer | None
    chosen: Buffer | None
    bounds: Buffer | None


class _Everything(NamedTuple):
    """The one span of attention without a cache."""

    first_row: Value
    end_row: Value
    stop: Value

    def position(self, row: Value) -> Value:
        return row


class _Query:
    """One head of one row, and the state of its online softmax. `total` is only this thread's share of the sum."""

    def __init__(self, row: Value, real: Value, position: Value, head: Value, pairs: int) -> None:
        self.row = row
        self.real = real
        self.position = position
        self.head = head
        self.top = Variable(LOWEST)
        self.total = Variable(0.0)
        self.sums = [Variable(vector([0.0, 0.0])) for _ in range(pairs)]


@dataclass(frozen=True)
class Attend(Kernel):
    """A workgroup takes a few queries that share a key head, and goes through their keys in tiles of 64.

    In each tile a thread first scores one key for every query, and then sums two columns of all the values. The
    kernel has three forms. For `prompts` its queries come from several rows. With `partials`, each of several
    workgroups takes a segment of the context, and `JoinSegments` finishes. Otherwise it takes one row whole.
    """

    op: ops.Attention
    q: Heads
    context: Context
    extras: Extras
    out: Buffer
    prompts: bool = False
    partials: Buffer | None = None

    @property
    def extent(self) -> Extent:
        return extent_of(self.out.shape[:1])

    @property
    def all_heads(self) -> int:
        return fixed_lengths(self.out.shape)[-2]

    @property
    def value_size(self) -> int:
        return fixed_lengths(self.out.shape)[-1]

    @property
    def heads_per_key(self) -> int:
        return self.all_heads // self.context.keys.heads

    @property
    def tile(self) -> tuple[int, int]:
        """The rows and the heads of one workgroup."""
        most = max(1, min(_MAX_QUERIES, _MAX_QUERY_VALUES // self.q.size))
        heads = max(count for count in range(1, most + 1) if self.heads_per_key % count == 0)
        return most // heads if self.prompts else 1, heads

    @property
    def segments(self) -> int:
        return SEGMENTS if self.partials else 1

    def workgroups(self, sizes: Sizes) -> int:
        cached = self.context.group is not None
        spans, longest = (sizes.spans, sizes.longest_span) if cached else (1, sizes.length(self.extent))
        split = self.context.is_split(sizes, self.extent)
        if split != bool(self.partials) or self.prompts != (not split and longest > _FEW_ROWS):
            return 0
        rows, heads = self.tile
        return spans * -(-longest // rows) * self.all_heads // heads * self.segments

    def work(self, sizes: Sizes) -> int:
        width = self.all_heads * (self.q.size + self.value_size)
        return sizes.length(self.extent) * self.context.most_keys(sizes) * width

    def run(self, batch: BatchWords) -> None:
        rows, heads = self.tile
        tile, first_head, segment = map(as_value, unravel(workgroup(), (1, self.all_heads // heads, self.segments)))
        first_head *= heads
        span, first_row = self._find_rows(batch, tile)
        pairs = -(-self.value_size // (2 * self.threads))
        queries = []
        for number in range(rows):
            row = minimum(first_row + number, span.end_row - 1)
            real = first_row + number < span.end_row
            queries += [_Query(row, real, span.position(row), first_head + head, pairs) for head in range(heads)]
        if self.extras.sinks:
            for query in queries:
                with when(segment.equals(0)):
                    query.top.value = Array(self.extras.sinks)[query.row, query.head]
                    query.total.value = select(thread().equals(0), 1.0, 0.0)

        quads = -(-self.q.size // 4)
        shared_q = Local(len(queries) * quads, F32, 4, shared=True)
        with loop(thread(), quads, self.threads) as quad:
            for number, query in enumerate(queries):
                shared_q[number * quads + quad] = self.q.quad(query.row, query.head, quad) * self.op.scale
        barrier()

        start, stop = self._keys_of_segment(span, queries, segment)
        key_head = first_head // self.heads_per_key
        weights = Local(len(queries) * self.threads, shared=True)
        pages = Local(self.threads, I32, shared=True)
        with loop(start, stop, self.threads) as first_key:
            key = minimum(first_key + thread(), stop - 1)
            page = self.context.page(span, key)
            pages[thread()] = page
            products = [Variable(0.0) for _ in queries]
            with loop(0, quads) as quad:
                stored = self.context.keys.quad((page, key % PAGE_TOKENS, key_head), quad)
                for number, product in enumerate(products):
                    product.value += dot(shared_q[number * quads + quad], stored)
            self._weigh(queries, [product.value for product in products], key, first_key + thread() < stop, weights)
            barrier()
            with loop(0, minimum(stop - first_key, self.threads)) as offset:
                place = (pages[offset], (first_key + offset) % PAGE_TOKENS, key_head)
                self._add_values(queries, place, [weights[n * self.threads + offset] for n in range(len(queries))])
            barrier()

        totals = across_workgroup(SUM, [query.total.value for query in queries])
        for query, total in zip(queries, totals, strict=True):
            with when(query.real):
                self._store(query, total, segment)

    def _find_rows(self, batch: BatchWords, tile: Value) -> tuple[SpanWords | _Everything, Value]:
        """This workgroup's span and first row. Every span is given as many workgroups as the longest needs."""
        rows = self.tile[0]
        span: SpanWords | _Everything
        if self.context.group is None:
            span = _Everything(as_value(0), batch.length(self.extent), batch.length(self.context.rows))
        else:
            tiles = ceil_div(batch.longest_span, rows)
            return_if(tile // tiles >= batch.spans)
            span = batch.span(tile // tiles)
            tile %= tiles
        first_row = span.first_row + tile * rows
        return_if(first_row >= span.end_row)
        return span, first_row

    def _keys_of_segment(
        self, span: SpanWords | _Everything, queries: list[_Query], segment: Value
    ) -> tuple[Value, Value]:
        """The range of positions that holds all that the queries see, or this workgroup's segment of it."""
        op = self.op
        start = as_value(0)
        stop = span.stop
        if self.context.window:
            start = maximum(start, self._oldest(queries[0], self.context.window))
        if op.causal:
            reach = (query.position + minimum(self._lookahead(query), span.stop) for query in queries)
            stop = minimum(stop, reduce(maximum, reach) + 1)
        if op.radius is not None:
            start = maximum(start, queries[0].position - op.radius)
            stop = minimum(stop, queries[-1].position + op.radius + 1)
        if self.extras.bounds:
            start = maximum(start, Array(self.extras.bounds, I32)[queries[0].row, 0])
            stop = minimum(stop, Array(self.extras.bounds, I32)[queries[-1].row, 1])
        if op.within:
            start = maximum(start, op.within.start)
            stop = minimum(stop, op.within.stop)
        if self.partials:
            length = ceil_div(maximum(stop - start, 0), SEGMENTS * self.threads) * self.threads
            start += segment * length
            stop = minimum(stop, start + length)
        return start, stop

    def _oldest(self, query: _Query, window: int) -> Value:
        return query.position - (query.position % window if self.op.chunked else window - 1)

    def _lookahead(self, query: _Query) -> Index:
        return maximum(Array(self.extras.lookahead, I32)[query.row], 0) if self.extras.lookahead else 0

    def _weigh(self, queries: list[_Query], products: list[Value], key: Value, real: Value, weights: Local) -> None:
        """A step of the online softmax: raise each maximum, shrink the sums to match, and share this key's weights."""
        visible = [self._sees(query, key, real) for query in queries]
        scores = [
            select(seen, self._score(query, key, product), LOWEST)
            for query, product, seen in zip(queries, products, visible, strict=True)
        ]
        tops = across_workgroup(MAXIMUM, scores)
        for number, query in enumerate(queries):
            top = maximum(query.top.value, tops[number])
            shrink = exp(query.top.value - top)
            weight = select(visible[number], exp(scores[number] - top), 0.0)
            weights[number * self.threads + thread()] = weight
            query.top.value = top
            query.total.value = query.total.value * shrink + weight
            for total in query.sums:
                total.value *= shrink

    def _sees(self, query: _Query, key: Value, real: Value) -> Value:
        offset = key - query.position
        conditions = [real]
        if self.context.window:
            conditions.append(key >= self._oldest(query, self.context.window))
        if self.op.causal:
            conditions.append(offset <= self._lookahead(query))
        if self.op.radius is not None:
            conditions += [offset <= self.op.radius, offset >= -self.op.radius]
        if self.extras.bounds:
            bounds = Array(self.extras.bounds, I32)
            conditions += [key >= bounds[query.row, 0], key < bounds[query.row, 1]]
        if self.extras.chosen:
            block = key // self.op.block_size
            conditions.append((Array(self.extras.chosen, I32)[query.row, block // 32] >> block % 32 & 1).equals(1))
        return reduce(and_, conditions)

    def _score(self, query: _Query, key: Value, product: Value) -> Value:
        score = tanh(product / self.op.soft_cap) * self.op.soft_cap if self.op.soft_cap else product
        if bias := self.extras.bias:
            entry = clamp(key - query.position - self.op.bias_start, 0, fixed_lengths(bias.shape)[-1] - 1)
            score += Array(bias)[query.row, query.head, entry]
        return score

    def _add_values(self, queries: list[_Query], place: Indices, weights: list[Value]) -> None:
        for number in range(len(queries[0].sums)):
            own = minimum(thread() + number * self.threads, (self.value_size - 1) // 2)
            pair = self.context.values.pair(place, own)
            for query, weight in zip(queries, weights, strict=True):
                query.sums[number].value += pair * weight

    def _store(self, query: _Query, total: Value, segment: Value) -> None:
        """A segment's result is its weighted sums, then its maximum and the sum of its weights."""
        for number, sums in enumerate(query.sums):
            for lane in range(2):
                column = (thread() + number * self.threads) * 2 + lane
                with when(column < self.value_size):
                    if self.partials:
                        Array(self.partials)[query.row, query.head, segment, column] = sums.value[lane]
                    else:
                        Array(self.out)[query.row, query.head, column] = sums.value[lane] / total
        if self.partials:
            with when(thread().equals(0)):
                Array(self.partials)[query.row, query.head, segment, self.value_size] = query.top.value
                Array(self.partials)[query.row, query.head, segment, self.value_size + 1] = total


@dataclass(frozen=True)
class JoinSegments(EachOutput):
    """Finishes the softmax of attention that was split along the context."""

    partials: Buffer
    context: Context

    def workgroups(self, sizes: Sizes) -> int:
        return super().workgroups(sizes) if self.context.is_split(sizes, extent_of(self.out.shape[:1])) else 0

    def compute(self, batch: BatchWords, index: Indices) -> None:
        row, head, column = index
        size = fixed_lengths(self.out.shape)[-1]
        partials = Array(self.partials)
        top = Variable(LOWEST)
        with loop(0, SEGMENTS) as segment:
            top.value = maximum(top.value, partials[row, head, segment, size])
        sums = Variable(vector([0.0, 0.0]))
        with loop(0, SEGMENTS) as segment:
            own = vector([partials[row, head, segment, column], partials[row, head, segment, size + 1]])
            sums.value += own * exp(partials[row, head, segment, size] - top.value)
        Array(self.out)[index] = sums.value[0] / sums.value[1]
