"""What the kernel languages of cpu and gpu have in common. Code that uses no more than this runs in both.

A value of either has Python's operators, `to` and `view`. Its element is named by one of LLVM's scalar types.
"""

from contextvars import ContextVar
from typing import Any

from llvmlite import ir

Value = Any  # cpu's or gpu's
Index = Value | int

Type = Any  # an llvmlite type
BOOL, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
F16 = ir.HalfType()
F32 = ir.FloatType()
F64 = ir.DoubleType()
FLOAT_BITS = {F16: 16, F32: 32, F64: 64}

# The instruction set for which a kernel is being written. Both backends' have `from_half` and `gather`.
current_isa: ContextVar[Any] = ContextVar("isa")
isa = current_isa.get


def bits_of(element: Type) -> int:
    return FLOAT_BITS.get(element) or element.width
