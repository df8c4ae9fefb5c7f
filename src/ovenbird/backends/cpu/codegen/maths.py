"""Arithmetic for kernels. A lane's result depends on that lane alone, whatever the vector's width."""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from operator import add

from ovenbird.backends.cpu.codegen.control import select
from ovenbird.backends.cpu.codegen.values import Index, Operand, Value, alike, as_value, intrinsic
from ovenbird.backends.shared.language import F32, I32, isa

_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in a float's low bits
_ROUNDER_BITS = 0x4B400000


def fma(a: Operand, b: Operand, c: Operand) -> Value:
    """a * b + c"""
    return isa().fma(*alike(a, b, c))


def maximum(a: Operand, b: Operand) -> Value:
    """`b` if either is NaN."""
    a, b = alike(a, b)
    return select(a > b, a, b)


def minimum(a: Operand, b: Operand) -> Value:
    a, b = alike(a, b)
    return select(a < b, a, b)


def clamp(x: Operand, low: Operand, high: Operand) -> Value:
    return minimum(maximum(x, low), high)


def ceil_div(a: Index, b: Index) -> Value:
    return (as_value(a) + b - 1) // b


def sqrt(x: Value) -> Value:
    return intrinsic("sqrt", x)


def round_to_int(x: Value) -> Value:
    """The nearest integer, ties to even, for magnitudes below 2**22."""
    return (x + _ROUNDER).view(I32) - _ROUNDER_BITS


def fold_lanes(x: Value, combine: Callable[[Value, Value], Value] = add) -> Value:
    """All lanes combined, in an order that depends only on their number."""
    while x.lanes % 2 == 0:
        half = x.lanes // 2
        x = combine(x.pick(range(half)), x.pick(range(half, 2 * half)))
    return reduce(combine, (x[lane] for lane in range(x.lanes)))


def fold_each(vectors: Sequence[Value], combine: Callable[[Value, Value], Value] = add) -> Value:
    """A vector whose lane i has all the lanes of vector i combined. There must be as many vectors as lanes."""
    evens = range(0, 2 * len(vectors), 2)
    odds = range(1, 2 * len(vectors), 2)
    while len(vectors) > 1:
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [combine(a.pick(evens, b), a.pick(odds, b)) for a, b in pairs]
    return vectors[0]


def transposed(rows: Sequence[Value]) -> Sequence[Value]:
    """A square of vectors with its rows and columns exchanged, by perfect shuffles."""
    size = len(rows)
    half = size // 2
    zips = [[lane // 2 + lane % 2 * size + start for lane in range(size)] for start in (0, half)]
    for _ in range(half.bit_length()):
        rows = [a.pick(lanes, b) for a, b in zip(rows[:half], rows[half:], strict=True) for lanes in zips]
    return rows


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Coefficients from the constant term up."""
    total: Operand = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return as_value(total)


def exp(x: Value) -> Value:
    """Within 3e-7, and exactly 1 at 0. It saturates at the ends of float32's range."""
    return unclamped_exp(minimum(88.0, maximum(-87.0, x)))


def unclamped_exp(x: Value) -> Value:
    """`exp` for x from -87 to 88, and nonsense beyond."""
    shifted = fma(x, 1 / math.log(2), _ROUNDER)
    power = shifted - _ROUNDER
    rest = fma(power, 0.693359375 - math.log(2), fma(power, -0.693359375, x))
    return polynomial(rest, [1 / math.factorial(n) for n in range(7)]) * ((shifted.view(I32) + 127) << 23).view(F32)


def sigmoid(x: Value) -> Value:
    return 1.0 / (exp(-x) + 1.0)


def tanh(x: Value) -> Value:
    near_zero = x * polynomial(x * x, [1, -1 / 3, 2 / 15, -17 / 315])  # where the other form cancels
    return select(abs(x) < 0.125, near_zero, 1.0 - 2.0 / (exp(x + x) + 1.0))


def softplus(x: Value) -> Value:
    """max(x, 0) + log(1 + e), with the logarithm as 2 atanh(e / (2 + e))."""
    e = exp(-abs(x))
    ratio = e / (e + 2.0)
    return fma(ratio, polynomial(ratio * ratio, [2 / n for n in range(1, 15, 2)]), maximum(0.0, x))


def gelu(x: Value) -> Value:
    return x * sigmoid(x * polynomial(x * x, [math.sqrt(8 / math.pi) * c for c in (1, 0.044715)]))


def gelu_erf(x: Value) -> Value:
    """With the error function of Abramowitz and Stegun, 7.1.26."""
    t = 1.0 / fma(abs(x), 0.3275911 / math.sqrt(2), 1.0)
    series = polynomial(t, [0, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429])
    tail = series * exp(x * x * -0.5) * 0.5
    return x * select(x < 0.0, tail, 1.0 - tail)


def sin_of_turns(turns: Value) -> Value:
    """sin(2 pi turns), from float64, whose whole turns are dropped before float32 can lose the rest."""
    rounder = 1.5 * 2**52
    part = (turns - (turns + rounder - rounder)).to(F32)
    part = select(abs(part) > 0.25, intrinsic("copysign", *alike(0.5, part)) - part, part)
    angle = part * (2 * math.pi)
    return angle * polynomial(angle * angle, [(-1) ** n / math.factorial(2 * n + 1) for n in range(7)])
