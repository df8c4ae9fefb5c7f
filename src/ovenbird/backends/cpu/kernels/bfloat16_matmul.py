"""Matmul for `precision="bf16"`: bfloat16 weights times activations that are rounded to that type.

One instruction multiplies two columns and adds them to a float32 sum, so the weights are packed in pairs.
"""

from dataclasses import dataclass

from ovenbird.backends.cpu.codegen.control import local_array, loop, tiles
from ovenbird.backends.cpu.codegen.values import Pointer, Value
from ovenbird.backends.cpu.isa.x86 import Avx512Bf16
from ovenbird.backends.cpu.kernels.float_matmul import FLOAT_TILE_TOKENS, Tile, next_strip_panel
from ovenbird.backends.cpu.kernels.strips import PLANES, Strip, StripMatmul
from ovenbird.backends.shared.language import F32, I8, I32, isa

_STRETCH = 16  # pairs of activations that are rounded at a time


@dataclass(frozen=True)
class Bfloat16Matmul(StripMatmul):
    """The matmul routine for bfloat16. The stride of `x` is the bytes between tokens. A block is a pair of columns."""

    def multiply(self, strip: Strip) -> None:
        rounded = local_array(I32, FLOAT_TILE_TOKENS * _STRETCH)
        for first, size in tiles(0, strip.tokens, range(FLOAT_TILE_TOKENS, 0, -1)):
            self._multiply_tile(strip, [first + row for row in range(size)], rounded)

    def _multiply_tile(self, strip: Strip, tokens: list[Value], rounded: Pointer) -> None:
        x86 = isa()
        assert isinstance(x86, Avx512Bf16)
        lanes = x86.lanes
        rows = [(strip.x + token * strip.x_stride).view(F32) for token in tokens]
        panels = [strip.panel(plane).view(I32) for plane in range(PLANES)]
        tile = Tile(len(tokens), PLANES * lanes, x86.add_pair_products)
        upcoming = next_strip_panel(strip, tokens[0], 4 * lanes).view(I32)

        def add(pair: Value, place: Value) -> None:
            for panel in panels:
                ((panel + pair * lanes).view(I8) + x86.read_ahead(len(tokens))).prefetch()
            if len(tokens) == FLOAT_TILE_TOKENS:
                (upcoming + pair * lanes).prefetch(level=2)
            factors = [rounded[index * _STRETCH + place].spread(lanes) for index in range(len(rows))]
            tile.add(factors, lambda start, _: (panels[start // lanes] + pair * lanes).load(lanes))

        for first, count in tiles(0, strip.blocks, (_STRETCH, 1)):
            for index, row in enumerate(rows):
                (rounded + index * _STRETCH).store(x86.to_pairs((row + 2 * first).load(2 * count)))
            with loop(0, count) as place:
                add(first + place, place)
        tile.store([strip.out + token * strip.out_stride for token in tokens])
