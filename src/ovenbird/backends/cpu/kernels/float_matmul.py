"""Float matmul: one strip of weights times float32 activations, as a sum of outer products kept in registers.

Attention multiplies with the same register tile.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import product

from ovenbird.backends.cpu.codegen.control import Variable, loop, tiles
from ovenbird.backends.cpu.codegen.maths import fma
from ovenbird.backends.cpu.codegen.values import Operand, Pointer, Value, constant
from ovenbird.backends.cpu.kernels.strips import LINE, PLANES, Strip, StripMatmul
from ovenbird.backends.shared.language import F32, I8, isa
from ovenbird.backends.shared.weights.blocks import Float

FLOAT_TILE_TOKENS = 6


class Tile:
    """A register tile: the float sums of a few rows. A row is `width` values, in as many vectors as that takes."""

    def __init__(self, rows: int, width: int, multiply_add: Callable[[Value, Value, Value], Value] = fma) -> None:
        lanes = isa().lanes
        self._multiply_add = multiply_add
        self._parts = [(start, min(lanes, width - start)) for start in range(0, width, lanes)]
        self._sums = [[Variable(constant(0, F32, size)) for _ in range(rows)] for _, size in self._parts]

    def add(self, factors: Sequence[Value], load: Callable[[int, int], Value]) -> None:
        """Add to each row its factor times the values that `load(start, lanes)` gives."""
        cells = list(product(range(len(self._parts)), range(len(factors))))
        if len(factors) > len(self._parts):  # the shorter side waits in registers while the longer one passes
            cells.sort(key=lambda cell: cell[1])
        shared = cache(lambda part: load(*self._parts[part]))
        for part, row in cells:
            total = self._sums[part][row]
            total.value = self._multiply_add(factors[row], shared(part), total.value)

    def store(self, rows: Sequence[Pointer]) -> None:
        for (start, _), sums in zip(self._parts, self._sums, strict=True):
            for row, total in zip(rows, sums, strict=True):
                (row + start).store(total.value)

    def add_to(self, rows: Sequence[Pointer], scales: Sequence[Operand]) -> None:
        """Add the sums to what these rows hold, each vector of a row times its scale."""
        for (start, size), sums, scale in zip(self._parts, self._sums, scales, strict=True):
            for row, total in zip(rows, sums, strict=True):
                (row + start).store(fma(total.value, scale, (row + start).load(size)))


def next_strip_panel(strip: Strip, first_token: Value, block_bytes: int) -> Pointer:
    """What the tile from `first_token` should prefetch. Otherwise a strip's first tile would wait for all of it."""
    return strip.panel(first_token // FLOAT_TILE_TOKENS % PLANES) + strip.blocks * block_bytes


@dataclass(frozen=True)
class FloatMatmul(StripMatmul):
    """The matmul routine of a float type. The stride of `x` is the bytes between tokens."""

    encoding: Float

    def multiply(self, strip: Strip) -> None:
        registers = isa().sum_registers
        for first, size in tiles(0, strip.tokens, range(min(FLOAT_TILE_TOKENS, registers // 2), 0, -1)):
            # Half as many planes, if need be, so that a weight is widened once for as many tokens as possible.
            planes = PLANES if size * PLANES <= registers else PLANES // 2
            with loop(0, PLANES, planes) as plane:
                self._multiply_tile(strip, plane, planes, [first + row for row in range(size)])

    def _multiply_tile(self, strip: Strip, first_plane: Value, planes: int, tokens: list[Value]) -> None:
        encoding = self.encoding
        lanes = isa().lanes
        rows = [(strip.x + token * strip.x_stride).view(F32) for token in tokens]
        panels = [strip.panel(first_plane + plane).view(encoding.element) for plane in range(planes)]
        tile = Tile(len(tokens), planes * lanes)

        def add(column: Value) -> None:
            tile.add(
                [row[column] for row in rows],
                lambda start, _: encoding.widen((panels[start // lanes] + column * lanes).load(lanes)),
            )

        upcoming = next_strip_panel(strip, tokens[0], lanes * encoding.size).view(encoding.element)
        line_columns = LINE // (lanes * encoding.size)
        for first, count in tiles(0, strip.blocks, (line_columns, 1)):
            for panel in panels:
                ((panel + first * lanes).view(I8) + isa().read_ahead(len(tokens))).prefetch()
            if len(tokens) == FLOAT_TILE_TOKENS:
                (upcoming + first * lanes).prefetch(level=2)
            for column in range(count):
                add(first + column)
        tile.store([strip.out + token * strip.out_stride + first_plane * lanes for token in tokens])
