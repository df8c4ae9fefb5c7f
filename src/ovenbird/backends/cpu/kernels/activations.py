"""Activations as the quantised matmuls read them: int8, with a scale for every 32.

A block's scale is a 15-bit multiplier times a unit that the whole row shares. So AVX2 applies it with the integer
multiplication that it needs anyway to widen its sums, and the unit is applied once, to the finished result.

The scale keeps the sum of each adjacent pair within 128, as well as each value. A pair times any two unsigned bytes
then fits in 16 bits, so AVX2 needs no sign trick for 8-bit weights and sums 5- and 6-bit ones without widening.

Blocks are stored column by column, so that the same block of successive tokens is adjacent. One more block, after the
row's last, holds the unit.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from ovenbird.backends.cpu.codegen.control import Variable, loop, select
from ovenbird.backends.cpu.codegen.maths import fold_lanes, maximum, minimum, round_to_int
from ovenbird.backends.cpu.codegen.values import Index, Pointer, Value, constant
from ovenbird.backends.cpu.kernels.arguments import Rows
from ovenbird.backends.shared.language import F32, I8, I32
from ovenbird.backends.shared.weights.blocks import RUN

_SUMMED = (range(RUN), range(RUN // 2), range(RUN // 2, RUN))
_PAIRED_MULTIPLIER, _MULTIPLIER, _SUMS = range(3)  # the words that follow a block's integers
_MAX_MULTIPLIER = 2**15 - 1
BLOCK_BYTES = RUN + 4 * (_SUMS + len(_SUMMED))


@dataclass(frozen=True)
class Rounding:
    """A way to quantise activations: in blocks of `columns`, each of which takes `block_bytes`.

    `quantise_row(read, columns, blocks, scratch)` emits the code for one row.
    """

    columns: int
    block_bytes: int
    quantise_row: Callable[[Callable[[Index, int], Value], int, Rows, Pointer], None] = field(repr=False)

    def blocks_of(self, memory: Pointer, row: Index, rows: Value) -> Rows:
        """One row's blocks, out of `rows`. An odd count keeps them from falling in the same sets of the cache."""
        return Rows(memory.view(I8) + row * self.block_bytes, (rows | 1) * self.block_bytes)

    def blocks(self, columns: int) -> int:
        """In one row. Blocks of one run are followed by one for the row's unit."""
        return columns // self.columns + (self.columns == RUN)

    def size(self, rows: int, columns: int) -> int:
        return (rows | 1) * self.blocks(columns) * self.block_bytes


def quantiser_scratch_bytes(columns: int) -> int:
    return 4 * (columns + columns // RUN)


class ActivationBlock:
    """A run of one token: its integers, their multiplier, and the multiplied sums of all and of each half."""

    def __init__(self, address: Pointer) -> None:
        self.integers = address
        self._words = (address + RUN).view(F32)

    @property
    def multiplier(self) -> Value:
        return self._words[_MULTIPLIER]

    @property
    def paired_multiplier(self) -> Value:
        """The multiplier as an integer, in both halves of a word."""
        return self._words.view(I32)[_PAIRED_MULTIPLIER]

    def sum(self, columns: range) -> Value:
        return self._words[_SUMS + _SUMMED.index(columns)]

    def store(self, integers: Value, multiplier: Value) -> None:
        self.integers.store(integers.to(I8))
        self._words.view(I32)[_PAIRED_MULTIPLIER] = multiplier * 0x10001
        self._words[_MULTIPLIER] = multiplier.to(F32)
        low, high = (fold_lanes(integers.pick(half)) for half in _SUMMED[1:])
        for index, total in enumerate([low + high, low, high]):
            self._words[_SUMS + index] = (total * multiplier).to(F32)


def unit_of(blocks: Rows, runs: Index) -> Pointer:
    """Where the unit is, for a row of `runs` blocks."""
    return blocks.at(runs).view(F32)


def _quantise_row(read: Callable[[Index, int], Value], columns: int, blocks: Rows, scratch: Pointer) -> None:
    """One pass finds each block's peak and so the row's unit. A second rounds the values."""
    runs = columns // RUN
    peaks = (scratch + columns).view(I32)
    # As integers, magnitudes keep their order and NaN is the largest, so damage reaches the result.
    row_peak = Variable(constant(0, I32))
    with loop(0, runs) as run:
        x = read(run * RUN, RUN)
        (scratch + run * RUN).store(x)
        pairs = x + x.pick(lane ^ 1 for lane in range(RUN))
        peak = fold_lanes(maximum(abs(x).view(I32), abs(pairs).view(I32)), maximum)
        peaks[run] = peak
        row_peak.value = maximum(peak, row_peak.value)

    unit = row_peak.value.view(F32) / (127.0 * _MAX_MULTIPLIER)  # 127, as rounding may add 1 to a pair
    unit_of(blocks, runs).store(unit)
    per_unit = select(unit > 1e-37, 1.0 / unit, 0.0)
    with loop(0, runs) as run:
        needed = peaks[run].view(F32) * (per_unit / 127.0)
        multiplier = minimum(needed, _MAX_MULTIPLIER - 1.0).to(I32) + 1
        x = (scratch + run * RUN).load(RUN)
        ActivationBlock(blocks.at(run)).store(round_to_int(x * (per_unit / multiplier.to(F32))), multiplier)


BY_RUN = Rounding(RUN, BLOCK_BYTES, _quantise_row)
