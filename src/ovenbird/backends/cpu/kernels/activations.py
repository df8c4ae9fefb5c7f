"""Activations as the quantised matmuls read them: int8, with a scale for every 32.

The scale keeps the sum of each adjacent pair within 128, as well as each value. A pair times any two unsigned bytes
then fits in 16 bits, so AVX2 needs no sign trick for 8-bit weights and sums 5- and 6-bit ones without widening.
Blocks are stored column by column, so that the same block of successive tokens is adjacent.
"""

from ovenbird.backends.cpu.codegen.control import select
from ovenbird.backends.cpu.codegen.maths import fold_lanes, maximum, round_to_int
from ovenbird.backends.cpu.codegen.values import F32, I8, I32, Pointer, Value
from ovenbird.backends.cpu.weights.blocks import RUN

_SUMMED = (range(RUN), range(RUN // 2), range(RUN // 2, RUN))
BLOCK_BYTES = RUN + 4 * (1 + len(_SUMMED))


def block_stride(rows: Value) -> Value:
    """The bytes between one row's blocks. An odd count keeps them from falling in the same sets of the cache."""
    return (rows | 1) * BLOCK_BYTES


class ActivationBlock:
    """The integers, their scale, and the sums of all and of each half of them, for weights with an offset."""

    def __init__(self, address: Pointer) -> None:
        self.integers = address
        self._floats = (address + RUN).view(F32)

    @property
    def scale(self) -> Value:
        return self._floats[0]

    def sum(self, columns: range) -> Value:
        return self._floats[1 + _SUMMED.index(columns)]

    def store(self, x: Value) -> None:
        pairs = x + x.pick(lane ^ 1 for lane in range(RUN))
        # As integers, magnitudes keep their order and NaN is the largest, so damage reaches the result.
        largest = fold_lanes(maximum(abs(x).view(I32), abs(pairs).view(I32)), maximum).view(F32)
        scale = largest / 127.0  # rounding may add 1 to a pair
        integers = round_to_int(x * select(scale > 1e-37, 1.0 / scale, 0.0))
        low, high = (fold_lanes(integers.pick(half)) for half in _SUMMED[1:])
        self.integers.store(integers.to(I8))
        for index, number in enumerate([scale, low + high, low, high]):
            self._floats[index] = number.to(F32)
