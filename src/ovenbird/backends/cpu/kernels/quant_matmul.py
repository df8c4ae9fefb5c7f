"""A strip of quantised weights by quantised activations."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ovenbird.backends.cpu.codegen.control import loop, tiles, when
from ovenbird.backends.cpu.codegen.maths import fma, isa
from ovenbird.backends.cpu.codegen.values import F32, I32, Index, Pointer, Value, constant
from ovenbird.backends.cpu.isa.portable import Panel
from ovenbird.backends.cpu.kernels.activations import BLOCK_BYTES, ActivationBlock
from ovenbird.backends.cpu.kernels.strips import LINE, PLANES, READ_AHEAD, TOKEN_GROUP, Product, Strip
from ovenbird.backends.cpu.weights.bit_fields import QUADS
from ovenbird.backends.cpu.weights.blocks import RUN, PackedBlock, Quant

_MAX_GROUPS = 16
_PAIR = 2
# In vectors: a run's unpacked quads, a block's scales and minimums, and the sums.
_QUADS_AT, _SCALES_AT, _TOTALS_AT = 0, _PAIR * QUADS, _PAIR * QUADS + PLANES * 2 * _MAX_GROUPS
SCRATCH_BYTES = (_TOTALS_AT + PLANES * TOKEN_GROUP) * LINE


@dataclass(frozen=True)
class QuantMatmul(Product):
    """`x` is laid out as `activations` describes, and its stride is the bytes between a token's blocks."""

    quant: Quant

    def multiply(self, strip: Strip) -> None:
        _Emitter(self.quant, strip).emit()


class _Emitter:
    def __init__(self, quant: Quant, strip: Strip) -> None:
        self.quant, self.strip, self.lanes = quant, strip, isa().lanes
        self.runs = quant.values // RUN
        self.flipped = quant.largest is None and not isa().signed_weights
        self.offset = 128 if self.flipped else quant.offset
        self.has_minimum = False

    def emit(self) -> None:
        strip, tokens = self.strip, self.strip.tokens
        with loop(0, PLANES * tokens) as cell:
            self._vector(_TOTALS_AT + cell).store(constant(0, F32, self.lanes))
        with when(tokens.equals(1)), loop(0, strip.blocks) as block:
            self._one_token(block)
        with when(tokens > 1), loop(0, strip.blocks) as block:
            self._many_tokens(block)
        with loop(0, tokens) as token:
            for plane in range(PLANES):
                total = self._total(token, plane).load(self.lanes)
                (strip.out + token * strip.out_stride + plane * self.lanes).store(total)

    def _one_token(self, block: Value) -> None:
        """Memory is the limit: multiply straight from the packed words."""
        self._unpack_scales(block)
        with loop(0, self.runs) as run:
            x = self.strip.x + (block * self.runs + run) * self.strip.x_stride
            for first in range(0, PLANES, _PAIR):
                self._tile(
                    [self._quad_reader(block, first + panel, run) for panel in range(_PAIR)], first, run, x, 0, 1
                )

    def _many_tokens(self, block: Value) -> None:
        """Arithmetic is the limit: unpack each run once, and pass all the tokens over it."""
        strip = self.strip
        self._unpack_scales(block)
        with loop(0, self.runs) as run, loop(0, PLANES, _PAIR) as first:
            panels = [self._unpack(self._quad_reader(block, first + panel, run), panel) for panel in range(_PAIR)]
            x = strip.x + (block * self.runs + run) * strip.x_stride
            for token, size in tiles(0, strip.tokens, isa().token_tiles):
                self._tile(panels, first, run, x, token, size)

    def _tile(self, panels: Sequence[Panel], plane: Index, run: Value, x: Pointer, token: Index, size: int) -> None:
        """Add one run of a pair of panels to the totals of `size` tokens."""
        quant, lanes = self.quant, self.lanes
        blocks = [ActivationBlock(x + (token + row) * BLOCK_BYTES) for row in range(size)]
        cells = [(row, panel) for row in range(size) for panel in range(_PAIR)]
        sums: dict[tuple[int, int], Value] = {}
        for start in range(0, RUN, quant.group):
            columns, group = range(start, start + quant.group), run * (RUN // quant.group) + start // quant.group
            quads = range(columns.start // 4, columns.stop // 4)
            dots = isa().dots(panels, [block.integers for block in blocks], quads, quant.largest or 255)
            for row, panel in cells:
                scaling = self._scaling(plane + panel, group)
                dot, x_sum = dots[row][panel].to(F32), blocks[row].sum(columns)
                dot = fma(x_sum, -self.offset, dot) if self.offset else dot
                term = fma(dot, scaling.load(lanes), sums[row, panel]) if start else dot * scaling.load(lanes)
                sums[row, panel] = fma(-(scaling + lanes).load(lanes), x_sum, term) if self.has_minimum else term
        for row, panel in cells:
            total = self._total(token + row, plane + panel)
            total.store(fma(sums[row, panel], blocks[row].scale, total.load(lanes)))

    def _unpack_scales(self, block: Value) -> None:
        """Into the scratch memory, so that the loop over a block's runs need not be unrolled."""
        for plane in _planes(unrolled=self.runs == 1):
            packed = PackedBlock(self.quant, self._address(block, plane))
            scalings = [self.quant.scaling(packed, group) for group in range(self.quant.values // self.quant.group)]
            for group, (scale, minimum) in enumerate(scalings):
                self._scaling(plane, group).store(scale)
                if minimum is not None:
                    self.has_minimum = True
                    (self._scaling(plane, group) + self.lanes).store(minimum)

    def _quad_reader(self, block: Value, plane: Index, run: Value) -> Panel:
        quant, address = self.quant, self._address(block, plane)
        run_bytes = quant.size * self.lanes // self.runs
        for line in range(0, run_bytes, LINE):
            (address + run * run_bytes + line + READ_AHEAD).prefetch()
        decode = PackedBlock(quant, address).quad_reader(run)

        def read(index: int) -> Value:
            quad = isa().look_up(quant.table, decode(index)) if quant.table else decode(index)
            return quad ^ 0x80808080 if self.flipped else quad

        return read

    def _unpack(self, read: Panel, panel: int) -> Panel:
        places = [self._vector(_QUADS_AT + index * _PAIR + panel).view(I32) for index in range(QUADS)]
        for index, place in enumerate(places):
            place.store(read(index))
        return lambda index: places[index].load(self.lanes)

    def _address(self, block: Value, plane: Index) -> Pointer:
        return self.strip.panel(plane) + block * (self.quant.size * self.lanes)

    def _vector(self, index: Index) -> Pointer:
        return self.strip.scratch + index * self.lanes

    def _scaling(self, plane: Index, group: Index) -> Pointer:
        return self._vector(_SCALES_AT + (group * PLANES + plane) * 2)

    def _total(self, token: Index, plane: Index) -> Pointer:
        return self._vector(_TOTALS_AT + token * PLANES + plane)


def _planes(*, unrolled: bool) -> Iterator[Index]:
    if unrolled:
        yield from range(PLANES)
    else:
        with loop(0, PLANES) as plane:
            yield plane
