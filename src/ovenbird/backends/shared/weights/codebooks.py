"""IQ1 to IQ3: vector quantisation, in which one index picks four or eight weights from a fixed codebook.

    weight = d * unit * (2 * factor + 1) * (the codebook's value, negated if its sign bit is set)

A codebook has at most eight magnitudes. So an entry is looked up as 4-bit codes, the sign becomes the fourth bit, and
from there on the weights unpack like those of any 4-bit type with a table.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, reduce
from operator import or_
from typing import NamedTuple

import numpy as np

from ovenbird.backends.shared.language import F32, I8, I16, I32, Index, Value, isa
from ovenbird.backends.shared.weights import bit_fields
from ovenbird.backends.shared.weights.blocks import RUN, Block, Field, Quant, Scaling
from ovenbird.formats.quants import codebook_values

FACTOR_BITS = 4


class Run(NamedTuple):
    """32 weights as a file has them. Bit i of `signs` is column i's, and there is a factor for each group."""

    entries: Sequence[Value]
    signs: Value | None
    factors: Sequence[Value]


@dataclass(frozen=True, eq=False)
class Codebook:
    """A table of short vectors of weights, which a type's blocks refer to by number.

    `levels` are the values that occur in it, in order, and `read` finds a run in a block of the file.
    """

    name: str
    levels: tuple[int, ...]
    unit: float
    run_entries: int
    index_bits: int
    read: Callable[[Block, Index], Run]
    half_scale: Callable[[Block], Value] = lambda block: block("d")

    @property
    def signed(self) -> bool:
        """IQ1 has its signs in the codebook."""
        return self.levels[0] > 0

    @property
    def high_bits(self) -> int:
        return self.index_bits - 8

    def scale(self, half_scale: Value, factor: Value) -> Value:
        return isa().from_half(half_scale) * self.unit * (2 * factor + 1).to(F32)

    def entries_of_word(self, index: int) -> range:
        each = self.run_entries // 4
        return range(index * each, (index + 1) * each)

    def word(self, entries: Sequence[Value], signs: Value | None, index: int) -> Value:
        """The 4-bit codes of a run's columns from 8 * `index`, from their entries and the `transpose_signs`."""
        found = (isa().gather(self.name, self._codes, entry) for entry in entries)
        codes = reduce(or_, (each << 4 * half for half, each in enumerate(found)))
        return codes if signs is None else codes | signs << 3 - index & 0x88888888

    @cached_property
    def _codes(self) -> bytes:
        """A word for each entry: four codes in its low nibbles, and the other four, if any, in its high ones."""
        values = codebook_values(self.name)
        if not self.signed:  # IQ1 moves a group up or down by an eighth. That bit is made the index's highest.
            values = np.concatenate([8 * values + 1, 8 * values - 1])
        codes = np.searchsorted(self.levels, values).astype(np.uint8)
        return (codes if codes.shape[1] == 4 else codes[:, :4] | codes[:, 4:] << 4).tobytes()


@dataclass(frozen=True, eq=False)
class CodebookQuant(Quant):
    """A quant type whose blocks hold entries of a codebook, as the IQ1, IQ2 and IQ3 types do."""

    book: Codebook = field(kw_only=True, repr=False)


def transpose_signs(signs: Value) -> Value:
    """Move column 8w + 4n + b's sign to bit 8b + 4n + w, so that one shift and one mask find those of word w."""
    for distance, mask in ((7, 0x00AA00AA), (14, 0x0000CCCC)):
        swapped = (signs ^ signs >> distance) & mask
        signs = signs ^ swapped ^ swapped << distance
    return signs


def _quant(name: str, fields: Sequence[Field], book: Codebook, group: int = RUN) -> CodebookQuant:
    def quad(block: Block, column: int) -> Value:
        entries, signs, _ = book.read(block, column // RUN)
        signs = None if signs is None else transpose_signs(signs)

        def word(index: int) -> Value:
            return book.word([entries[number] for number in book.entries_of_word(index)], signs, index)

        return bit_fields.decode(word, 4, column % RUN // 4)

    def scaling(block: Block, index: int) -> Scaling:
        run, part = divmod(index, RUN // group)
        return book.scale(book.half_scale(block), book.read(block, run).factors[part]), None

    levels = [*book.levels, *[0] * (8 - len(book.levels))]
    offset = max(levels)
    table = tuple(offset + sign * level for sign in (1, -1) for level in levels)
    return CodebookQuant(name, 256, tuple(fields), 4, quad, scaling, group, offset, table, book=book)


def _unsigned(block: Block, name: str, index: Index) -> Value:
    return block(name, index).to(I32, signed=False)


def _narrow(index: Index) -> Index:
    return index if isinstance(index, int) else index.to(I32)


def _split(word: Value, bits: int, count: int) -> list[Value]:
    return [word >> bits * index & (1 << bits) - 1 for index in range(count)]


def _bytes(block: Block, name: str, first: Index, words: int = 1) -> list[Value]:
    return [byte for word in range(words) for byte in _split(block(name, first + word), 8, 4)]


def _with_high(low_bytes: Sequence[Value], high: Value, bits: int) -> list[Value]:
    return [low | top << 8 for low, top in zip(low_bytes, _split(high, bits, len(low_bytes)), strict=True)]


def _with_parity(sevens: Sequence[Value]) -> Value:
    """Seven signs imply the eighth, as the number of negative values is even."""
    signs = reduce(or_, (seven << 8 * index for index, seven in enumerate(sevens)))
    parity = signs
    for distance in (4, 2, 1):
        parity ^= parity >> distance
    return signs | (parity & 0x01010101) << 7


def _read_iq1_s(block: Block, run: Index) -> Run:
    rest = _unsigned(block, "rest", run)
    entries = [entry | rest >> 15 << 11 for entry in _with_high(_bytes(block, "low", run), rest, 3)]
    return Run(entries, None, [rest >> 12 & 7])


def _read_iq1_m(block: Block, run: Index) -> Run:
    entries = _with_high(_bytes(block, "low", run), _unsigned(block, "high", run), 4)
    factors = _unsigned(block, "factors", run // 2) >> _narrow(run % 2 * 6)
    return Run(entries, None, _split(factors, 3, 2))


def _iq1_m_half_scale(block: Block) -> Value:
    """It is spread over the top nibbles of the four words of factors."""
    return reduce(or_, (block("factors", index) >> 12 << 4 * index for index in range(4)))


def _read_iq2_xxs(block: Block, run: Index) -> Run:
    rest = block("q", 2 * run + 1)
    return Run(_bytes(block, "q", 2 * run), _with_parity(_split(rest, 7, 4)), [rest >> 28])


def _read_iq2_xs(block: Block, run: Index) -> Run:
    words = [_unsigned(block, "q", 4 * run + index) for index in range(4)]
    signs = _with_parity([word >> 9 for word in words])
    return Run([word & 511 for word in words], signs, _split(_unsigned(block, "factors", run), 4, 2))


def _read_iq2_s(block: Block, run: Index) -> Run:
    entries = _with_high(_bytes(block, "low", run), _unsigned(block, "high", run), 2)
    return Run(entries, block("signs", run), _split(_unsigned(block, "factors", run), 4, 2))


def _read_iq3_xxs(block: Block, run: Index) -> Run:
    rest = block("rest", run)
    return Run(_bytes(block, "low", 2 * run, 2), _with_parity(_split(rest, 7, 4)), [rest >> 28])


def _read_iq3_s(block: Block, run: Index) -> Run:
    entries = _with_high(_bytes(block, "low", 2 * run, 2), _unsigned(block, "high", run), 1)
    return Run(entries, block("signs", run), [block("factors") >> _narrow(4 * run) & 15])


_D = Field("d", I16)
_SIGNS = Field("signs", I32, 8)
_IQ1 = (-9, -7, -1, 1, 7, 9)
_IQ2 = (8, 25, 43)

CODEBOOK_QUANTS = (
    _quant(
        "IQ1_S", (_D, Field("low", I32, 8), Field("rest", I16, 8)),
        Codebook("IQ1_S", _IQ1, 1 / 8, 4, 12, _read_iq1_s),
    ),
    _quant(
        "IQ1_M", (Field("low", I32, 8), Field("high", I16, 8), Field("factors", I16, 4)),
        Codebook("IQ1_S", _IQ1, 1 / 8, 4, 12, _read_iq1_m, _iq1_m_half_scale), group=16,
    ),
    _quant(
        "IQ2_XXS", (_D, Field("q", I32, 16)),
        Codebook("IQ2_XXS", _IQ2, 1 / 8, 4, 8, _read_iq2_xxs),
    ),
    _quant(
        "IQ2_XS", (_D, Field("q", I16, 32), Field("factors", I8, 8)),
        Codebook("IQ2_XS", _IQ2, 1 / 8, 4, 9, _read_iq2_xs), group=16,
    ),
    _quant(
        "IQ2_S", (_D, Field("low", I32, 8), _SIGNS, Field("high", I8, 8), Field("factors", I8, 8)),
        Codebook("IQ2_S", _IQ2, 1 / 8, 4, 10, _read_iq2_s), group=16,
    ),
    _quant(
        "IQ3_XXS", (_D, Field("low", I32, 16), Field("rest", I32, 8)),
        Codebook("IQ3_XXS", (4, 12, 20, 28, 36, 44, 52, 62), 1 / 4, 8, 8, _read_iq3_xxs),
    ),
    _quant(
        "IQ3_S", (_D, Field("low", I32, 16), Field("high", I8, 8), _SIGNS, Field("factors", I32)),
        Codebook("IQ3_S", tuple(range(1, 16, 2)), 1, 8, 9, _read_iq3_s),
    ),
)  # fmt: skip
