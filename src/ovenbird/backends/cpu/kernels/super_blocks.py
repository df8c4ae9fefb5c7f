"""Activations for the K types' matmul: int8, with one float scale for each super-block of 256 and a shift for each run.

    activation = scale * (integer << shift)

The matmul applies a shift with no multiplication, so a run that is much smaller than its neighbours keeps up to four
more bits for nothing. A run's step also keeps its dot product with any K type's group of weights within 16 bits.
"""

from collections.abc import Callable

from ovenbird.backends.cpu.codegen.control import loop, select
from ovenbird.backends.cpu.codegen.maths import fold_each, fold_lanes, maximum, round_to_int
from ovenbird.backends.cpu.codegen.values import Index, Pointer, Value, constant
from ovenbird.backends.cpu.kernels.activations import Rounding
from ovenbird.backends.cpu.kernels.arguments import Rows
from ovenbird.backends.shared.language import F32, I8, I16, I32
from ovenbird.backends.shared.weights.blocks import RUN

COLUMNS = 256
_HALF = RUN // 2
_MAX_SHIFT = 4
# The limits of sums of integers, less the 0.5 that rounding may add to each.
_MAX_HALF_MAGNITUDE = 32_767 // 32 - _HALF // 2  # Q6_K: 16 weights from -32 to 31
_MAX_RUN_OF_ONE_SIGN = 32_767 // 31 - RUN // 2  # Q5_K: 32 weights from 0 to 31
# Where the words that follow the integers start.
_RUN_SHIFTS = 0
_RUN_SUMS = 4
_HALF_SHIFTS = 8
_HALF_SUMS = 16
_SCALE = 24
_BYTES = 384  # whole cache lines


class SuperBlock:
    """256 quantised activations of one token. A *pair* is two adjacent groups, whose 16-bit values share a word."""

    def __init__(self, address: Pointer) -> None:
        self.integers = address
        self._words = (address + COLUMNS).view(I32)

    @property
    def scale(self) -> Value:
        return self._words.view(F32)[_SCALE]

    def shifts(self, pair: Index, group: int) -> Value:
        """Of a pair of groups of 32 or 16 columns."""
        return (self._words + (_RUN_SHIFTS if group == RUN else _HALF_SHIFTS))[pair]

    def run_sums(self, pair: Index) -> Value:
        """The shifted sums of a pair of runs, for weights with a minimum."""
        return (self._words + _RUN_SUMS)[pair]

    def half_sums(self, run: Index) -> Value:
        """The sum of a run's first half plus 65,536 times that of its second, for weights with an offset."""
        return (self._words + _HALF_SUMS)[run]

    def store(self, halves: list[Value]) -> None:
        """Quantise 16 vectors of 16 floats. Every other vector here has a lane for each of them."""
        needed = _smallest_steps(halves)
        scale = fold_lanes(needed.view(I32), maximum).view(F32) / float(1 << _MAX_SHIFT)
        shifts = constant(0, I32, len(halves))
        for shift in range(_MAX_SHIFT):
            shifts += (needed > scale * float(1 << shift)).to(I32, signed=False)
        per_step = select(scale > 1e-37, 1.0 / scale, 0.0) / (constant(1, I32) << shifts).to(F32)

        integers = [round_to_int(half * per_step[index]) for index, half in enumerate(halves)]
        for index, each in enumerate(integers):
            (self.integers + index * _HALF).store(each.to(I8))
        sums = fold_each(integers)
        firsts = sums.pick(range(0, len(halves), 2))
        seconds = sums.pick(range(1, len(halves), 2))
        run_shifts = shifts.pick(range(0, len(halves), 2))
        (self._words + _RUN_SHIFTS).view(I16).store(run_shifts.to(I16))
        (self._words + _RUN_SUMS).view(I16).store((firsts + seconds << run_shifts).to(I16))
        (self._words + _HALF_SHIFTS).view(I16).store(shifts.to(I16))
        (self._words + _HALF_SUMS).store(firsts + (seconds << 16))
        self._words.view(F32)[_SCALE] = scale


def _smallest_steps(halves: list[Value]) -> Value:
    """For each half, the smallest step that keeps its run's integers and their sums within their limits."""

    def other_half(x: Value) -> Value:
        return x.pick(lane ^ 1 for lane in range(len(halves)))

    def larger(a: Value, b: Value) -> Value:
        # As integers, magnitudes keep their order and NaN is the largest, so damage reaches the result.
        return maximum(abs(a).view(I32), abs(b).view(I32)).view(F32)

    peaks = fold_each(halves, larger)
    magnitudes = fold_each([abs(half) for half in halves])
    sums = fold_each(halves)
    of_one_sign = (magnitudes + other_half(magnitudes) + abs(sums + other_half(sums))) * 0.5
    steps = larger(peaks * (1 / 127), magnitudes * (1 / _MAX_HALF_MAGNITUDE))
    steps = larger(steps, of_one_sign * (1 / _MAX_RUN_OF_ONE_SIGN))
    return larger(steps, other_half(steps))


def _quantise_row(read: Callable[[Index, int], Value], columns: int, blocks: Rows, scratch: Pointer) -> None:
    with loop(0, columns // COLUMNS) as block:
        with loop(0, COLUMNS, RUN) as column:
            (scratch + column).store(read(block * COLUMNS + column, RUN))
        SuperBlock(blocks.at(block)).store([(scratch + first).load(_HALF) for first in range(0, COLUMNS, _HALF)])


BY_SUPER_BLOCK = Rounding(COLUMNS, _BYTES, _quantise_row)
