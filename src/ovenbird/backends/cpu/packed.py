"""Quantised blocks as the matmul reads them: one row in each SIMD lane, with the integers recoded to unpack cheaply."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cache, reduce
from itertools import accumulate
from operator import or_

from ovenbird.backends.cpu.codegen.control import loop
from ovenbird.backends.cpu.codegen.values import Index, Pointer, Value, as_value, constant
from ovenbird.backends.cpu.isa.portable import Panel
from ovenbird.backends.shared.language import I16, I32, isa
from ovenbird.backends.shared.weights import bit_fields
from ovenbird.backends.shared.weights.blocks import RUN, Block, Encoding, Field, Quant, Scaling
from ovenbird.backends.shared.weights.codebooks import FACTOR_BITS, CodebookQuant, transpose_signs

_SIGN_BITS = 0x80808080


class InterleavedBlock(Block):
    """The same block of `lanes` rows, interleaved element by element, so that one load reads an element of each.

    With one lane, that is a block as the file has it.
    """

    def __init__(self, fields: Sequence[Field], address: Pointer, lanes: int) -> None:
        offsets = accumulate((each.size * lanes for each in fields), initial=0)
        self._places = {each.name: (offset, each.element) for each, offset in zip(fields, offsets, strict=False)}
        self._address = address
        self._lanes = lanes

    def at(self, name: str, index: Index = 0) -> Pointer:
        offset, element = self._places[name]
        return (self._address + offset).view(element) + index * self._lanes

    def __call__(self, name: str, index: Index = 0) -> Value:
        return self.at(name, index).load(self._lanes)


class PackedBlock(InterleavedBlock, ABC):
    """One block of each of a panel's rows, as the matmul reads it.

    weight = scale * (integer - offset) - minimum. No integer is above `largest`.
    """

    def __init__(self, quant: Quant, address: Pointer) -> None:
        super().__init__(self.fields_of(quant), address, isa().lanes)
        self.quant = quant
        # Most processors multiply only unsigned weights, so signed ones are moved up by 128.
        signed = quant.bits == 8 or min(quant.table, default=0) < 0
        self._raised = 128 if signed and not isa().signed_weights else 0
        self.offset = quant.offset + self._raised
        self.largest = max(quant.table) + self._raised if quant.table else (1 << quant.bits) - 1

    @staticmethod
    @abstractmethod
    def fields_of(quant: Quant) -> Sequence[Field]: ...

    @abstractmethod
    def fill(self, source: Block) -> None:
        """Pack a block that has the file's fields."""

    @abstractmethod
    def scaling(self, group: int) -> Scaling: ...

    @abstractmethod
    def _word(self, run: Value, index: int) -> Value:
        """One of the words that hold a run's integers, as `bit_fields` lays them out."""

    def quad_reader(self, run: Value) -> Panel:
        """A function from a quad's number in the run to its integers. Each word is loaded when first needed."""
        word = cache(lambda index: self._word(run, index))
        table = [entry + self._raised for entry in self.quant.table]

        def read(index: int) -> Value:
            quad = bit_fields.decode(word, self.quant.bits, index)
            return isa().look_up(table, quad) if table else quad

        return read


class _BitFieldBlock(PackedBlock):
    """The file's scales as they are, and its integers in `bit_fields`."""

    @staticmethod
    def fields_of(quant: Quant) -> Sequence[Field]:
        kept = [field for field in quant.fields if not field.recoded]
        return [*kept, Field("words", I32, quant.runs * quant.bits)]

    def fill(self, source: Block) -> None:
        quant = self.quant
        for field in self.fields_of(quant)[:-1]:
            with loop(0, field.count) as index:
                self.at(field.name, index).store(source(field.name, index))
        for run in range(quant.runs):
            quads = [quant.quad(source, column) for column in range(run * RUN, (run + 1) * RUN, 4)]
            if self._raised and not quant.table:
                quads = [quad ^ _SIGN_BITS for quad in quads]
            for word, value in enumerate(bit_fields.encode(quads, quant.bits), run * quant.bits):
                self.at("words", word).store(value)

    def scaling(self, group: int) -> Scaling:
        return self.quant.scaling(self, group)

    def _word(self, run: Value, index: int) -> Value:
        return self("words", run * self.quant.bits + index)


class _CodebookBlock(PackedBlock):
    """One layout for all the codebook types: each entry's low byte, its higher bits, and every sign spelled out."""

    quant: CodebookQuant

    @staticmethod
    def fields_of(quant: Quant) -> Sequence[Field]:
        assert isinstance(quant, CodebookQuant)
        book = quant.book
        return [
            Field("d", I16),
            Field("factors", I32, quant.values // quant.group * FACTOR_BITS // 32),
            Field("low", I32, quant.runs * book.run_entries // 4),
            Field("high", I32, quant.runs * book.run_entries * book.high_bits // 32),
            Field("signs", I32, quant.runs if book.signed else 0),
        ]

    def fill(self, source: Block) -> None:
        quant = self.quant
        book = self.quant.book
        self.at("d").store(book.half_scale(source))
        for field in self.fields_of(quant)[1:]:
            with loop(0, field.count) as index:
                self.at(field.name, index).store(constant(0, I32, isa().lanes))
        with loop(0, quant.runs) as run:
            entries, signs, factors = book.read(source, run)
            for first in range(0, len(entries), 4):
                low_bytes = [entry & 255 for entry in entries[first : first + 4]]
                self._put("low", run * book.run_entries + first, 8, low_bytes)
            self._put("factors", run * len(factors), FACTOR_BITS, factors)
            if book.high_bits:
                self._put("high", run * book.run_entries, book.high_bits, [entry >> 8 for entry in entries])
            if signs is not None:
                self.at("signs", run).store(transpose_signs(signs))

    def scaling(self, group: int) -> Scaling:
        factor = self._items("factors", group, FACTOR_BITS) & (1 << FACTOR_BITS) - 1
        return self.quant.book.scale(self("d"), factor), None

    def _word(self, run: Value, index: int) -> Value:
        book = self.quant.book
        entries = []
        for number in book.entries_of_word(index):
            entry = self("low", run * (book.run_entries // 4) + number // 4) >> number % 4 * 8 & 255
            if book.high_bits:
                high = self._items("high", run * book.run_entries, book.high_bits) >> number * book.high_bits
                entry |= (high & (1 << book.high_bits) - 1) << 8
            entries.append(entry)
        return book.word(entries, self("signs", run) if book.signed else None, index)

    def _items(self, name: str, first: Index, bits: int) -> Value:
        """The word of a field of `bits`-bit items that holds item `first`, shifted to put that item lowest."""
        return self(name, first * bits // 32) >> as_value(first * bits % 32).to(I32)

    def _put(self, name: str, first: Value, bits: int, items: Sequence[Value]) -> None:
        joined = reduce(or_, (item << number * bits for number, item in enumerate(items)))
        word = first * bits // 32
        self.at(name, word).store(self(name, word) | joined << (first * bits % 32).to(I32))


def _layout(quant: Quant) -> type[PackedBlock]:
    return _CodebookBlock if isinstance(quant, CodebookQuant) else _BitFieldBlock


def packed_block(quant: Quant, address: Pointer) -> PackedBlock:
    return _layout(quant)(quant, address)


def packed_size(encoding: Encoding) -> int:
    """The bytes of one row's packed block. Only TQ1_0 and some codebook types take more than in their file."""
    if isinstance(encoding, Quant):
        return sum(field.size for field in _layout(encoding).fields_of(encoding))
    return encoding.size
