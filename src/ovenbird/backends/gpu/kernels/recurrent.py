"""The recurrences. A thread holds one column of a state, and takes it through all of a span's tokens."""

from abc import abstractmethod
from dataclasses import dataclass

from ovenbird.backends.gpu.batch_words import BatchWords, Sizes
from ovenbird.backends.gpu.kernels.kernel import Kernel
from ovenbird.backends.gpu.wgsl.arrays import Array, Local, unravel
from ovenbird.backends.gpu.wgsl.control import Variable, loop, return_if, thread, when, workgroup
from ovenbird.backends.gpu.wgsl.maths import exp
from ovenbird.backends.gpu.wgsl.values import Index, Value, as_value, select
from ovenbird.backends.shared.buffers import Buffer, fixed_lengths
from ovenbird.backends.shared.language import F32, I32
from ovenbird.graph import ops


@dataclass(frozen=True)
class Recurrence(Kernel):
    """A recurrence over `states` [page, heads, depth, size]. `inputs` are those of its op."""

    states: Buffer
    group: int
    inputs: tuple[Buffer, ...]
    out: Buffer

    @property
    def heads(self) -> int:
        return fixed_lengths(self.states.shape)[1]

    @property
    def depth(self) -> int:
        return fixed_lengths(self.states.shape)[2]

    @property
    def size(self) -> int:
        return fixed_lengths(self.states.shape)[3]

    @abstractmethod
    def advance(self, state: Local, row: Value, head: Index, column: Index) -> None:
        """Take in one token, and write its result."""

    def workgroups(self, sizes: Sizes) -> int:
        return -(-sizes.spans * self.heads * self.size // self.threads)

    def work(self, sizes: Sizes) -> int:
        return 4 * sizes.tokens * self.heads * self.depth * self.size

    def run(self, batch: BatchWords) -> None:
        number, head, column = unravel(workgroup() * self.threads + thread(), (1, self.heads, self.size))
        return_if(batch.spans <= number)
        span = batch.span(number)
        states = Array(self.states).for_update()
        state = Local(self.depth)
        with loop(0, self.depth) as level:
            state[level] = select(span.start > 0, states[span.page(self.group, 0), head, level, column], 0.0)
        with loop(span.first_row, span.end_row) as row:
            self.advance(state, row, head, column)
            # The table has a page for the state after the last certain token, and one after each drafted token.
            entry = row - span.end_row + span.table_length(self.group)
            with when(entry >= 0), loop(0, self.depth) as level:
                states[span.page(self.group, entry), head, level, column] = state[level]


@dataclass(frozen=True)
class SsmConv(Recurrence):
    """A causal convolution, whose state is each channel's latest inputs."""

    def advance(self, state: Local, row: Value, head: Index, column: Index) -> None:
        x, filters = map(Array, self.inputs)
        history = [*(state[tap] for tap in range(self.depth)), x[row, column]]
        Array(self.out)[row, column] = sum(value * filters[column, tap] for tap, value in enumerate(history))
        for tap, value in enumerate(history[1:]):
            state[tap] = value


@dataclass(frozen=True)
class SsmScan(Recurrence):
    """The state-space recurrence of Mamba-2."""

    def advance(self, state: Local, row: Value, head: Index, column: Index) -> None:
        x, step, a, b, c = map(Array, self.inputs)
        group = head // (self.heads // fixed_lengths(self.inputs[3].shape)[0])
        decay = exp(step[row, head] * a[head])
        added = x[row, head, column] * step[row, head]
        total = Variable(0.0)
        with loop(0, self.depth) as level:
            value = state[level] * decay + b[row, group, level] * added
            state[level] = value
            total.value += c[row, group, level] * value
        Array(self.out)[row, head, column] = total.value


@dataclass(frozen=True)
class GatedDeltaNet(Recurrence):
    """The gated delta rule."""

    def advance(self, state: Local, row: Value, head: Index, column: Index) -> None:
        q, k, v, gate, beta = map(Array, self.inputs)
        key_head = head % fixed_lengths(self.inputs[0].shape)[0]
        decay = exp(gate[row, head])
        recalled = Variable(0.0)
        with loop(0, self.depth) as level:
            recalled.value += k[row, key_head, level] * state[level]
        surprise = (v[row, head, column] - recalled.value * decay) * beta[row, head]
        total = Variable(0.0)
        with loop(0, self.depth) as level:
            value = state[level] * decay + k[row, key_head, level] * surprise
            state[level] = value
            total.value += q[row, key_head, level] * value
        Array(self.out)[row, head, column] = total.value * self.depth**-0.5


@dataclass(frozen=True)
class NgramIds(Recurrence):
    """The hashes of the latest tokens. The state has the earlier tokens, latest first, each less the separator."""

    op: ops.NgramIds

    def advance(self, state: Local, row: Value, head: Index, column: Index) -> None:
        op = self.op
        token = Array(self.inputs[0], I32)[row]
        earlier = [state[age] for age in range(self.depth)]
        high, low = _wide_product(token, op.multipliers[0])
        heads = len(op.sizes) // self.depth
        for age, value in enumerate(earlier):
            more_high, more_low = _wide_product(value.to(I32) + op.separator, op.multipliers[age + 1])
            high ^= more_high
            low ^= more_low
            for each in range(age * heads, (age + 1) * heads):
                Array(self.out, I32)[row, each] = _wide_remainder(high, low, op.sizes[each]) + op.offsets[each]
        for age, value in enumerate([(token - op.separator).to(F32), *earlier[:-1]]):
            state[age] = select(token.equals(op.separator), 0.0, value)


def _wide_product(x: Value, factor: int) -> tuple[Value, Value]:
    """The high and low words of a product in 64 bits, which WGSL lacks. It is long multiplication by 16-bit digits."""
    upper, lower = divmod(factor, 2**32)
    top, bottom = divmod(lower, 2**16)
    first = (x >> 16) * bottom + ((x & 0xFFFF) * bottom >> 16)
    second = (x & 0xFFFF) * top + (first & 0xFFFF)
    return x * upper + (x >> 16) * top + (first >> 16) + (second >> 16), x * lower


def _wide_remainder(high: Value, low: Value, divisor: int) -> Value:
    """By long division, a bit at a time. The divisor is below 2**31, so twice a remainder fits a word."""
    rest = Variable(high % divisor)
    with loop(0, 32) as bit:
        rest.value = (rest.value * 2 + (low >> as_value(31 - bit) & 1)) % divisor
    return rest.value
