"""One kernel for any chain of element-wise ops and row ops over strided operands.

Its result is stored, summed, or quantised for a matmul. So a norm with its weight and its quantisation, or
a gate with its activation, is one pass over memory, and a copy is the chain with no op in it.
"""

import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count

from ovenbird.backends.cpu.codegen import maths
from ovenbird.backends.cpu.codegen.control import Variable, loop, pieces
from ovenbird.backends.cpu.codegen.maths import exp, fold_lanes, maximum, sqrt
from ovenbird.backends.cpu.codegen.values import Index, Pointer, Value, constant
from ovenbird.backends.cpu.kernels.activations import Rounding, quantiser_scratch_bytes
from ovenbird.backends.cpu.kernels.arguments import Floats, Many
from ovenbird.backends.cpu.kernels.kernel import WIDTH, Call, Kernel
from ovenbird.backends.shared.fusion import Chain, Expression, Operand
from ovenbird.backends.shared.language import F32, isa
from ovenbird.graph import ops

_FUNCTIONS: dict[str, Callable[..., Value]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "silu": lambda x: x / (exp(-x) + 1.0),
    "gelu": maths.gelu,
    "gelu_erf": maths.gelu_erf,
    "relu": lambda x: maximum(0.0, x),
    "sigmoid": maths.sigmoid,
    "tanh": maths.tanh,
    "softplus": maths.softplus,
    "exp": exp,
    "abs": abs,
    "sqrt": sqrt,
    "round_f16": lambda x: isa().from_half(isa().to_half(x)),
}


Reader = Callable[[Index, int], Value]  # from a first column and a number of lanes to their values


@dataclass(frozen=True)
class FusedRows(Chain, Kernel):
    """The kernel of a chain."""

    @property
    def scratch_bytes(self) -> int:
        return quantiser_scratch_bytes(self.columns) if isinstance(self.target, Rounding) else 0

    def run(self, call: Call, out: Floats, operands: Many[Floats]) -> None:
        with loop(*call.share_of(self.extent, self.columns)) as row:
            read = self._reader(self.expression, (operands[index] for index in count()), row)
            if self.target == "summed":
                out[row] = self._reduce(read)
            elif isinstance(self.target, Rounding):
                blocks = self.target.blocks_of(out, row, call.length(self.extent))
                self.target.quantise_row(read, self.columns, blocks, call.scratch)
            else:
                assert isinstance(self.target, Operand)
                first = self._row_of(out, self.target, row)
                stride = self.target.strides[-1]
                for column, lanes in pieces(self.columns, WIDTH):
                    (first + column * stride).scatter(read(column, lanes), stride)

    def _reader(self, expression: Expression, operands: Iterator[Pointer], row: Value) -> Reader:
        """Row ops make their passes over the row here, so that every op is element-wise afterwards."""
        if isinstance(expression, Operand):
            first = self._row_of(next(operands), expression, row)
            stride = expression.strides[-1]
            return lambda column, lanes: (first + column * stride).gather(lanes, stride)
        inputs = [self._reader(source, operands, row) for source in expression.inputs]
        x = inputs[0]
        match expression.op:
            case ops.Unary(function) | ops.Binary(function):
                return _map(_FUNCTIONS[function], *inputs)
            case ops.Scale(factor, bias):
                return _map(lambda value: value * factor + bias if bias else value * factor, x)
            case ops.Clamp(low, high):  # the bounds come first, so that NaN passes through
                return _map(lambda value: maths.minimum(high, maximum(low, value)), x)
            case ops.RmsNorm(epsilon):
                return self._normalised(x, epsilon)
            case ops.Norm(epsilon):
                mean = self._reduce(x) / self.columns
                return self._normalised(_map(lambda value: value - mean, x), epsilon)
        assert isinstance(expression.op, ops.SoftMax)
        top = self._reduce(x, maximum, -math.inf)
        powers = _map(lambda value: exp(value - top), x)
        total = self._reduce(powers)
        return _map(lambda power: power / total, powers)

    def _normalised(self, x: Reader, epsilon: float) -> Reader:
        factor = 1.0 / sqrt(self._reduce(_map(lambda value: value * value, x)) / self.columns + epsilon)
        return _map(lambda value: value * factor, x)

    def _reduce(self, x: Reader, combine: Callable[[Value, Value], Value] = operator.add, start: float = 0.0) -> Value:
        totals = {lanes: Variable(constant(start, F32, lanes)) for lanes in (WIDTH, self.columns % WIDTH or 1)}
        for column, lanes in pieces(self.columns, WIDTH):
            totals[lanes].value = combine(totals[lanes].value, x(column, lanes))
        return combine(*(fold_lanes(total.value, combine) for total in totals.values()))

    def _row_of(self, first: Pointer, operand: Operand, row: Value) -> Pointer:
        for length, stride in zip(self.lengths[-2::-1], operand.strides[-2:0:-1], strict=True):
            first += row % length * stride
            row //= length
        return first + row * operand.strides[0]


def _map(function: Callable[..., Value], *readers: Reader) -> Reader:
    return lambda column, lanes: function(*(read(column, lanes) for read in readers))
