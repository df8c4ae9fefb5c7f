"""Scalars, vectors and pointers whose operators emit LLVM IR into the function being written."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from typing import Any

from llvmlite import ir

from ovenbird.backends.shared.language import BOOL, F32, FLOAT_BITS, I8, I32, I64, Type, bits_of

VOID = ir.VoidType()
ADDRESS = ir.PointerType()

current_builder: ContextVar[Any] = ContextVar("builder")
builder = current_builder.get


def type_of(element: Type, lanes: int | None) -> Type:
    return ir.VectorType(element, lanes) if lanes else element


def _arithmetic(integer: str, floating: str = "", *, swapped: bool = False) -> Callable[[Value, Operand], Value]:
    def operator(self: Value, other: Operand) -> Value:
        a, b = alike(other, self) if swapped else alike(self, other)
        return Value(getattr(builder(), floating if a.is_float else integer)(a.ir, b.ir))

    return operator


def _comparison(sign: str) -> Callable[[Value, Operand], Value]:
    def operator(self: Value, other: Operand) -> Value:
        a, b = alike(self, other)
        return Value((builder().fcmp_ordered if a.is_float else builder().icmp_signed)(sign, a.ir, b.ir))

    return operator


class Value:
    """A scalar or a vector. Numbers and scalars spread over the lanes of a vector that they meet.

    Integers are signed, except that `>>`, `//` and `%` take them as unsigned. Floats are never reordered or fused.
    """

    def __init__(self, value: Any) -> None:
        self.ir = value
        self.lanes: int = getattr(value.type, "count", 0)
        self.element: Type = value.type.element if self.lanes else value.type
        self.is_float = self.element in FLOAT_BITS

    __add__ = __radd__ = _arithmetic("add", "fadd")
    __mul__ = __rmul__ = _arithmetic("mul", "fmul")
    __sub__ = _arithmetic("sub", "fsub")
    __rsub__ = _arithmetic("sub", "fsub", swapped=True)
    __truediv__ = _arithmetic("", "fdiv")
    __rtruediv__ = _arithmetic("", "fdiv", swapped=True)
    __floordiv__ = _arithmetic("udiv")
    __rfloordiv__ = _arithmetic("udiv", swapped=True)
    __mod__ = _arithmetic("urem")
    __and__ = _arithmetic("and_")
    __or__ = _arithmetic("or_")
    __xor__ = _arithmetic("xor")
    __lshift__ = _arithmetic("shl")
    __rshift__ = _arithmetic("lshr")
    __lt__ = _comparison("<")
    __le__ = _comparison("<=")
    __gt__ = _comparison(">")
    __ge__ = _comparison(">=")
    equals = _comparison("==")
    differs = _comparison("!=")

    def __neg__(self) -> Value:
        return Value((builder().fneg if self.is_float else builder().neg)(self.ir))

    def __abs__(self) -> Value:
        return intrinsic("fabs", self) if self.is_float else intrinsic("abs", self, constant(0, BOOL))

    def __bool__(self) -> bool:
        raise TypeError("a kernel's value is not known yet: use `when` or `select`")

    def __getitem__(self, lane: int | Value) -> Value:
        return Value(builder().extract_element(self.ir, as_value(lane).ir))

    def pick(self, lanes: Iterable[int], other: Value | None = None) -> Value:
        """The given lanes of this vector followed by `other`."""
        mask = vector(list(lanes), I32)
        return Value(builder().shuffle_vector(self.ir, other.ir if other is not None else self.ir, mask.ir))

    def spread(self, lanes: int) -> Value:
        """A scalar in every lane."""
        if self.lanes or not lanes:
            return self
        return vector([self]).pick([0] * lanes)

    def to(self, element: Type, *, signed: bool = True) -> Value:
        """The same number in another type. Floats become integers by truncation."""
        if element == self.element:
            return self
        wider = bits_of(element) > bits_of(self.element)
        if self.is_float:
            cast = ("fpext" if wider else "fptrunc") if element in FLOAT_BITS else "fptosi"
        else:
            cast = "sitofp" if element in FLOAT_BITS else ("sext" if signed else "zext") if wider else "trunc"
        return Value(getattr(builder(), cast)(self.ir, type_of(element, self.lanes)))

    def view(self, element: Type) -> Value:
        """The same bits as another type."""
        lanes = max(self.lanes, 1) * bits_of(self.element) // bits_of(element)
        return Value(builder().bitcast(self.ir, type_of(element, lanes if self.lanes or lanes > 1 else None)))


Operand = Value | int | float
Index = Value | int


def constant(number: float, element: Type, lanes: int | None = None) -> Value:
    number = float(number) if element in FLOAT_BITS else number
    return Value(ir.Constant(type_of(element, lanes), [element(number)] * lanes if lanes else number))


def as_value(operand: Operand) -> Value:
    """Bare numbers are 64-bit integers or 32-bit floats."""
    return operand if isinstance(operand, Value) else constant(operand, I64 if isinstance(operand, int) else F32)


def vector(items: Sequence[Value] | Sequence[float], element: Type = None) -> Value:
    """A vector of scalars, or of numbers of type `element`."""
    if element is not None:
        return Value(ir.Constant(ir.VectorType(element, len(items)), [element(item) for item in items]))
    scalars = [as_value(item) for item in items]
    whole = ir.Constant(ir.VectorType(scalars[0].element, len(items)), ir.Undefined)
    for lane, scalar in enumerate(scalars):
        whole = builder().insert_element(whole, scalar.ir, I32(lane))
    return Value(whole)


def alike(*operands: Operand) -> list[Value]:
    """The operands, all with the type of the widest."""
    values = [operand for operand in operands if isinstance(operand, Value)] or [as_value(operands[0])]
    element = values[0].element
    lanes = max(value.lanes for value in values)
    return [each.spread(lanes) if isinstance(each, Value) else constant(each, element, lanes) for each in operands]


def call(name: str, result: Type, *arguments: Value | Pointer) -> Value:
    """Call a function that LLVM knows by name."""
    module = builder().module
    signature = ir.FunctionType(result, [argument.ir.type for argument in arguments])
    function = module.globals.get(name) or ir.Function(module, signature, name)
    return Value(builder().call(function, [argument.ir for argument in arguments]))


def intrinsic(name: str, first: Value, *others: Value) -> Value:
    """Call `llvm.<name>` in the form that returns the type of its first argument."""
    suffix = f"{f'v{first.lanes}' if first.lanes else ''}{'f' if first.is_float else 'i'}{bits_of(first.element)}"
    return call(f"llvm.{name}.{suffix}", first.ir.type, first, *others)


class Pointer:
    """An address and the type of what is there. Offsets count elements."""

    def __init__(self, address: Any, element: Type) -> None:
        self.ir = address
        self.element = element

    @classmethod
    def at(cls, address: Value, element: Type) -> Pointer:
        return cls(builder().inttoptr(address.ir, ADDRESS), element)

    @property
    def address(self) -> Value:
        return Value(builder().ptrtoint(self.ir, I64))

    def __add__(self, offset: Index) -> Pointer:
        if isinstance(offset, int) and offset == 0:
            return self
        return Pointer(builder().gep(self.ir, [as_value(offset).ir], source_etype=self.element), self.element)

    def __getitem__(self, offset: Index) -> Value:
        return (self + offset).load()

    def __setitem__(self, offset: Index, value: Operand) -> None:
        (self + offset).store(value)

    def view(self, element: Type) -> Pointer:
        return Pointer(self.ir, element)

    def load(self, lanes: int | None = None) -> Value:
        return Value(builder().load(self.ir, typ=type_of(self.element, lanes), align=1))

    def gather(self, lanes: int, stride: int) -> Value:
        """A vector of values that lie `stride` apart."""
        if stride == 1:
            return self.load(lanes)
        return vector([self[lane * stride] for lane in range(lanes)]) if stride else self.load().spread(lanes)

    def store(self, value: Operand) -> None:
        value = value if isinstance(value, Value) else constant(value, self.element)
        assert value.element == self.element, f"storing {value.element} through a pointer to {self.element}"
        builder().store(value.ir, self.ir, align=1)

    def store_past_caches(self, value: Value) -> None:
        """Write whole, aligned lines without reading them first. Another thread sees them only after a `fence`."""
        store = builder().store(value.ir, self.ir, align=64)
        store.set_metadata("nontemporal", builder().module.add_metadata([I32(1)]))

    def scatter(self, value: Value, stride: int) -> None:
        if stride == 1:
            return self.store(value)
        for lane in range(value.lanes):
            self[lane * stride] = value[lane]
        return None

    def prefetch(self, level: int = 1) -> None:
        """Start to read the line into that level of the cache. The address need not be valid."""
        call("llvm.prefetch.p0", VOID, self, constant(0, I32), constant(4 - level, I32), constant(1, I32))


def constant_array(name: str, data: bytes, element: Type) -> Pointer:
    """Read-only data that is compiled into the routine, once for each name."""
    module = builder().module
    if name not in module.globals:
        array = ir.GlobalVariable(module, ir.ArrayType(I8, len(data)), name)
        array.initializer = ir.Constant(array.value_type, bytearray(data))
        array.global_constant = True
        array.linkage = "private"
        array.align = 64
    return Pointer.at(Value(builder().ptrtoint(module.globals[name], I64)), element)
