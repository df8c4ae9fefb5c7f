"""Quantised matmul: one strip of packed weights times a group of int8 activations.

With few tokens (decode) the limit is reading the weights, and with many (prefill) it is arithmetic. Both are served
by one register tile, two panels by a few tokens, which takes a run of 32 columns at a time:

    total[token, row] += scale[row] * (integer dot product) - minimum[row] * (sum of the activations)

For few tokens the tile reads the packed words directly. For many, each run is unpacked once and every tile of tokens
passes over it. The arithmetic is the same, so a token's bits do not depend on its companions.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ovenbird.backends.cpu.codegen.control import loop, tiles, when
from ovenbird.backends.cpu.codegen.maths import fma
from ovenbird.backends.cpu.codegen.values import Index, Pointer, Value, constant
from ovenbird.backends.cpu.isa.portable import Isa, Panel
from ovenbird.backends.cpu.kernels.activations import BLOCK_BYTES, BY_RUN, ActivationBlock, Rounding, unit_of
from ovenbird.backends.cpu.kernels.arguments import Rows
from ovenbird.backends.cpu.kernels.k_matmul import KEmitter
from ovenbird.backends.cpu.kernels.strips import LINE, PLANES, Strip, StripMatmul
from ovenbird.backends.cpu.kernels.super_blocks import BY_SUPER_BLOCK
from ovenbird.backends.cpu.packed import PackedBlock, packed_block, packed_size
from ovenbird.backends.shared.language import F32, I32, isa
from ovenbird.backends.shared.weights.bit_fields import QUADS
from ovenbird.backends.shared.weights.blocks import RUN, Quant
from ovenbird.backends.shared.weights.codebooks import CodebookQuant

_MAX_GROUPS = 16
_PAIR = 2
# In vectors: a run's unpacked quads, a block's scales and minimums, and the sums.
_QUADS_AT = 0
_SCALES_AT = _PAIR * QUADS
_TOTALS_AT = _SCALES_AT + PLANES * 2 * _MAX_GROUPS
SCRATCH_BYTES = (_TOTALS_AT + PLANES * Isa.token_group) * LINE  # no instruction set has a larger group


@dataclass(frozen=True)
class QuantMatmul(StripMatmul):
    """The matmul routine of a quant type. The stride of `x` is the bytes between a token's blocks."""

    quant: Quant

    def multiply(self, strip: Strip) -> None:
        emitter = KEmitter if rounding_for(self.quant, isa()) is BY_SUPER_BLOCK else _Emitter
        emitter(self.quant, strip).emit()


def rounding_for(quant: Quant, instructions: Isa) -> Rounding:
    """How the activations that meet these weights are quantised."""
    return BY_SUPER_BLOCK if quant.factors and instructions.has_k_matmul else BY_RUN


class _Emitter:
    def __init__(self, quant: Quant, strip: Strip) -> None:
        self.quant = quant
        self.strip = strip
        self.lanes = isa().lanes
        self.block_bytes = packed_size(quant) * self.lanes
        self.has_minimum = False

    def emit(self) -> None:
        strip = self.strip
        with loop(0, PLANES * strip.tokens) as cell:
            self._vector(_TOTALS_AT + cell).store(constant(0, F32, self.lanes))
        # Looking up a codebook is too slow, and too much code, to repeat for each number of tokens.
        few = 1 if isinstance(self.quant, CodebookQuant) else isa().few_tokens
        for size in range(1, few + 1):
            with when(strip.tokens.equals(size)), loop(0, strip.blocks) as block:
                self._few_tokens(block, size)
        with when(strip.tokens > few), loop(0, strip.blocks) as block:
            self._many_tokens(block)
        with loop(0, strip.tokens) as token:
            blocks = Rows(strip.x + token * BLOCK_BYTES, strip.x_stride)
            unit = unit_of(blocks, strip.blocks * self.quant.runs).load()
            for plane in range(PLANES):
                total = self._total(token, plane).load(self.lanes)
                (strip.out + token * strip.out_stride + plane * self.lanes).store(total * unit)

    def _few_tokens(self, block: Value, size: int) -> None:
        self._unpack_scales(block)
        with loop(0, self.quant.runs) as run:
            for first in _planes(_PAIR, unrolled=size <= 2):
                panels = [self._quad_reader(block, first + panel, run, size) for panel in range(_PAIR)]
                self._tile(panels, first, block, run, 0, size)

    def _many_tokens(self, block: Value) -> None:
        self._unpack_scales(block)
        with loop(0, self.quant.runs) as run, loop(0, PLANES, _PAIR) as first:
            packed = (self._quad_reader(block, first + panel, run, isa().token_group) for panel in range(_PAIR))
            panels = [self._unpack(read, panel) for panel, read in enumerate(packed)]
            for token, size in tiles(0, self.strip.tokens, isa().token_tiles):
                self._tile(panels, first, block, run, token, size)

    def _tile(self, panels: Sequence[Panel], plane: Index, block: Value, run: Value, token: Index, size: int) -> None:
        """Add one run of a pair of panels to the totals of `size` tokens."""
        quant = self.quant
        lanes = self.lanes
        packed = self._packed(block, plane)
        x = self.strip.x + (block * quant.runs + run) * self.strip.x_stride
        tokens = [ActivationBlock(x + (token + row) * BLOCK_BYTES) for row in range(size)]
        for start in range(0, RUN, quant.group):
            columns = range(start, start + quant.group)
            group = run * (RUN // quant.group) + start // quant.group
            scalings = [self._scaling(plane + panel, group) for panel in range(_PAIR)]
            scales: list[Value] = []
            for row, dots in enumerate(isa().scaled_dots(panels, tokens, columns, packed.largest, packed.offset)):
                scales = scales or [scaling.load(lanes) for scaling in scalings]  # once registers are free for them
                x_sum = tokens[row].sum(columns)
                for panel, dot in enumerate(dots):
                    place = self._total(token + row, plane + panel)
                    total = fma(dot, scales[panel], place.load(lanes))
                    if self.has_minimum:
                        total = fma(-(scalings[panel] + lanes).load(lanes), x_sum, total)
                    place.store(total)

    def _unpack_scales(self, block: Value) -> None:
        """Into the scratch memory, so that the loop over a block's runs need not be unrolled."""
        for plane in _planes(1, unrolled=self.quant.runs == 1):
            packed = self._packed(block, plane)
            scalings = [packed.scaling(group) for group in range(self.quant.values // self.quant.group)]
            for group, (scale, minimum) in enumerate(scalings):
                self._scaling(plane, group).store(scale)
                if minimum is not None:
                    self.has_minimum = True
                    (self._scaling(plane, group) + self.lanes).store(minimum)

    def _quad_reader(self, block: Value, plane: Index, run: Value, tokens: int) -> Panel:
        run_bytes = self.block_bytes // self.quant.runs
        for line in range(0, run_bytes, LINE):
            (self._address(block, plane) + run * run_bytes + line + isa().read_ahead(tokens)).prefetch()
        return self._packed(block, plane).quad_reader(run)

    def _unpack(self, read: Panel, panel: int) -> Panel:
        places = [self._vector(_QUADS_AT + index * _PAIR + panel).view(I32) for index in range(QUADS)]
        for index, place in enumerate(places):
            place.store(read(index))
        return lambda index: places[index].load(self.lanes)

    def _packed(self, block: Value, plane: Index) -> PackedBlock:
        return packed_block(self.quant, self._address(block, plane))

    def _address(self, block: Value, plane: Index) -> Pointer:
        return self.strip.panel(plane) + block * self.block_bytes

    def _vector(self, index: Index) -> Pointer:
        return self.strip.scratch + index * self.lanes

    def _scaling(self, plane: Index, group: Index) -> Pointer:
        return self._vector(_SCALES_AT + (group * PLANES + plane) * 2)

    def _total(self, token: Index, plane: Index) -> Pointer:
        return self._vector(_TOTALS_AT + token * PLANES + plane)


def _planes(step: int, *, unrolled: bool) -> Iterator[Index]:
    if unrolled:
        yield from range(0, PLANES, step)
    else:
        with loop(0, PLANES, step) as plane:
            yield plane
