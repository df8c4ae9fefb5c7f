"""A strip of float weights by float32 activations, and the register tile that attention shares with it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ovenbird.backends.cpu.codegen.control import Variable, loop, tiles
from ovenbird.backends.cpu.codegen.maths import fma, isa
from ovenbird.backends.cpu.codegen.values import F32, Pointer, Value, constant
from ovenbird.backends.cpu.kernels.strips import PLANES, READ_AHEAD, Product, Strip
from ovenbird.backends.cpu.weights.blocks import Float


class Tile:
    """Float sums of a few rows, kept in registers. A row is `width` values, in as many vectors as that takes."""

    def __init__(self, rows: int, width: int) -> None:
        lanes = isa().lanes
        self._parts = [(start, min(lanes, width - start)) for start in range(0, width, lanes)]
        self._sums = [[Variable(constant(0, F32, size)) for _ in range(rows)] for _, size in self._parts]

    def add(self, factors: Sequence[Value], load: Callable[[int, int], Value]) -> None:
        """Add to each row its factor times the values that `load(start, lanes)` gives, one vector at a time."""
        for part, sums in zip(self._parts, self._sums, strict=True):
            shared = load(*part)
            for factor, total in zip(factors, sums, strict=True):
                total.value = fma(factor, shared, total.value)

    def store(self, rows: Sequence[Pointer]) -> None:
        for (start, _), sums in zip(self._parts, self._sums, strict=True):
            for row, total in zip(rows, sums, strict=True):
                (row + start).store(total.value)


@dataclass(frozen=True)
class FloatMatmul(Product):
    """The stride of `x` is the bytes between tokens."""

    encoding: Float

    def multiply(self, strip: Strip) -> None:
        for first, size in tiles(0, strip.tokens, isa().float_tiles):
            self._multiply_tile(strip, [first + row for row in range(size)])

    def _multiply_tile(self, strip: Strip, tokens: list[Value]) -> None:
        encoding, lanes = self.encoding, isa().lanes
        rows = [(strip.x + token * strip.x_stride).view(F32) for token in tokens]
        tile = Tile(len(tokens), PLANES * lanes)
        with loop(0, strip.blocks) as column:
            offset = column * (lanes * encoding.size)
            (strip.panel(column % PLANES) + offset + READ_AHEAD).prefetch()
            tile.add(
                [row[column] for row in rows],
                lambda start, _: encoding.widen(
                    (strip.panel(start // lanes) + offset).view(encoding.element).load(lanes)
                ),
            )
        tile.store([strip.out + token * strip.out_stride for token in tokens])
