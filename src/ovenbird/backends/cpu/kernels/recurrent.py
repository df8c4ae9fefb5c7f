"""Recurrences. They go token by token, so the bits do not depend on how a prompt is cut into batches."""

import math
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple

from ovenbird.backends.cpu.codegen.control import Variable, fence, loop, pieces, select, when
from ovenbird.backends.cpu.codegen.maths import ceil_div, exp, fma, maximum, minimum
from ovenbird.backends.cpu.codegen.values import Index, Pointer, Value, constant
from ovenbird.backends.cpu.kernels.arguments import ByteRows, FloatRows, Floats, Ints, Many, Rows
from ovenbird.backends.cpu.kernels.batch_words import SpanWords
from ovenbird.backends.cpu.kernels.kernel import WIDTH, Call, Kernel
from ovenbird.backends.shared.language import F32, I32, I64
from ovenbird.graph import ops

_CHUNK_CHANNELS = 1024
_LINE = 16  # floats in a line of the processor's cache
_TOKENS_AHEAD = 2
_COPIED_BYTES = 2 << 20  # in one chunk: a huge page


class _States:
    """One slot's states in a span's pages. The first is updated in place, and each drafted token has one more."""

    def __init__(self, pages: ByteRows, span: SpanWords, group: int) -> None:
        self._pages = pages
        self._span = span
        self._group = group
        self.first_drafted = span.end_row - span.table_length(group) + 1
        self.current = self.after(span.first_row)

    def after(self, row: Value) -> Pointer:
        """Where the state belongs once the token in this row has been seen."""
        entry = maximum(row - self.first_drafted + 1, 0)
        return self._pages.at(self._span.page(self._group, entry)).view(F32)


@dataclass(frozen=True)
class CopyStates(Kernel):
    """A copy of a page of states. It is tens of megabytes, often of new memory, which threads fault in side by side."""

    def run(self, call: Call, pages: ByteRows, source: Value, target: Value) -> None:
        first = call.chunk_of(ceil_div(pages.stride, _COPIED_BYTES)) * _COPIED_BYTES
        with loop(first, minimum(first + _COPIED_BYTES, pages.stride), 4 * _LINE) as offset:
            (pages.at(target) + offset).store((pages.at(source) + offset).load(4 * _LINE))


@dataclass(frozen=True)
class SsmConv(Kernel):
    """A causal convolution of each channel. The filter is [taps, channels], and the state has the latest inputs."""

    group: int
    channels: int
    taps: int

    def run(self, call: Call, states: ByteRows, out: Floats, x: FloatRows, filters: FloatRows) -> None:
        shares = math.ceil(self.channels / _CHUNK_CHANNELS)
        chunk = call.chunk_of(call.batch.spans * shares)
        span = call.batch.span(chunk // shares)
        kept = _States(states, span, self.group)
        past = self.taps - 1

        def input_at(row: Value) -> Pointer:
            remembered = kept.current + (row - span.first_row + past) * self.channels
            return Pointer.at(select(row < span.first_row, remembered.address, x.at(row).address), F32)

        for first, count in pieces(self.channels, _CHUNK_CHANNELS):
            with when((chunk % shares).equals(first // _CHUNK_CHANNELS)):
                with when(span.start.equals(0)), loop(0, past) as age:
                    _clear(kept.current + age * self.channels + first, count)
                with loop(span.first_row, span.end_row) as token:
                    history = [input_at(token - past + tap) for tap in range(self.taps)]
                    for offset, lanes in pieces(count, WIDTH):
                        column = first + offset
                        total = constant(0, F32, lanes)
                        for tap, values in enumerate(history):
                            total = fma((filters.at(tap) + column).load(lanes), (values + column).load(lanes), total)
                        (out + token * self.channels + column).store(total)
                # Backwards, since the current state is read until it is itself written.
                with loop(0, span.table_length(self.group)) as back, loop(0, past) as age:
                    token = span.end_row - 1 - back
                    source = input_at(token + 1 - past + age) + first
                    target = kept.after(token) + age * self.channels + first
                    for column, lanes in pieces(count, WIDTH):
                        (target + column).store((source + column).load(lanes))


@dataclass(frozen=True)
class NgramIds(Kernel):
    """Hashes of the latest tokens. The state has them latest first, each less the separator, for which zero stands."""

    group: int
    op: ops.NgramIds

    def run(self, call: Call, states: ByteRows, out: Ints, tokens: Ints) -> None:
        op = self.op
        span = call.batch.span(call.chunk_of(call.batch.spans))
        kept = _States(states, span, self.group)
        (ages,) = op.slot.shape
        heads = len(op.sizes) // ages
        with when(span.start.equals(0)):
            _clear(kept.current, ages)
        with loop(span.first_row, span.end_row) as row:
            token = tokens[row].to(I64)
            before = kept.after(row - 1)
            earlier = [before[age] for age in range(ages)]
            hashed = token * op.multipliers[0]
            for age in range(ages):
                hashed ^= (earlier[age].to(I64) + op.separator) * op.multipliers[age + 1]
                for head in range(age * heads, (age + 1) * heads):
                    out[row * len(op.sizes) + head] = (hashed % op.sizes[head] + op.offsets[head]).to(I32)
            after = kept.after(row)
            for age, value in enumerate([(token - op.separator).to(F32), *earlier[:-1]]):
                after[age] = select(token.equals(op.separator), 0.0, value)


class _Columns(NamedTuple):
    """Some adjacent columns of one head's state."""

    head: Value
    first: Index
    lanes: int


@dataclass(frozen=True)
class _MatrixRecurrence(Kernel):
    """For each head and token: state = state * decay + outer(key, news), and the result is query @ state.

    A state is [depth, size], and its columns never mix. So a few at a time are copied side by side, where they stay in
    the first-level cache for the whole span. Each token makes one pass over them.
    """

    group: int
    heads: int
    key_heads: int
    depth: int
    size: int

    recalls: ClassVar[bool]  # whether the news depends on key @ state, which the pass before then computes

    @property
    def scratch_bytes(self) -> int:
        return 4 * self.depth * WIDTH

    def run(self, call: Call, states: ByteRows, out: Floats, inputs: Many[FloatRows]) -> None:
        chunk = call.chunk_of(call.batch.spans * self.heads)
        span = call.batch.span(chunk // self.heads)
        head = chunk % self.heads
        kept = _States(states, span, self.group)
        head_values = self.depth * self.size
        stored = kept.current + head * head_values
        nearby = Rows(call.scratch, WIDTH)
        with when(span.start.equals(0)):
            _clear(stored, head_values)

        for column, lanes in pieces(self.size, WIDTH):
            columns = _Columns(head, column, lanes)
            recalled = Variable(constant(0, F32, lanes))
            first_key, _ = self._key_and_query(inputs, span.first_row, head)
            with loop(0, self.depth) as row:
                values = (stored + row * self.size + column).load(lanes)
                nearby.at(row).store(values)
                if self.recalls:
                    recalled.value = fma(first_key[row], values, recalled.value)

            for token, fate in _tokens(span, kept.first_drafted):
                key, query = self._key_and_query(inputs, token, head)
                next_key, _ = self._key_and_query(inputs, minimum(token + 1, span.end_row - 1), head)
                decay, news = self._decay_and_news(inputs, token, columns, recalled.value)
                target = kept.after(token) + head * head_values
                self._prefetch(inputs, token + _TOKENS_AHEAD, columns)
                answer = Variable(constant(0, F32, lanes))
                recalled.value = constant(0, F32, lanes)
                with loop(0, self.depth) as row:
                    updated = fma(key[row], news, nearby.at(row).load(lanes) * decay)
                    nearby.at(row).store(updated)
                    answer.value = fma(query[row], updated, answer.value)
                    if self.recalls:
                        recalled.value = fma(next_key[row], updated, recalled.value)
                    if fate == "drafted" and self.size % _LINE == 0:
                        (target + row * self.size + column).store_past_caches(updated)
                    elif fate != "overwritten":
                        (target + row * self.size + column).store(updated)
                        # Columns are strided, which the processor does not foresee. Fetch the next head in order.
                        _prefetch(target + head_values + column * self.depth + row * lanes, lanes, level=2)
                (out + (token * self.heads + head) * self.size + column).store(self._result(answer.value))
        fence()

    @abstractmethod
    def _key_and_query(self, inputs: Many[FloatRows], token: Value, head: Value) -> tuple[Pointer, Pointer]: ...

    @abstractmethod
    def _values(self, inputs: Many[FloatRows], token: Value, columns: _Columns) -> Pointer: ...

    @abstractmethod
    def _decay_and_news(
        self, inputs: Many[FloatRows], token: Value, columns: _Columns, recalled: Value
    ) -> tuple[Value, Value]: ...

    def _result(self, answer: Value) -> Value:
        return answer

    def _prefetch(self, inputs: Many[FloatRows], token: Value, columns: _Columns) -> None:
        for vector in self._key_and_query(inputs, token, columns.head):
            _prefetch(vector, self.depth)
        _prefetch(self._values(inputs, token, columns), columns.lanes)


@dataclass(frozen=True)
class SsmScan(_MatrixRecurrence):
    """Mamba-2's recurrence, of the inputs x, step, a, b and c."""

    recalls = False

    def _key_and_query(self, inputs: Many[FloatRows], token: Value, head: Value) -> tuple[Pointer, Pointer]:
        shared = head // (self.heads // self.key_heads) * self.depth
        return inputs[3].at(token) + shared, inputs[4].at(token) + shared

    def _values(self, inputs: Many[FloatRows], token: Value, columns: _Columns) -> Pointer:
        return inputs[0].at(token) + columns.head * self.size + columns.first

    def _decay_and_news(
        self, inputs: Many[FloatRows], token: Value, columns: _Columns, recalled: Value
    ) -> tuple[Value, Value]:
        step = inputs[1].at(token)[columns.head]
        rate = inputs[2].at(token)[columns.head]
        return exp(step * rate), self._values(inputs, token, columns).load(columns.lanes) * step


@dataclass(frozen=True)
class GatedDeltaNet(_MatrixRecurrence):
    """The gated delta rule, of the inputs q, k, v, gate and beta."""

    recalls = True

    def _key_and_query(self, inputs: Many[FloatRows], token: Value, head: Value) -> tuple[Pointer, Pointer]:
        shared = head % self.key_heads * self.depth
        return inputs[1].at(token) + shared, inputs[0].at(token) + shared

    def _values(self, inputs: Many[FloatRows], token: Value, columns: _Columns) -> Pointer:
        return inputs[2].at(token) + columns.head * self.size + columns.first

    def _decay_and_news(
        self, inputs: Many[FloatRows], token: Value, columns: _Columns, recalled: Value
    ) -> tuple[Value, Value]:
        decay = exp(inputs[3].at(token)[columns.head])
        beta = inputs[4].at(token)[columns.head]
        return decay, (self._values(inputs, token, columns).load(columns.lanes) - recalled * decay) * beta

    def _result(self, answer: Value) -> Value:
        return answer * self.depth**-0.5


def _tokens(span: SpanWords, first_drafted: Value) -> Iterator[tuple[Value, Literal["overwritten", "kept", "drafted"]]]:
    """A loop over the span's rows. The body is emitted once for each thing that may become of a row's state."""
    with loop(span.first_row, first_drafted - 1) as token:
        yield token, "overwritten"
    yield first_drafted - 1, "kept"
    with loop(first_drafted, span.end_row) as token:
        yield token, "drafted"


def _clear(values: Pointer, count: int) -> None:
    for offset, lanes in pieces(count, WIDTH):
        (values + offset).store(constant(0, F32, lanes))


def _prefetch(values: Pointer, count: int, level: int = 1) -> None:
    for offset in range(0, count, _LINE):
        (values + offset).prefetch(level)
