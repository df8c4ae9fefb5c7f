"""One kernel for any chain of element-wise ops and row ops that the lowering has fused."""

import operator
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace

from ovenbird.backends.gpu.batch_words import BatchWords, Sizes
from ovenbird.backends.gpu.kernels.kernel import Kernel
from ovenbird.backends.gpu.wgsl import maths
from ovenbird.backends.gpu.wgsl.arrays import Array, unravel
from ovenbird.backends.gpu.wgsl.control import Variable, loop, return_if, thread, when, workgroup
from ovenbird.backends.gpu.wgsl.reductions import MAXIMUM, SUM, Reduction, across_team
from ovenbird.backends.gpu.wgsl.shader import shader
from ovenbird.backends.gpu.wgsl.values import Index, Value
from ovenbird.backends.shared.buffers import Buffer, Extent
from ovenbird.backends.shared.fusion import Apply, Chain, Expression, Operand
from ovenbird.graph import ops

Reader = Callable[[Index], Value]  # from a column to its value

_SHORT_ROW = 32
_LONG_ROW = 1024
_SMALL_TEAM = 16  # for each of a token's several rows, such as its heads
FUNCTIONS: dict[str, Callable[..., Value]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "silu": lambda x: x * maths.sigmoid(x),
    "gelu": maths.gelu,
    "gelu_erf": maths.gelu_erf,
    "relu": lambda x: maths.maximum(x, 0.0),
    "sigmoid": maths.sigmoid,
    "tanh": maths.tanh,
    "softplus": maths.softplus,
    "exp": maths.exp,
    "abs": abs,
    "sqrt": maths.sqrt,
    "round_f16": maths.round_to_half,
}


@dataclass(frozen=True)
class Rows(Kernel):
    """Computes a `chain`. If it looks along its rows, a workgroup takes a long row and a thread a short one.

    Otherwise each value has a thread.
    """

    chain: Chain
    out: Buffer
    operands: tuple[Buffer, ...]

    @property
    def threads(self) -> int:
        return 256 if self.chain.columns >= _LONG_ROW else 64

    @property
    def extent(self) -> Extent:
        """That of all its values."""
        return Extent(self.chain.extent.axis, self.chain.extent.rows * self.chain.columns)

    @property
    def _reduces(self) -> bool:
        return self.chain.target == "summed" or _looks_along_rows(self.chain.expression)

    @property
    def _team(self) -> int:
        """The threads that share a row."""
        if not self._reduces:
            return self.chain.columns
        return 1 if self.chain.columns <= _SHORT_ROW else self.threads

    def workgroups(self, sizes: Sizes) -> int:
        return -(-sizes.length(self.chain.extent) * self._team // self.threads)

    def run(self, batch: BatchWords) -> None:
        number = workgroup() * self.threads + thread()
        row = workgroup() if self._team == self.threads else number // self._team
        return_if(row >= batch.length(self.chain.extent))
        _Row(self, row, self._team, number % self._team).compute()

    def run_token(self, batch: BatchWords, token: Value) -> None:
        """Write how one workgroup does all of a token's rows."""
        rows = self.chain.extent.rows
        columns = self.chain.columns
        threads = shader().threads
        if not self._reduces:
            with loop(thread(), rows * columns, threads) as number:
                _Row(self, token * rows + number // columns, columns, number % columns).compute()
            return
        team = threads if rows == 1 else _SMALL_TEAM
        if columns <= _SHORT_ROW:
            team = 1
        with loop(0, rows, threads // team) as first:
            row = first + thread() // team  # beyond the end the last is computed again, as all threads must take part
            _Row(self, token * rows + maths.minimum(row, rows - 1), team, thread() % team).compute(row < rows)


class _Row:
    """One row of a chain, as one `member` of a `team` of threads sees it."""

    def __init__(self, kernel: Rows, number: Value, team: int, member: Value) -> None:
        self._kernel = kernel
        self._chain = kernel.chain
        self._number = number
        self._indices = unravel(number, (1, *kernel.chain.lengths[:-1]))
        self._team = team
        self._member = member

    def compute(self, is_stored: Value | None = None) -> None:
        chain = self._chain
        out = self._kernel.out
        read = self._reader(chain.expression, iter(self._kernel.operands))
        storing = nullcontext() if is_stored is None else when(is_stored)
        if isinstance(chain.target, Operand):
            with storing, loop(self._member, chain.columns, self._team) as column:
                _strided(out, chain.target)[*self._indices, column] = read(column)
        else:
            total = self._reduce(SUM, read)
            with storing, when(self._member.equals(0)):
                Array(replace(out, strides=(1,)))[self._number] = total

    def _reader(self, expression: Expression, operands: Iterator[Buffer]) -> Reader:
        """Row ops make their passes over the row here, so that every op is element-wise afterwards."""
        if isinstance(expression, Operand):
            array = _strided(next(operands), expression)
            return lambda column: array[*self._indices, column]
        inputs = [self._reader(source, operands) for source in expression.inputs]
        x = inputs[0]
        match expression.op:
            case ops.Unary(function) | ops.Binary(function):
                return lambda column: FUNCTIONS[function](*(read(column) for read in inputs))
            case ops.Scale(factor, bias):
                return lambda column: x(column) * factor + bias
            case ops.Clamp(low, high):
                return lambda column: maths.clamp(x(column), low, high)
            case ops.RmsNorm(epsilon):
                return self._normalised(x, epsilon)
            case ops.Norm(epsilon):
                mean = self._reduce(SUM, x) / self._chain.columns
                return self._normalised(lambda column: x(column) - mean, epsilon)
        assert isinstance(expression.op, ops.SoftMax)
        top = self._reduce(MAXIMUM, x)
        total = self._reduce(SUM, lambda column: maths.exp(x(column) - top))
        return lambda column: maths.exp(x(column) - top) / total

    def _normalised(self, x: Reader, epsilon: float) -> Reader:
        squares = self._reduce(SUM, lambda column: x(column) * x(column))
        factor = 1.0 / maths.sqrt(squares / self._chain.columns + epsilon)
        return lambda column: x(column) * factor

    def _reduce(self, reduction: Reduction, x: Reader) -> Value:
        total = Variable(reduction.neutral)
        with loop(self._member, self._chain.columns, self._team) as column:
            total.value = reduction.combine(total.value, x(column))
        return across_team(reduction, total.value, self._team)


def _looks_along_rows(expression: Expression) -> bool:
    if not isinstance(expression, Apply):
        return False
    row_op = isinstance(expression.op, ops.RmsNorm | ops.Norm | ops.SoftMax)
    return row_op or any(map(_looks_along_rows, expression.inputs))


def _strided(buffer: Buffer, operand: Operand) -> Array:
    return Array(replace(buffer, strides=operand.strides))
