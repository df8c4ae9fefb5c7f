"""Recurrences. They go token by token, so the bits do not depend on how a prompt is cut into batches."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from ovenbird.backends.cpu.codegen.control import Variable, loop, pieces, select, when
from ovenbird.backends.cpu.codegen.maths import exp, fma
from ovenbird.backends.cpu.codegen.values import F32, I32, I64, Index, Pointer, Value, constant
from ovenbird.backends.cpu.kernels.arguments import (
    ByteRows,
    FloatRows,
    Floats,
    Ints,
    Many,
    Rows,
)
from ovenbird.backends.cpu.kernels.kernel import WIDTH, Call, Kernel
from ovenbird.graph import ops

_CHUNK_CHANNELS = 1024


@dataclass(frozen=True)
class SsmConv(Kernel):
    """The filter comes transposed, as [taps, channels]."""

    group: int
    channels: int
    taps: int

    def run(self, call: Call, states: ByteRows, out: Floats, x: FloatRows, filters: FloatRows) -> None:
        shares = math.ceil(self.channels / _CHUNK_CHANNELS)
        chunk = call.chunk_of(call.batch.spans * shares)
        span = call.batch.span(chunk // shares)
        state = Rows(states.at(span.page(self.group, 0)).view(F32), self.channels)
        for first, count in pieces(self.channels, _CHUNK_CHANNELS):
            with when((chunk % shares).equals(first // _CHUNK_CHANNELS)), loop(span.first_row, span.end_row) as token:
                fresh = span.position(token).equals(0)
                for offset, lanes in pieces(count, WIDTH):
                    column = first + offset
                    history = [select(fresh, 0.0, (state.at(age) + column).load(lanes)) for age in range(self.taps - 1)]
                    history.append((x.at(token) + column).load(lanes))
                    total = constant(0, F32, lanes)
                    for tap, values in enumerate(history):
                        total = fma((filters.at(tap) + column).load(lanes), values, total)
                    (out + token * self.channels + column).store(total)
                    for age, values in enumerate(history[1:]):
                        (state.at(age) + column).store(values)


@dataclass(frozen=True)
class NgramIds(Kernel):
    """The state has the earlier tokens, latest first, each less the separator: so zero stands for a separator."""

    group: int
    op: ops.NgramIds

    def run(self, call: Call, states: ByteRows, out: Ints, tokens: Ints) -> None:
        op = self.op
        span = call.batch.span(call.chunk_of(call.batch.spans))
        state = states.at(span.page(self.group, 0)).view(F32)
        (ages,) = op.slot.shape
        heads = len(op.sizes) // ages
        with loop(span.first_row, span.end_row) as row:
            token = tokens[row].to(I64)
            earlier = [select(span.position(row).equals(0), 0.0, state[age]) for age in range(ages)]
            hashed = token * op.multipliers[0]
            for age in range(ages):
                hashed ^= (earlier[age].to(I64) + op.separator) * op.multipliers[age + 1]
                for head in range(age * heads, (age + 1) * heads):
                    out[row * len(op.sizes) + head] = (hashed % op.sizes[head] + op.offsets[head]).to(I32)
            for age, kept in enumerate([(token - op.separator).to(F32), *earlier[:-1]]):
                state[age] = select(token.equals(op.separator), 0.0, kept)


@dataclass(frozen=True)
class _MatrixRecurrence(Kernel):
    """Each head's state is [depth, size], and its columns never mix.

    A few columns at a time are copied side by side, so that they stay in the first-level cache for the whole span.
    """

    group: int
    heads: int
    key_heads: int
    depth: int
    size: int

    @property
    def scratch_bytes(self) -> int:
        return 4 * self.depth * WIDTH

    def run(self, call: Call, states: ByteRows, out: Floats, inputs: Many[FloatRows]) -> None:
        chunk = call.chunk_of(call.batch.spans * self.heads)
        span, head = call.batch.span(chunk // self.heads), chunk % self.heads
        whole = states.at(span.page(self.group, 0)).view(F32) + head * (self.depth * self.size)
        state, stored = Rows(call.scratch, WIDTH), Rows(whole, self.size)
        for column, lanes in pieces(self.size, WIDTH):
            with loop(0, self.depth) as row:
                state.at(row).store(select(span.start.equals(0), 0.0, (stored.at(row) + column).load(lanes)))
            with loop(span.first_row, span.end_row) as token:
                result = self._step(state, [inputs[index].at(token) for index in range(5)], head, column, lanes)
                (out + (token * self.heads + head) * self.size + column).store(result)
            with loop(0, self.depth) as row:
                (stored.at(row) + column).store(state.at(row).load(lanes))

    @abstractmethod
    def _step(self, state: Rows, inputs: Sequence[Pointer], head: Value, column: Index, lanes: int) -> Value:
        """Advance some columns of one head's state by a token, and return their results."""

    def _update(self, state: Rows, decay: Value, key: Pointer, news: Value, query: Pointer) -> Value:
        """state = state * decay + outer(key, news); returns query @ state."""
        answer = Variable(constant(0, F32, news.lanes))
        with loop(0, self.depth) as row:
            updated = fma(key[row], news, state.at(row).load(news.lanes) * decay)
            state.at(row).store(updated)
            answer.value = fma(query[row], updated, answer.value)
        return answer.value


@dataclass(frozen=True)
class SsmScan(_MatrixRecurrence):
    def _step(self, state: Rows, inputs: Sequence[Pointer], head: Value, column: Index, lanes: int) -> Value:
        x, step, a, b, c = inputs
        shared = head // (self.heads // self.key_heads) * self.depth
        news = (x + head * self.size + column).load(lanes) * step[head]
        return self._update(state, exp(step[head] * a[head]), b + shared, news, c + shared)


@dataclass(frozen=True)
class GatedDeltaNet(_MatrixRecurrence):
    def _step(self, state: Rows, inputs: Sequence[Pointer], head: Value, column: Index, lanes: int) -> Value:
        q, k, v, gate, beta = inputs
        shared, decay = head % self.key_heads * self.depth, exp(gate[head])
        recalled = Variable(constant(0, F32, lanes))
        with loop(0, self.depth) as row:
            recalled.value = fma(k[shared + row], state.at(row).load(lanes), recalled.value)
        news = ((v + head * self.size + column).load(lanes) - recalled.value * decay) * beta[head]
        return self._update(state, decay, k + shared, news, q + shared) * self.depth**-0.5
