"""Kernels that share matmuls out, a strip at a time, to the routines of `strips`."""

from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import NamedTuple

from ovenbird.backends.cpu.codegen.control import Variable, call_address, loop, select
from ovenbird.backends.cpu.codegen.maths import ceil_div, clamp, maximum, minimum
from ovenbird.backends.cpu.codegen.values import Index, Pointer, Value, as_value
from ovenbird.backends.cpu.isa.portable import Isa
from ovenbird.backends.cpu.kernels import fp8_matmul, k_matmul, quant_matmul
from ovenbird.backends.cpu.kernels.activations import BY_RUN, Rounding
from ovenbird.backends.cpu.kernels.arguments import ByteRows, Code, FloatRows, Floats, Ints, Many, Rows
from ovenbird.backends.cpu.kernels.float_matmul import FLOAT_TILE_TOKENS
from ovenbird.backends.cpu.kernels.kernel import Call, Kernel
from ovenbird.backends.cpu.kernels.strips import LINE, PLANES
from ovenbird.backends.shared.buffers import Extent
from ovenbird.backends.shared.language import I32, I64, isa

_ROUTINE_SCRATCH_BYTES = max(quant_matmul.SCRATCH_BYTES, k_matmul.SCRATCH_BYTES, fp8_matmul.SCRATCH_BYTES)


class Matrix(NamedTuple):
    """A packed matrix as a kernel's argument, with its matmul routine and the rows that take its results."""

    routine: Code
    planes: ByteRows
    panel_bytes: Value
    blocks: Value
    strips: Value
    out: FloatRows

    def results(self, strip: Value, first: Value) -> Rows:
        """A strip's part of the result's rows, from row `first`."""
        return Rows(self.out.at(first) + strip * (PLANES * isa().lanes), self.out.stride)

    def multiply(self, strip: Value, x: Rows, tokens: Index, out: Rows, scratch: Pointer, expert: Index = 0) -> None:
        """One strip by the tokens that start at `x.first`."""
        weights = self.planes.first + (self.strips * expert + strip) * self.panel_bytes
        call_address(self.routine, weights, self.planes.stride, self.blocks, *x, tokens, *out, scratch)


@dataclass(frozen=True)
class _Matmuls(Kernel):
    """`count` matrices that all multiply the same activations, which are floats if they have no `rounding`."""

    extent: Extent
    rounding: Rounding | None
    count: int

    @property
    def scratch_bytes(self) -> int:
        return _ROUTINE_SCRATCH_BYTES

    def _strips(self, matrices: Many[Matrix]) -> Value:
        return reduce(add, (matrices[index].strips for index in range(self.count)))

    def _find_strip(self, matrices: Many[Matrix], strip: Value) -> tuple[Matrix, Value]:
        """The matrix that has the given one of all their strips, and the strip's number in it."""
        found = as_value(0)
        for _ in range(self.count - 1):
            strips = matrices[found].strips
            found = select(strip >= strips, found + 1, found)
            strip = select(strip >= strips, strip - strips, strip)
        return matrices[found], strip

    def _tokens_from(self, call: Call, x: Rows, first: Value) -> Rows:
        if self.rounding:
            return self.rounding.blocks_of(x.first, first, call.length(self.extent))
        return Rows(x.at(first), x.stride * 4)


@dataclass(frozen=True)
class MulMat(_Matmuls):
    """A matmul whose chunks are each one strip by one group of tokens."""

    def _tile_and_group(self) -> tuple[int, int]:
        """The tokens that the routines hold in registers, and the most that they take in one call."""
        if self.rounding is None:
            return FLOAT_TILE_TOKENS, isa().token_group
        if self.rounding is BY_RUN:
            return isa().token_tiles[0], isa().token_group
        return k_matmul.TILE_TOKENS, k_matmul.MAX_TOKENS

    def run(self, call: Call, x: FloatRows, matrices: Many[Matrix]) -> None:
        strips = self._strips(matrices)
        rows = call.length(self.extent)
        tile, group = self._tile_and_group()
        groups = ceil_div(rows, group)
        chunk = call.chunk_of(groups * strips)
        # A group's strips follow one another, so that its activations stay in the cache while the weights stream by.
        each = ceil_div(ceil_div(rows, groups), tile) * tile
        first = chunk // strips * each
        matrix, strip = self._find_strip(matrices, chunk % strips)
        tokens = clamp(rows - first, 0, each)
        matrix.multiply(strip, self._tokens_from(call, x, first), tokens, matrix.results(strip, first), call.scratch)


@dataclass(frozen=True)
class MulMatByExpert(_Matmuls):
    """A matmul of activations that are sorted by expert, in the groups that `Route` found. Its results are unsorted."""

    @property
    def scratch_bytes(self) -> int:
        return _ROUTINE_SCRATCH_BYTES + Isa.token_group * PLANES * LINE

    def run(self, call: Call, x: FloatRows, groups: Ints, pair_at: Ints, matrices: Many[Matrix]) -> None:
        strips = self._strips(matrices)
        chunk = call.chunk_of(groups[0].to(I64) * strips)
        expert, first, tokens = (groups[chunk // strips * 3 + word].to(I64) for word in (1, 2, 3))
        matrix, strip = self._find_strip(matrices, chunk % strips)
        width = PLANES * isa().lanes
        sorted_results = Rows(call.scratch + _ROUTINE_SCRATCH_BYTES // 4, width)

        def place_of(token: Value) -> Pointer:
            return matrix.results(strip, pair_at[first + token].to(I64)).first

        with loop(0, tokens) as token:
            for line in range(0, width, LINE // 4):
                (place_of(token) + line).prefetch(level=2)
        matrix.multiply(strip, self._tokens_from(call, x, first), tokens, sorted_results, call.scratch, expert)
        with loop(0, tokens) as token:
            place_of(token).store(sorted_results.at(token).load(width))


@dataclass(frozen=True)
class GatherQuantised(Kernel):
    """A gather of the rows that `ids` name, out of the quantised activations of `source_extent` rows."""

    extent: Extent
    source_extent: Extent
    rounding: Rounding
    columns: int

    def run(self, call: Call, x: Floats, ids: Ints, out: Floats) -> None:
        rounding = self.rounding
        first, end = call.share_of(self.extent, self.columns // 16)
        with loop(0, rounding.blocks(self.columns)) as block, loop(first, end) as row:
            source = rounding.blocks_of(x, ids[row].to(I64), call.length(self.source_extent))
            target = rounding.blocks_of(out, row, call.length(self.extent))
            target.at(block).store(source.at(block).load(rounding.block_bytes))


@dataclass(frozen=True)
class Route(Kernel):
    """A counting sort of the (token, choice) pairs by expert.

    It writes the pair at each sorted place, that pair's token, and the number of groups followed by each one's expert,
    first place and length. A group is as many of one expert's pairs as a matmul routine takes at once.
    """

    extent: Extent
    experts: int

    @property
    def scratch_bytes(self) -> int:
        return 8 * self.experts

    def run(self, call: Call, ids: Ints, chosen: Value, pair_at: Ints, token_at: Ints, groups: Ints) -> None:
        pairs = call.length(self.extent)
        call.chunk_of(1)
        counts = call.scratch.view(I64)

        def expert_of(pair: Value) -> Value:
            return minimum(maximum(ids[pair].to(I64), 0), self.experts - 1)

        with loop(0, self.experts) as expert:
            counts[expert] = 0
        with loop(0, pairs) as pair:
            counts[expert_of(pair)] += 1
        place = Variable(0)
        group = Variable(0)
        with loop(0, self.experts) as expert:
            end = place.value + counts[expert]
            counts[expert] = place.value
            with loop(place.value, end, isa().token_group) as first:
                for word, number in enumerate((expert, first, minimum(end - first, isa().token_group)), 1):
                    groups[group.value * 3 + word] = number.to(I32)
                group.value += 1
            place.value = end
        groups[0] = group.value.to(I32)
        with loop(0, pairs) as pair:
            at = counts[expert_of(pair)]
            counts[expert_of(pair)] = at + 1
            pair_at[at] = pair.to(I32)
            token_at[at] = (pair // chosen).to(I32)
