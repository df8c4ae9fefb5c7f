"""Arithmetic for kernels. Metal and Direct3D assume that no value is infinite, so nothing here overflows."""

import math
from collections.abc import Sequence
from functools import reduce

from ovenbird.backends.gpu.wgsl.values import Index, Operand, Value, alike, as_value, call, emit, select, type_name
from ovenbird.backends.shared.language import F32, I32, Type

LOWEST = -1e30  # stands for minus infinity


def maximum(a: Operand, b: Operand) -> Value:
    a, b = alike(a, b)
    return call("max", a, b) if a.element is F32 else select(a > b, a, b)


def minimum(a: Operand, b: Operand) -> Value:
    a, b = alike(a, b)
    return call("min", a, b) if a.element is F32 else select(a < b, a, b)


def clamp(x: Operand, low: Operand, high: Operand) -> Value:
    return minimum(maximum(x, low), high)


def ceil_div(a: Index, b: int) -> Value:
    return as_value((a + (b - 1)) // b)


def dot(a: Value, b: Value) -> Value:
    return emit(f"dot({a}, {b})", F32)


def dot_of_bytes(a: Value, b: Value) -> Value:
    """Of two vectors of words, which each hold four signed bytes."""
    products = " + ".join(f"dot4I8Packed({a[lane]}, {b[lane]})" for lane in range(a.lanes))
    return emit(f"u32({products})", I32)


def largest_lane(x: Value) -> Value:
    return reduce(maximum, (x[lane] for lane in range(x.lanes)))


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Coefficients from the constant term up."""
    total: Operand = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        total = x * total + coefficient
    return as_value(total)


def exp(x: Value) -> Value:
    """It saturates at the top of float32's range."""
    return call("exp", minimum(x, 88.0))


def sqrt(x: Value) -> Value:
    return call("sqrt", x)


def sigmoid(x: Value) -> Value:
    return 1.0 / (exp(minimum(-x, 80.0)) + 1.0)


def tanh(x: Value) -> Value:
    """Some drivers divide two exponentials, which gives NaN for a large argument."""
    return call("tanh", clamp(x, -15.0, 15.0))


def softplus(x: Value) -> Value:
    e = exp(-abs(x))
    series = polynomial(e, [0, 1, -1 / 2, 1 / 3, -1 / 4])  # for where 1 + e would lose the digits of e
    return maximum(x, 0.0) + select(e < 0.03, series, call("log", e + 1.0))


def gelu(x: Value) -> Value:
    return x * sigmoid(x * (x * x * 0.044715 + 1.0) * math.sqrt(8 / math.pi))


def gelu_erf(x: Value) -> Value:
    """With the error function of Abramowitz and Stegun, 7.1.26."""
    t = 1.0 / (abs(x) * (0.3275911 / math.sqrt(2)) + 1.0)
    series = polynomial(t, [0, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429])
    tail = series * exp(x * x * -0.5) * 0.5
    return x * select(x < 0.0, tail, 1.0 - tail)


def sin_of_turns(turns: Value) -> Value:
    """sin(2 pi turns / 2**32) of an integer. WGSL's own sine need only have 11 right bits."""
    beyond_a_quarter = (turns ^ turns << 1) < 0
    angle = select(beyond_a_quarter, 2**31 - turns, turns).to(F32) * (2 * math.pi / 2**32)
    return angle * polynomial(angle * angle, [(-1) ** n / math.factorial(2 * n + 1) for n in range(7)])


def round_to_half(x: Value) -> Value:
    """The nearest float16, ties to even. WGSL's own conversion may round either way."""
    bits = x.view(I32)
    normal = (bits + 0xFFF + (bits >> 13 & 1) & 0xFFFFE000).view(F32)
    return select(abs(x) < 2.0**-14, call("round", x * 2.0**24) * 2.0**-24, normal)


def pack_bytes(quad: Value) -> Value:
    """A vector of four whole floats as signed bytes in one word."""
    return emit(f"pack4xI8(vec4<i32>({quad}))", I32)


def unpack_bytes(word: Value, element: Type) -> Value:
    return emit(f"{type_name(element, 4)}(unpack4xI8({word}))", element, 4)


def pack_halves(pair: Value) -> Value:
    """A vector of two floats as float16s in one word."""
    return emit(f"pack2x16float({round_to_half(pair)})", I32)


def unpack_halves(word: Value) -> Value:
    return emit(f"unpack2x16float({word})", F32, 2)
