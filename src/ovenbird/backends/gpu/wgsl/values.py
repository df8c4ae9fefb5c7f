"""Scalars and vectors whose operators emit WGSL. They behave as cpu's do, so both can decode a weight type."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ovenbird.backends.gpu.wgsl.shader import shader
from ovenbird.backends.shared.language import BOOL, F16, F32, I8, I16, I32, Type, bits_of

_LARGEST = 3.4028234e38  # WGSL has no infinity


def type_name(element: Type, lanes: int = 1) -> str:
    if element is F16:
        shader().uses_float16 = True
    scalar = {F32: "f32", F16: "f16", BOOL: "bool"}.get(element, "u32")
    return f"vec{lanes}<{scalar}>" if lanes > 1 else scalar


def _arithmetic(sign: str, neutral: int | None = None, *, swapped: bool = False) -> Callable[[Value, Operand], Value]:
    def operator(self: Value, other: Operand) -> Value:
        if not isinstance(other, Value) and other == neutral:
            return self
        a, b = alike(other, self) if swapped else alike(self, other)
        text = f"{a} {sign} {b}"
        if a.element in (I8, I16):
            text = f"({text}) & {(1 << bits_of(a.element)) - 1}u"
        return emit(text, a.element, a.lanes)

    return operator


def _comparison(sign: str) -> Callable[[Value, Operand], Value]:
    def operator(self: Value, other: Operand) -> Value:
        a, b = alike(self, other)
        return emit(f"{a.signed} {sign} {b.signed}", BOOL, a.lanes)

    return operator


class Value:
    """A scalar, or a vector of up to four lanes. Numbers and scalars spread over the lanes of a vector that they meet.

    Integers are signed, except that `>>`, `//` and `%` take them as unsigned. Each is the low bits of a `u32`.
    """

    def __init__(self, text: str, element: Type, lanes: int = 1) -> None:
        self.text = text
        self.element = element
        self.lanes = lanes

    __add__ = __radd__ = _arithmetic("+", 0)
    __mul__ = __rmul__ = _arithmetic("*", 1)
    __sub__ = _arithmetic("-", 0)
    __rsub__ = _arithmetic("-", swapped=True)
    __truediv__ = __floordiv__ = _arithmetic("/", 1)
    __rtruediv__ = _arithmetic("/", swapped=True)
    __mod__ = _arithmetic("%")
    __and__ = _arithmetic("&")
    __or__ = _arithmetic("|")
    __xor__ = _arithmetic("^")
    __lshift__ = _arithmetic("<<", 0)
    __rshift__ = _arithmetic(">>", 0)
    __lt__ = _comparison("<")
    __le__ = _comparison("<=")
    __gt__ = _comparison(">")
    __ge__ = _comparison(">=")
    equals = _comparison("==")

    def __str__(self) -> str:
        return self.text

    def __neg__(self) -> Value:
        return emit(f"-{self}", F32, self.lanes) if self.element is F32 else 0 - self

    def __abs__(self) -> Value:
        return call("abs", self)

    def __bool__(self) -> bool:
        raise TypeError("a kernel's value is not known yet: use `when` or `select`")

    def __getitem__(self, lane: int) -> Value:
        return Value(f"{self}.{'xyzw'[lane]}", self.element) if self.lanes > 1 else self

    @property
    def signed(self) -> str:
        """The text of this value in a type that has its sign."""
        if self.element in (F32, F16):
            return self.text
        text = f"bitcast<{f'vec{self.lanes}<i32>' if self.lanes > 1 else 'i32'}>({self})"
        return f"extractBits({text}, 0u, {bits_of(self.element)}u)" if bits_of(self.element) < 32 else text

    def spread(self, lanes: int) -> Value:
        """A scalar in every lane."""
        return self if self.lanes == lanes else Value(f"{type_name(self.element, lanes)}({self})", self.element, lanes)

    def to(self, element: Type, *, signed: bool = True) -> Value:
        """The same number as a float or an int32. Floats become integers by truncation."""
        if element is self.element:
            return self
        text = self.signed if signed and self.element is not BOOL else self.text
        if self.element is F32 and element is I32:
            text = f"i32({text})"
        return emit(f"{type_name(element, self.lanes)}({text})", element, self.lanes)

    def view(self, element: Type) -> Value:
        """The same 32 bits as another type."""
        if element is self.element:
            return self
        return emit(f"bitcast<{type_name(element, self.lanes)}>({self})", element, self.lanes)


Operand = Value | int | float
Index = Value | int


def emit(expression: str, element: Type, lanes: int = 1, *, pure: bool = True) -> Value:
    return Value(shader().let(expression, pure=pure), element, lanes)


def constant(number: float, element: Type) -> Value:
    if element is F32:
        return Value(f"({min(max(float(number), -_LARGEST), _LARGEST)!r}f)", F32)
    assert isinstance(number, int), f"{number} meets an integer"
    return Value(f"{number % 2**32}u", element)


def as_value(operand: Operand) -> Value:
    return operand if isinstance(operand, Value) else constant(operand, I32 if isinstance(operand, int) else F32)


def alike(*operands: Operand) -> list[Value]:
    """The operands, all with the type of the first value among them and the lanes of the widest."""
    values = [operand for operand in operands if isinstance(operand, Value)] or [as_value(operands[0])]
    lanes = max(value.lanes for value in values)
    return [(each if isinstance(each, Value) else constant(each, values[0].element)).spread(lanes) for each in operands]


def vector(items: Sequence[Operand]) -> Value:
    scalars = alike(*items)
    element = scalars[0].element
    return emit(f"{type_name(element, len(items))}({', '.join(map(str, scalars))})", element, len(items))


def call(function: str, *operands: Operand) -> Value:
    """One of WGSL's functions whose result has the type of its arguments."""
    values = alike(*operands)
    return emit(f"{function}({', '.join(map(str, values))})", values[0].element, values[0].lanes)


def select(condition: Value, if_true: Operand, if_false: Operand) -> Value:
    a, b = alike(if_true, if_false)
    lanes = max(a.lanes, condition.lanes)
    return emit(f"select({b.spread(lanes)}, {a.spread(lanes)}, {condition})", a.element, lanes)
