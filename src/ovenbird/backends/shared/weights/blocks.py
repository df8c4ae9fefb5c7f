"""The vocabulary in which quant types are described, and how a kernel reads the fields of their blocks.

Each backend runs the descriptions on values of its own. So they may use only a block's methods, a value's
operators, `to` and `view`, and the instruction set's `from_half` and `gather`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

from ovenbird.backends.shared.language import F32, I8, I16, I32, Index, Type, Value, bits_of, isa
from ovenbird.backends.shared.weights import bit_fields

RUN = 32  # the weights that meet one block of activations
# An FP8 weight's bits, moved to these places of a float16, are its value over 256. Its one NaN reads as 480.
E4M3_IN_HALF = 0xBF80
Scaling = tuple[Value, Value | None]


@dataclass(frozen=True)
class Field:
    """An array in a block's struct. Those that hold the integers are `recoded` in memory; the rest are kept."""

    name: str
    element: Type
    count: int = 1
    recoded: bool = False

    @property
    def size(self) -> int:
        return bits_of(self.element) // 8 * self.count


class _Blocked:
    """A type whose blocks hold `values` weights in these `fields`."""

    values: int
    fields: tuple[Field, ...]

    @property
    def runs(self) -> int:
        return self.values // RUN

    @property
    def size(self) -> int:
        """Bytes in a block of the file."""
        return sum(each.size for each in self.fields)


@dataclass(frozen=True, eq=False)
class Quant(_Blocked):
    """A quant type: the fields of its blocks, and how to read weights from them.

    weight = scale * (table[integer] - offset) - minimum, with a scale and a minimum for each `group` weights.

    `quad(block, column)` gives the `bits`-bit integers of four columns, one in each byte. `scaling(block, index)`
    gives a group's scale and its minimum, if it has one. Integers of 8 bits are signed.

    A K type's scales and minimums are its block's `d` and `m` times small integers, which `factors` gives.
    """

    name: str
    values: int = field(repr=False)
    fields: tuple[Field, ...] = field(repr=False)
    bits: int = field(repr=False)
    quad: Callable[["Block", int], Value] = field(repr=False)
    scaling: Callable[["Block", int], Scaling] = field(repr=False)
    group: int = field(default=RUN, repr=False)
    offset: float = field(default=0, repr=False)
    table: tuple[int, ...] = field(default=(), repr=False)
    factors: Callable[["Block", int], Scaling] | None = field(default=None, repr=False)


class Block(ABC):
    """One block of a quant type, as a kernel reads it. Each backend has its own layout in memory."""

    @abstractmethod
    def __call__(self, name: str, index: Index = 0) -> Value:
        """One element of a field."""

    def half(self, name: str) -> Value:
        return isa().from_half(self(name))

    def bits(self, name: str, byte: int, shift: int, width: int, to: int = 0) -> Value:
        """From each of four bytes of a field of words, `width` bits at `shift`, moved to bit `to`."""
        return bit_fields.move_bits(self(name, byte // 4), shift, width, to)

    def bits_of_byte(self, name: str, byte: int, shift: int, width: int) -> Value:
        """`width` bits at `shift` of one byte of a field of words."""
        return self(name, byte // 4) >> byte % 4 * 8 + shift & (1 << width) - 1


@dataclass(frozen=True, eq=False)
class Float:
    """Weights that are floats already. `widen` turns a vector of them into float32."""

    name: str
    element: Type = field(repr=False)
    widen: Callable[[Value], Value] = field(repr=False)
    values: int = field(default=1, repr=False)  # in one element

    @property
    def size(self) -> int:
        return bits_of(self.element) // 8


@dataclass(frozen=True, eq=False)
class Fp8(_Blocked):
    """Blocks of `values` 8-bit floats, two to an element, after a float32 scale if they are `scaled`."""

    name: str
    values: int = field(repr=False)
    scaled: bool = field(default=True, repr=False)

    @cached_property
    def fields(self) -> tuple[Field, ...]:  # type: ignore[override]
        pairs = Field("pairs", I16, self.values // 2)
        return (Field("d", F32), pairs) if self.scaled else (pairs,)

    def scale(self, block: Block) -> Value:
        """For weights that were read as `E4M3_IN_HALF`."""
        return block("d") * 256.0 if self.scaled else 256.0

    def weight(self, block: Block, column: int) -> Value:
        pair = block("pairs", column // 2)
        top = pair if column % 2 else pair << 8
        return isa().from_half((top >> 1 & 0x3FFF | top & 0x8000) & E4M3_IN_HALF) * self.scale(block)


Encoding = Quant | Float | Fp8
FLOAT32 = Float("F32", F32, lambda x: x)
FLOAT16 = Float("F16", I16, lambda bits: isa().from_half(bits))
BFLOAT16 = Float("BF16", I16, lambda bits: (bits.to(I32, signed=False) << 16).view(F32))
BFLOAT16_PAIRS = Float("BF16 pairs", I32, lambda pairs: BFLOAT16.widen(pairs.view(I16)), values=2)
FLOAT8 = Float("F8_E4M3", I8, lambda bits: isa().from_half(bits.to(I16) << 7 & E4M3_IN_HALF) * 256.0)
FLOAT8_RUNS = Fp8("F8_E4M3 runs", RUN, scaled=False)
