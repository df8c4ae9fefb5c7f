"""One kernel for any chain of element-wise ops and row ops that the lowering has fused."""

import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from ovenbird.backends.gpu.batch_words import BatchWords, Sizes
from ovenbird.backends.gpu.kernels.kernel import Kernel
from ovenbird.backends.gpu.wgsl import maths
from ovenbird.backends.gpu.wgsl.arrays import Array, Indices, unravel
from ovenbird.backends.gpu.wgsl.control import Variable, loop, return_if, thread, when, workgroup
from ovenbird.backends.gpu.wgsl.reductions import MAXIMUM, SUM, Reduction, across_workgroup
from ovenbird.backends.gpu.wgsl.values import Index, Value
from ovenbird.backends.shared.buffers import Buffer
from ovenbird.backends.shared.fusion import Apply, Chain, Expression, Operand
from ovenbird.graph import ops

Reader = Callable[[Index], Value]  # from a column to its value

_SHORT_ROW = 32
_LONG_ROW = 1024
_FUNCTIONS: dict[str, Callable[..., Value]] = {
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
    def _team(self) -> int:
        """The threads that share a row."""
        if self.chain.target != "summed" and not _looks_along_rows(self.chain.expression):
            return self.chain.columns
        return 1 if self.chain.columns <= _SHORT_ROW else self.threads

    def workgroups(self, sizes: Sizes) -> int:
        return -(-sizes.length(self.chain.extent) * self._team // self.threads)

    def run(self, batch: BatchWords) -> None:
        chain = self.chain
        number = workgroup() * self.threads + thread()
        row = workgroup() if self._team == self.threads else number // self._team
        first = number % self._team
        return_if(row >= batch.length(chain.extent))
        indices = unravel(row, (1, *chain.lengths[:-1]))
        read = self._reader(chain.expression, iter(self.operands), indices)
        if isinstance(chain.target, Operand):
            with loop(first, chain.columns, self._team) as column:
                _strided(self.out, chain.target)[*indices, column] = read(column)
        else:
            total = self._reduce(SUM, read)
            with when(first.equals(0)):
                Array(replace(self.out, strides=(1,)))[row] = total

    def _reader(self, expression: Expression, operands: Iterator[Buffer], row: Indices) -> Reader:
        """Row ops make their passes over the row here, so that every op is element-wise afterwards."""
        if isinstance(expression, Operand):
            array = _strided(next(operands), expression)
            return lambda column: array[*row, column]
        inputs = [self._reader(source, operands, row) for source in expression.inputs]
        x = inputs[0]
        match expression.op:
            case ops.Unary(function) | ops.Binary(function):
                return lambda column: _FUNCTIONS[function](*(read(column) for read in inputs))
            case ops.Scale(factor, bias):
                return lambda column: x(column) * factor + bias
            case ops.Clamp(low, high):
                return lambda column: maths.clamp(x(column), low, high)
            case ops.RmsNorm(epsilon):
                return self._normalised(x, epsilon)
            case ops.Norm(epsilon):
                mean = self._reduce(SUM, x) / self.chain.columns
                return self._normalised(lambda column: x(column) - mean, epsilon)
        assert isinstance(expression.op, ops.SoftMax)
        top = self._reduce(MAXIMUM, x)
        total = self._reduce(SUM, lambda column: maths.exp(x(column) - top))
        return lambda column: maths.exp(x(column) - top) / total

    def _normalised(self, x: Reader, epsilon: float) -> Reader:
        squares = self._reduce(SUM, lambda column: x(column) * x(column))
        factor = 1.0 / maths.sqrt(squares / self.chain.columns + epsilon)
        return lambda column: x(column) * factor

    def _reduce(self, reduction: Reduction, x: Reader) -> Value:
        total = Variable(reduction.neutral)
        with loop(thread() % self._team, self.chain.columns, self._team) as column:
            total.value = reduction.combine(total.value, x(column))
        return total.value if self._team == 1 else across_workgroup(reduction, [total.value])[0]


def _looks_along_rows(expression: Expression) -> bool:
    if not isinstance(expression, Apply):
        return False
    row_op = isinstance(expression.op, ops.RmsNorm | ops.Norm | ops.SoftMax)
    return row_op or any(map(_looks_along_rows, expression.inputs))


def _strided(buffer: Buffer, operand: Operand) -> Array:
    return Array(replace(buffer, strides=operand.strides))
