"""Kernels that share matmuls out, a strip at a time, to the routines of `strips`."""

from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import NamedTuple

from ovenbird.backends.cpu.codegen.control import Variable, call_address, loop, select
from ovenbird.backends.cpu.codegen.maths import ceil_div, clamp, isa, maximum, minimum
from ovenbird.backends.cpu.codegen.values import I8, I32, I64, Index, Pointer, Value, as_value
from ovenbird.backends.cpu.kernels.activations import BLOCK_BYTES, block_stride
from ovenbird.backends.cpu.kernels.arguments import (
    ByteRows,
    Code,
    FloatRows,
    Ints,
    Many,
    Rows,
)
from ovenbird.backends.cpu.kernels.float_matmul import FLOAT_TILE_TOKENS
from ovenbird.backends.cpu.kernels.kernel import Call, Extent, Kernel
from ovenbird.backends.cpu.kernels.quant_matmul import SCRATCH_BYTES
from ovenbird.backends.cpu.kernels.strips import PLANES


class Matrix(NamedTuple):
    """A packed matrix as a kernel's argument, with its matmul routine and the rows that take its results."""

    routine: Code
    planes: ByteRows
    panel_bytes: Value
    blocks: Value
    strips: Value
    out: FloatRows

    def multiply(self, strip: Value, x: Rows, first: Value, tokens: Index, scratch: Pointer, expert: Index = 0) -> None:
        """One strip by the tokens that start at `x.first`, into the result's rows from `first`."""
        weights = self.planes.first + (self.strips * expert + strip) * self.panel_bytes
        out = self.out.at(first) + strip * (PLANES * isa().lanes)
        call_address(self.routine, weights, self.planes.stride, self.blocks, *x, tokens, out, self.out.stride, scratch)


@dataclass(frozen=True)
class _Matmuls(Kernel):
    """`count` matrices that all multiply the same activations."""

    extent: Extent
    quantised: bool
    count: int

    @property
    def scratch_bytes(self) -> int:
        return SCRATCH_BYTES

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
        if self.quantised:
            return Rows(x.first.view(I8) + first * BLOCK_BYTES, block_stride(call.length(self.extent)))
        return Rows(x.at(first), x.stride * 4)


@dataclass(frozen=True)
class MulMat(_Matmuls):
    def run(self, call: Call, x: FloatRows, matrices: Many[Matrix]) -> None:
        strips = self._strips(matrices)
        rows = call.length(self.extent)
        groups = ceil_div(rows, isa().token_group)
        chunk = call.chunk_of(groups * strips)
        # A group's strips follow one another, so that its activations stay in the cache while the weights stream by.
        tile = isa().token_tiles[0] if self.quantised else FLOAT_TILE_TOKENS
        each = ceil_div(ceil_div(rows, groups), tile) * tile
        first = chunk // strips * each
        matrix, strip = self._find_strip(matrices, chunk % strips)
        matrix.multiply(strip, self._tokens_from(call, x, first), first, clamp(rows - first, 0, each), call.scratch)


@dataclass(frozen=True)
class MulMatByExpert(_Matmuls):
    """The activations are sorted by expert, in the runs that `Route` found."""

    def run(self, call: Call, x: FloatRows, runs: Ints, matrices: Many[Matrix]) -> None:
        strips = self._strips(matrices)
        chunk = call.chunk_of(runs[0].to(I64) * strips)
        expert, first, tokens = (runs[chunk // strips * 3 + word].to(I64) for word in (1, 2, 3))
        matrix, strip = self._find_strip(matrices, chunk % strips)
        matrix.multiply(strip, self._tokens_from(call, x, first), first, tokens, call.scratch, expert)


@dataclass(frozen=True)
class Route(Kernel):
    """A counting sort of the (token, choice) pairs by expert.

    It writes the pair at each sorted place, that pair's token, the sorted place of each pair, and the number of runs
    followed by each one's expert, first place and length.
    """

    extent: Extent
    experts: int

    @property
    def scratch_bytes(self) -> int:
        return 8 * self.experts

    def run(
        self, call: Call, ids: Ints, chosen: Value, pair_at: Ints, token_at: Ints, place_of: Ints, runs: Ints
    ) -> None:
        pairs = call.length(self.extent)
        call.chunk_of(1)
        counts = call.scratch.view(I64)

        def expert_of(pair: Value) -> Value:
            return minimum(maximum(ids[pair].to(I64), 0), self.experts - 1)

        with loop(0, self.experts) as expert:
            counts[expert] = 0
        with loop(0, pairs) as pair:
            counts[expert_of(pair)] += 1
        place, run = Variable(0), Variable(0)
        with loop(0, self.experts) as expert:
            end = place.value + counts[expert]
            counts[expert] = place.value
            with loop(place.value, end, isa().token_group) as first:
                for word, number in enumerate((expert, first, minimum(end - first, isa().token_group)), 1):
                    runs[run.value * 3 + word] = number.to(I32)
                run.value += 1
            place.value = end
        runs[0] = run.value.to(I32)
        with loop(0, pairs) as pair:
            at = counts[expert_of(pair)]
            counts[expert_of(pair)] = at + 1
            pair_at[at], token_at[at], place_of[pair] = pair.to(I32), (pair // chosen).to(I32), at.to(I32)
