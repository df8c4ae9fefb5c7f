"""The K types' matmul, whose sums stay in integers for a whole super-block of 256 columns.

A K type scales each group of weights by a small integer factor, and a whole block by two floats:

    total[token, row] += scale[token] * (d[row] * sum(factor * dot) - m[row] * sum(minimum factor * activations))

Multiplications are what a core runs out of. Each group's dot product fits in 16 bits, so two of them share a word and
one instruction applies both factors. A block of Q4_K then takes 75 multiplications, where `quant_matmul` takes 88, and
64 are the dot products themselves.

A register tile is a strip's four panels by up to three tokens. The first tile reads the packed words and leaves them
unpacked for the others. Integer sums are exact, so a token's bits do not depend on its tile.
"""

from collections.abc import Callable
from itertools import zip_longest
from typing import NamedTuple

from ovenbird.backends.cpu.codegen.control import Variable, loop, select, tiles, when
from ovenbird.backends.cpu.codegen.maths import fma, minimum
from ovenbird.backends.cpu.codegen.values import Index, Pointer, Value, constant
from ovenbird.backends.cpu.kernels.strips import LINE, PLANES, Strip
from ovenbird.backends.cpu.kernels.super_blocks import BY_SUPER_BLOCK, COLUMNS, SuperBlock
from ovenbird.backends.cpu.packed import PackedBlock, packed_block, packed_size
from ovenbird.backends.shared.language import F32, I16, I32, isa
from ovenbird.backends.shared.weights.bit_fields import QUADS
from ovenbird.backends.shared.weights.blocks import RUN, Quant

TILE_TOKENS = 3
MAX_TOKENS = 192  # in one call
_READ_AHEAD = 2048  # bytes in each plane. On Zen 5, one token is up to 12% slower with half of that
# The scratch memory, in rows of one vector for each plane: a block's quads, factors and floats, then the totals.
_QUADS_AT = 0
_FACTORS_AT = COLUMNS // 4
_MINIMUM_FACTORS_AT = _FACTORS_AT + 8
_D_AT = _MINIMUM_FACTORS_AT + 4
_M_AT = _D_AT + 1
_ZEROS_AT = _M_AT + 1
_TOTALS_AT = _ZEROS_AT + 1
SCRATCH_BYTES = (_TOTALS_AT + MAX_TOKENS) * PLANES * LINE

Quads = Callable[[int, Value, int], Value]  # from a plane, a run and a quad's number in it


class _Stream(NamedTuple):
    """Bytes to prefetch into one level of the cache."""

    start: Pointer
    size: int
    level: int

    def lines(self, part: Value, parts: int) -> list["_Stream"]:
        """The lines of one of its equal parts."""
        size = self.size // parts
        return [_Stream(self.start + part * size + line, LINE, self.level) for line in range(0, size, LINE)]


class KEmitter:
    """The writer of one K type's routine. The activations are laid out as `super_blocks` describes."""

    def __init__(self, quant: Quant, strip: Strip) -> None:
        self.quant = quant
        self.strip = strip
        self.lanes = isa().lanes
        self.block_bytes = packed_size(quant) * self.lanes
        self.integer_bytes = COLUMNS * quant.bits // 8 * self.lanes
        self.factor_bytes = self.block_bytes - self.integer_bytes  # which come first, with the floats
        self.pairs = COLUMNS // quant.group // 2
        self.has_minimum = False

    def emit(self) -> None:
        strip = self.strip
        self._vector(_ZEROS_AT, 0).store(constant(0, F32, PLANES * self.lanes))
        with loop(0, strip.blocks) as block:
            self._unpack_factors(block)
            for size in range(1, TILE_TOKENS + 1):
                with when(minimum(strip.tokens, TILE_TOKENS).equals(size)):
                    self._first_tile(block, size)
            with when(strip.tokens > TILE_TOKENS):
                for token, size in tiles(TILE_TOKENS, strip.tokens, range(TILE_TOKENS, 0, -1)):
                    self._later_tile(block, token, size)

    def _first_tile(self, block: Value, size: int) -> None:
        def read(plane: int, run: Value, index: int) -> Value:
            quad = self._packed(block, plane).quad_reader(run)(index)
            if size == TILE_TOKENS:
                self._vector(_QUADS_AT + run * QUADS + index, plane).view(I32).store(quad)
            return quad

        upcoming = [self._address(block, plane) + self.factor_bytes + _READ_AHEAD for plane in range(PLANES)]
        self._tile(read, block, 0, size, [_Stream(each, self.integer_bytes, 1) for each in upcoming])

    def _later_tile(self, block: Value, token: Value, size: int) -> None:
        def read(plane: int, run: Value, index: int) -> Value:
            return self._vector(_QUADS_AT + run * QUADS + index, plane).view(I32).load(self.lanes)

        # The tiles take turns to fetch a plane, or else the first tile of each block would wait for all of them.
        weights = _Stream(self._address(block + 2, token // TILE_TOKENS % PLANES), self.block_bytes, 2)
        # The activations of a wide matrix outgrow the second-level cache.
        later_tokens = self._activations(block, token + 2 * TILE_TOKENS)
        activations = _Stream(later_tokens, TILE_TOKENS * BY_SUPER_BLOCK.block_bytes, 1)
        self._tile(read, block, token, size, [weights, activations])

    def _tile(self, read: Quads, block: Value, first: Index, size: int, upcoming: list[_Stream]) -> None:
        """Add one block to the totals of `size` tokens, and meanwhile prefetch what is `upcoming`."""
        tokens = [SuperBlock(self._activations(block, first + row)) for row in range(size)]
        sums = [[Variable(constant(0, I32, self.lanes)) for _ in range(PLANES)] for _ in tokens]
        with loop(0, self.pairs) as pair:
            in_turns = zip_longest(*(stream.lines(pair, self.pairs) for stream in upcoming))
            dots = self._paired_dots(read, tokens, pair, [line for turn in in_turns for line in turn if line])
            for token, row, row_dots in zip(tokens, sums, dots, strict=True):
                shifts = token.shifts(pair, self.quant.group).spread(self.lanes).view(I16)
                for plane, (total, both) in enumerate(zip(row, row_dots, strict=True)):
                    factors = self._words(_FACTORS_AT + pair, plane).view(I16) << shifts
                    total.value = isa().add_half_products(total.value, both, factors.view(I32))
        self._add_to_totals(block, first, tokens, [[total.value for total in row] for row in sums])

    def _paired_dots(
        self, read: Quads, tokens: list[SuperBlock], pair: Value, lines: list[_Stream]
    ) -> list[list[Value]]:
        """The dot products [token][plane] of two adjacent groups, in the two halves of each lane."""
        quads = self.quant.group // 4
        first_run = pair * (2 * self.quant.group // RUN)
        dots = [[constant(0, I32, self.lanes)] * PLANES for _ in tokens]
        # The second group goes first, and is then shifted out of the way of the other.
        for step, quad in enumerate([*range(quads, 2 * quads), *range(quads)]):
            if quad == 0:
                dots = [[dot << 16 for dot in row] for row in dots]
            for line in lines[step * len(lines) // (2 * quads) : (step + 1) * len(lines) // (2 * quads)]:
                line.start.prefetch(line.level)
            fours = [isa().quad_at(token.integers + first_run * RUN, quad) for token in tokens]
            for plane in range(PLANES):
                weights = read(plane, first_run + quad // QUADS, quad % QUADS)
                for row, four in zip(dots, fours, strict=True):
                    row[plane] = isa().add_products(row[plane], weights, four)
        for token, row in zip(tokens, dots, strict=True):
            # A negative low half has borrowed from the high one. Adding 0x8000 pays that back, and the xor undoes it.
            correction = constant(0x8000, I32)
            if self.quant.offset:
                correction -= token.half_sums(pair) * int(self.quant.offset)
            row[:] = [dot + correction ^ 0x8000 for dot in row]
        return dots

    def _add_to_totals(self, block: Value, first: Index, tokens: list[SuperBlock], sums: list[list[Value]]) -> None:
        """The first block adds to zeros, and the last writes the results, so neither needs a pass of its own."""
        strip = self.strip
        minimums = self._minimums(tokens) if self.has_minimum else None
        for row, token in enumerate(tokens):
            totals = self._vector(_TOTALS_AT + first + row, 0)
            out = strip.out + (first + row) * strip.out_stride
            source = Pointer.at(select(block > 0, totals.address, self._vector(_ZEROS_AT, 0).address), F32)
            target = Pointer.at(select(block + 1 < strip.blocks, totals.address, out.address), F32)
            scale = token.scale
            for plane in range(PLANES):
                result = sums[row][plane].to(F32) * self._vector(_D_AT, plane).load(self.lanes)
                if minimums:
                    result = fma(-minimums[row][plane].to(F32), self._vector(_M_AT, plane).load(self.lanes), result)
                column = plane * self.lanes
                (target + column).store(fma(result, scale, (source + column).load(self.lanes)))

    def _minimums(self, tokens: list[SuperBlock]) -> list[list[Value]]:
        """The sums [token][plane] of each run's minimum factor times its activations."""
        sums = [[constant(0, I32, self.lanes)] * PLANES for _ in tokens]
        for pair in range(self.pairs):
            run_sums = [token.run_sums(pair).spread(self.lanes) for token in tokens]
            for plane in range(PLANES):
                factors = self._words(_MINIMUM_FACTORS_AT + pair, plane)
                for row, both in zip(sums, run_sums, strict=True):
                    row[plane] = isa().add_half_products(row[plane], factors, both)
        return sums

    def _unpack_factors(self, block: Value) -> None:
        assert self.quant.factors
        with loop(0, PLANES) as plane:
            # Memory is kept busy here too. For one token, a pause in prefetching costs up to 5%.
            for line in range(0, self.factor_bytes, LINE):
                (self._address(block, plane) + line + _READ_AHEAD).prefetch()
            packed = self._packed(block, plane)
            groups = [self.quant.factors(packed, group) for group in range(2 * self.pairs)]
            minimums = [each for _, each in groups if each is not None]
            d = packed.half("d")
            if minimums:
                self.has_minimum = True
                self._vector(_M_AT, plane).store(packed.half("m"))
            self._vector(_D_AT, plane).store(d)
            for start, factors in (_FACTORS_AT, [each for each, _ in groups]), (_MINIMUM_FACTORS_AT, minimums):
                for pair, (low, high) in enumerate(zip(factors[::2], factors[1::2], strict=True)):
                    self._vector(start + pair, plane).view(I32).store(low & 0xFFFF | high << 16)

    def _packed(self, block: Value, plane: Index) -> PackedBlock:
        return packed_block(self.quant, self._address(block, plane))

    def _address(self, block: Value, plane: Index) -> Pointer:
        return self.strip.panel(plane) + block * self.block_bytes

    def _activations(self, block: Value, token: Index) -> Pointer:
        return self.strip.x + block * self.strip.x_stride + token * BY_SUPER_BLOCK.block_bytes

    def _vector(self, row: Index, plane: Index) -> Pointer:
        return self.strip.scratch + (row * PLANES + plane) * self.lanes

    def _words(self, row: Index, plane: Index) -> Value:
        return self._vector(row, plane).view(I32).load(self.lanes)
