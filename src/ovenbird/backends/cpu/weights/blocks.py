"""The vocabulary in which quant types are described, and the two places where a block can be read."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from itertools import accumulate

from ovenbird.backends.cpu.codegen.maths import isa
from ovenbird.backends.cpu.codegen.values import F32, I16, I32, Pointer, Type, Value, bits_of, vector
from ovenbird.backends.cpu.weights import bit_fields

RUN = 32  # the weights that meet one block of activations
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


@dataclass(frozen=True, eq=False)
class Quant:
    """weight = scale * (table[integer] - offset) - minimum, with a scale and a minimum for each `group` weights.

    `quad(block, column)` gives the `bits`-bit integers of four columns, one in each byte. `scaling(block, index)`
    gives a group's scale and its minimum, if it has one. Integers of 8 bits are signed.
    """

    name: str
    values: int = field(repr=False)
    fields: tuple[Field, ...] = field(repr=False)
    bits: int = field(repr=False)
    quad: Callable[["Block", int], Value] = field(repr=False)
    scaling: Callable[["Block", int], Scaling] = field(repr=False)
    group: int = field(default=RUN, repr=False)
    offset: int = field(default=0, repr=False)
    table: tuple[int, ...] = field(default=(), repr=False)

    @property
    def largest(self) -> int | None:
        """The largest integer after the table, or None if they are signed."""
        if self.table:
            return max(self.table) if min(self.table) >= 0 else None
        return (1 << self.bits) - 1 if self.bits < 8 else None

    @property
    def size(self) -> int:
        """Bytes in a block, in the file and in memory alike."""
        return sum(each.size for each in self.fields)

    @cached_property
    def packed_fields(self) -> tuple[Field, ...]:
        words = Field("words", I32, self.values // RUN * self.bits)
        return (*(each for each in self.fields if not each.recoded), words)


class Block(ABC):
    """The same block of several rows, one row in each lane."""

    def __init__(self, fields: Sequence[Field]) -> None:
        offsets = accumulate((each.size for each in fields), initial=0)
        self._places = {each.name: (offset, each.element) for each, offset in zip(fields, offsets, strict=False)}

    def __call__(self, name: str, index: int = 0) -> Value:
        """One element of a field."""
        return self._load(*self._place(name, index))

    def half(self, name: str) -> Value:
        return isa().from_half(self(name))

    def bits(self, name: str, byte: int, shift: int, width: int, to: int = 0) -> Value:
        """From each of four bytes of a field of words, `width` bits at `shift`, moved to bit `to`."""
        return bit_fields.move_bits(self(name, byte // 4), shift, width, to)

    def bits_of_byte(self, name: str, byte: int, shift: int, width: int) -> Value:
        """`width` bits at `shift` of one byte of a field of words."""
        return self(name, byte // 4) >> byte % 4 * 8 + shift & (1 << width) - 1

    def _place(self, name: str, index: int) -> tuple[int, Type]:
        offset, element = self._places[name]
        return offset + index * bits_of(element) // 8, element

    @abstractmethod
    def _load(self, offset: int, element: Type) -> Value: ...


class FileBlock(Block):
    """Blocks as the file has them, each at its own address."""

    def __init__(self, quant: Quant, rows: Sequence[Pointer]) -> None:
        super().__init__(quant.fields)
        self._rows = rows

    def _load(self, offset: int, element: Type) -> Value:
        return vector([(row + offset).view(element).load() for row in self._rows])


class PackedBlock(Block):
    """Blocks interleaved element by element, so that one load reads an element of every row."""

    def __init__(self, quant: Quant, address: Pointer) -> None:
        super().__init__(quant.packed_fields)
        self._quant, self._address = quant, address

    def quad_reader(self, run: Value) -> Callable[[int], Value]:
        """A function from a quad's number in the run to its integers. Each word is loaded when first needed."""
        bits, lanes = self._quant.bits, isa().lanes
        words = self._pointer(*self._place("words", 0)) + run * (bits * lanes)
        return partial(bit_fields.decode, cache(lambda word: (words + word * lanes).load(lanes)), bits)

    def fill_from(self, source: Block) -> None:
        quant = self._quant
        for kept in quant.packed_fields[:-1]:
            for index in range(kept.count):
                self._pointer(*self._place(kept.name, index)).store(source(kept.name, index))
        for run in range(quant.values // RUN):
            quads = [quant.quad(source, column) for column in range(run * RUN, (run + 1) * RUN, 4)]
            for word, value in enumerate(bit_fields.encode(quads, quant.bits), run * quant.bits):
                self._pointer(*self._place("words", word)).store(value)

    def _pointer(self, offset: int, element: Type) -> Pointer:
        return (self._address + offset * isa().lanes).view(element)

    def _load(self, offset: int, element: Type) -> Value:
        return self._pointer(offset, element).load(isa().lanes)


@dataclass(frozen=True, eq=False)
class Float:
    """Weights that are floats already. `widen` turns a vector of them into float32."""

    name: str
    element: Type = field(repr=False)
    widen: Callable[[Value], Value] = field(repr=False)
    values = 1

    @property
    def size(self) -> int:
        return bits_of(self.element) // 8


Encoding = Quant | Float
FLOAT32 = Float("F32", F32, lambda x: x)
FLOAT16 = Float("F16", I16, lambda bits: isa().from_half(bits))
BFLOAT16 = Float("BF16", I16, lambda bits: (bits.to(I32, signed=False) << 16).view(F32))
