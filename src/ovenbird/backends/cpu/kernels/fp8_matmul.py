"""FP8 matmul: one strip of 8-bit floats times float32 activations. Their range is too wide for any integer product.

A weight becomes a float16 by a shift and a mask, and the processor widens that. Each run of 32 columns is summed by
itself and then scaled. A few tokens decode the weights as they go; for more, each run is decoded once and every tile
of tokens passes over it. The arithmetic is the same, so a token's bits do not depend on its companions.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ovenbird.backends.cpu.codegen.control import loop, tiles, when
from ovenbird.backends.cpu.codegen.values import Index, Pointer, Value, constant
from ovenbird.backends.cpu.isa.portable import Isa, shift_signed
from ovenbird.backends.cpu.kernels.float_matmul import FLOAT_TILE_TOKENS, Tile
from ovenbird.backends.cpu.kernels.strips import LINE, PLANES, Strip, StripMatmul
from ovenbird.backends.cpu.packed import InterleavedBlock
from ovenbird.backends.shared.language import F32, I8, isa
from ovenbird.backends.shared.weights.blocks import E4M3_IN_HALF, RUN, Fp8

_FEW_TOKENS = 4
_READ_AHEAD = 1024  # bytes. With less, as suits the integer kernels, decoding and waiting for memory take turns
_TOTALS_AT = RUN * PLANES  # in vectors, after a decoded run
SCRATCH_BYTES = (_TOTALS_AT + PLANES * Isa.token_group) * LINE

Quads = Callable[[Index, Value], Sequence[Value]]  # from a plane and a quad of the run to its four columns


@dataclass(frozen=True)
class Fp8Matmul(StripMatmul):
    """The matmul routine of an FP8 type. The stride of `x` is the bytes between tokens."""

    encoding: Fp8

    def multiply(self, strip: Strip) -> None:
        _Emitter(self.encoding, strip).emit()


class _Emitter:
    def __init__(self, encoding: Fp8, strip: Strip) -> None:
        self.encoding = encoding
        self.strip = strip
        self.lanes = isa().lanes

    def emit(self) -> None:
        strip = self.strip
        runs = strip.blocks * self.encoding.runs
        with loop(0, PLANES * strip.tokens) as cell:
            self._vector(_TOTALS_AT + cell).store(constant(0, F32, self.lanes))
        few = min(_FEW_TOKENS, isa().sum_registers // PLANES)
        for size in range(1, few + 1):
            with when(strip.tokens.equals(size)), loop(0, runs) as run:
                self._tile(self._decoder(run), run, 0, PLANES, 0, size)
        with when(strip.tokens > few), loop(0, runs) as run:
            self._many_tokens(run)
        with loop(0, strip.tokens) as token:
            (strip.out + token * strip.out_stride).store(self._total(token, 0).load(PLANES * self.lanes))

    def _many_tokens(self, run: Value) -> None:
        def place(plane: Index, column: Value) -> Pointer:
            return self._vector(column * PLANES + plane)

        def decoded(plane: Index, quad: Value) -> list[Value]:
            return [place(plane, 4 * quad + column).load(self.lanes) for column in range(4)]

        decode = self._decoder(run)
        with loop(0, RUN // 4) as quad:
            for plane in range(PLANES):
                for column, weights in enumerate(decode(plane, quad)):
                    place(plane, 4 * quad + column).store(weights)
        registers = isa().sum_registers
        tokens = min(FLOAT_TILE_TOKENS, registers // 2)
        for token, size in tiles(0, self.strip.tokens, (tokens, 2, 1)):
            planes = PLANES if size * PLANES <= registers else PLANES // 2
            with loop(0, PLANES, planes) as first:
                self._tile(decoded, run, first, planes, token, size)

    def _tile(self, quads: Quads, run: Value, plane: Index, planes: int, token: Index, size: int) -> None:
        """Add one run of some panels to the totals of `size` tokens."""
        lanes = self.lanes
        rows = [(self.strip.x + (token + row) * self.strip.x_stride).view(F32) + run * RUN for row in range(size)]
        tile = Tile(size, planes * lanes)

        def add(column: Value, weights: Sequence[Value]) -> None:
            tile.add([row[column] for row in rows], lambda start, _: weights[start // lanes])

        with loop(0, RUN // 4) as quad:
            panels = [quads(plane + panel, quad) for panel in range(planes)]
            for column, weights in enumerate(zip(*panels, strict=True)):
                add(4 * quad + column, weights)
        scales = [self.encoding.scale(self._block(run, plane + panel)) for panel in range(planes)]
        tile.add_to([self._total(token + row, plane) for row in range(size)], scales)

    def _decoder(self, run: Value) -> Quads:
        lanes = self.lanes

        def decode(plane: Index, quad: Value) -> list[Value]:
            place = self._block(run, plane).at("pairs", run % self.encoding.runs * (RUN // 2) + 2 * quad)
            (place.view(I8) + _READ_AHEAD).prefetch()
            pairs = place.load(2 * lanes)
            halves = [shift_signed(top, 1) & E4M3_IN_HALF for top in (pairs << 8, pairs)]
            return [isa().from_half(each.pick(range(at, at + lanes))) for at in (0, lanes) for each in halves]

        return decode

    def _block(self, run: Value, plane: Index) -> InterleavedBlock:
        encoding = self.encoding
        address = self.strip.panel(plane) + run // encoding.runs * (encoding.size * self.lanes)
        return InterleavedBlock(encoding.fields, address, self.lanes)

    def _vector(self, index: Index) -> Pointer:
        return self.strip.scratch + index * self.lanes

    def _total(self, token: Index, plane: Index) -> Pointer:
        return self._vector(_TOTALS_AT + token * PLANES + plane)
