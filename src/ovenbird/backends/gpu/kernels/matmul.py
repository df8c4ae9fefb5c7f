"""Matrix products. Weights are decoded as they are read, and multiplied in float32."""

from dataclasses import dataclass
from typing import NamedTuple

from ovenbird.backends.cpu.buffers import Buffer, fixed_lengths
from ovenbird.backends.cpu.codegen.values import F32, I32
from ovenbird.backends.cpu.kernels.kernel import Extent
from ovenbird.backends.cpu.lowering.context import extent_of
from ovenbird.backends.cpu.weights.blocks import RUN
from ovenbird.backends.gpu.batch_words import BatchWords, Sizes
from ovenbird.backends.gpu.kernels.indexing import EachOutput
from ovenbird.backends.gpu.kernels.kernel import Kernel
from ovenbird.backends.gpu.weights import STRIP, Part
from ovenbird.backends.gpu.wgsl.arrays import Array, Indices, Local, is_aligned, unravel
from ovenbird.backends.gpu.wgsl.control import Variable, barrier, loop, return_if, thread, when, workgroup
from ovenbird.backends.gpu.wgsl.maths import clamp, dot, minimum
from ovenbird.backends.gpu.wgsl.values import Index, Value, select, vector

_QUADS = RUN // 4
_MAX_SLICES = 8
_TILE_ROWS = 64
_TILE_TOKENS = 32
_SIDE = 8  # a tile's threads form a square


class Product(NamedTuple):
    """A part of a matrix, where its results go, and what is added to them on the way: a bias, or a residual."""

    part: Part
    out: Buffer
    addend: Buffer | None

    def store(self, token: Indices, row: Value, total: Value) -> None:
        with when(row < len(self.part.rows)):
            place = (*token, row + self.part.rows.start)
            Array(self.out)[place] = total + Array(self.addend)[place] if self.addend else total


@dataclass(frozen=True)
class _Matmul(Kernel):
    """A product with the rows of `x`, called tokens here, for batches in which their number is one of `counts`."""

    x: Buffer
    counts: range

    @property
    def extent(self) -> Extent:
        return extent_of(self.x.shape[:-1])

    @property
    def columns(self) -> int:
        return fixed_lengths(self.x.shape)[-1]

    def token(self, number: Value) -> Indices:
        return unravel(number, self.x.shape[:-1] or (1,))

    def activations(self, token: Indices, quad: Index) -> Value:
        """Four values of a token, with zeros beyond its end."""
        if self.columns % RUN == 0 and is_aligned(self.x, 4):
            return Array(self.x, F32, 4)[*token, quad]
        columns = quad * 4 + vector(range(4))
        inside = minimum(columns, self.columns - 1)
        return select(columns < self.columns, vector([Array(self.x)[*token, inside[lane]] for lane in range(4)]), 0.0)


@dataclass(frozen=True)
class MatVec(_Matmul):
    """For decoding, where reading the weights is all the cost. A workgroup takes one strip, for a few `tokens`.

    Its threads are the strip's rows times several slices of the columns, whose sums meet in workgroup memory.
    Matrices that share their input, such as Q, K and V, are one dispatch. With `ids`, each token has its own expert.
    """

    products: tuple[Product, ...]
    tokens: int = 1
    ids: Buffer | None = None

    @property
    def slices(self) -> int:
        return min(_MAX_SLICES, *(product.part.layout.units for product in self.products))

    @property
    def threads(self) -> int:
        return STRIP * self.slices

    @property
    def strips(self) -> int:
        return sum(product.part.strips for product in self.products)

    def workgroups(self, sizes: Sizes) -> int:
        count = sizes.length(self.extent)
        return -(-count // self.tokens) * self.strips if count in self.counts else 0

    def work(self, sizes: Sizes) -> int:
        return sizes.length(self.extent) * self.strips * STRIP * self.columns

    def run(self, batch: BatchWords) -> None:
        count = batch.length(self.extent)
        first = workgroup() // self.strips * self.tokens
        return_if(first >= count)
        # Beyond the batch's end the last token is computed again, and not stored.
        tokens = [self.token(minimum(first + number, count - 1)) for number in range(self.tokens)]
        sums = Local(self.tokens * self.threads, shared=True)
        strip = workgroup() % self.strips
        for product in self.products:
            part = product.part
            mine = (strip >= 0) & (strip < part.strips)
            expert: Index = 0
            if self.ids:
                expert = Array(self.ids, I32)[tokens[0]] - part.experts.start
                mine &= (expert >= 0) & (expert < len(part.experts))
            with when(mine):
                row = strip * STRIP + thread() % STRIP
                for number, total in enumerate(self._multiply(part, expert, row, tokens)):
                    sums[number * self.threads + thread()] = total
                barrier()
                for number, token in enumerate(tokens):
                    with when((thread() < STRIP) & (first + number < count)):
                        shares = [sums[number * self.threads + thread() + each * STRIP] for each in range(self.slices)]
                        product.store(token, row, sum(shares[1:], shares[0]))
            strip -= part.strips

    def _multiply(self, part: Part, expert: Index, row: Value, tokens: list[Indices]) -> list[Value]:
        """This thread's slice of a row, times each token."""
        layout = part.layout
        totals = [Variable(vector([0.0] * 4)) for _ in tokens]
        with loop(thread() // STRIP, layout.units, self.slices) as unit:
            sums = [total.value for total in totals]
            for run in range(layout.unit // RUN):
                for index, weights in enumerate(part.quads(expert, row, unit, run), run * _QUADS):
                    quad = unit * (layout.unit // 4) + index
                    sums = [x + weights * self.activations(token, quad) for x, token in zip(sums, tokens, strict=True)]
            for total, value in zip(totals, sums, strict=True):
                total.value = value
        return [dot(total.value, vector([1.0] * 4)) for total in totals]


@dataclass(frozen=True)
class TiledMatmul(_Matmul):
    """For prompts. A workgroup takes 64 rows by 32 tokens, and each of its threads 8 by 4 of those.

    It decodes 32 columns at a time into workgroup memory, so each weight is decoded once for the 32 tokens.
    With `routes`, a workgroup takes all the tokens of one expert.
    """

    product: Product
    routes: Buffer | None = None

    @property
    def threads(self) -> int:
        return _TILE_ROWS

    @property
    def row_tiles(self) -> int:
        return -(-len(self.product.part.rows) // _TILE_ROWS)

    def workgroups(self, sizes: Sizes) -> int:
        count = sizes.length(self.extent)
        tiles = len(self.product.part.experts) if self.routes else -(-count // _TILE_TOKENS)
        return tiles * self.row_tiles if count in self.counts else 0

    def work(self, sizes: Sizes) -> int:
        return sizes.length(self.extent) * len(self.product.part.rows) * self.columns

    def run(self, batch: BatchWords) -> None:
        tile = workgroup() // self.row_tiles
        own = [thread() // _SIDE + number for number in range(0, _TILE_TOKENS, _SIDE)]
        if not self.routes:
            count = batch.length(self.extent)
            return_if(tile * _TILE_TOKENS >= count)
            numbers = [tile * _TILE_TOKENS + each for each in own]
            self._tile(0, [(self.token(minimum(number, count - 1)), number < count) for number in numbers])
            return
        experts = self.product.part.experts
        return_if(tile >= len(experts))
        routes = Array(self.routes, I32)
        count = routes[tile + experts.start, 0]
        with loop(0, count, _TILE_TOKENS) as first:
            chosen = [routes[tile + experts.start, 1 + minimum(first + each, count - 1)] for each in own]
            self._tile(tile, [(self.token(n), first + each < count) for n, each in zip(chosen, own, strict=True)])

    def _tile(self, expert: Index, tokens: list[tuple[Indices, Value]]) -> None:
        """`tokens` are this thread's, each with whether it is real."""
        part = self.product.part
        runs = part.layout.unit // RUN
        pitch = _TILE_TOKENS + 1  # so that a token's quads fall in different banks
        weights = Local(_QUADS * _TILE_ROWS, F32, 4, shared=True)
        activations = Local(_QUADS * pitch, F32, 4, shared=True)
        first_row = workgroup() % self.row_tiles * _TILE_ROWS
        across = thread() % _SIDE
        down = thread() // _SIDE
        totals = [[Variable(0.0) for _ in range(_TILE_ROWS // _SIDE)] for _ in tokens]
        with loop(0, part.layout.units * runs) as run:
            row = minimum(first_row + thread(), len(part.rows) - 1)
            for known in range(runs):  # a type's description takes its columns as numbers
                with when((run % runs).equals(known)):
                    for index, decoded in enumerate(part.quads(expert, row, run // runs, known)):
                        weights[index * _TILE_ROWS + thread()] = decoded
            for number, (token, _) in enumerate(tokens):
                activations[across * pitch + down + number * _SIDE] = self.activations(token, run * _QUADS + across)
            barrier()
            with loop(0, _QUADS) as quad:
                rows = [weights[quad * _TILE_ROWS + across + each] for each in range(0, _TILE_ROWS, _SIDE)]
                for number, sums in enumerate(totals):
                    x = activations[quad * pitch + down + number * _SIDE]
                    for total, values in zip(sums, rows, strict=True):
                        total.value += dot(values, x)
            barrier()
        for (token, real), sums in zip(tokens, totals, strict=True):
            with when(real):
                for number, total in enumerate(sums):
                    self.product.store(token, first_row + across + number * _SIDE, total.value)


@dataclass(frozen=True)
class Route(Kernel):
    """Sorts tokens by expert. An expert's row of `routes` gets the number of its tokens, and then those tokens."""

    ids: Buffer
    counts: range
    routes: Buffer

    def workgroups(self, sizes: Sizes) -> int:
        return fixed_lengths(self.routes.shape)[0] if sizes.length(extent_of(self.ids.shape)) in self.counts else 0

    def run(self, batch: BatchWords) -> None:
        experts = fixed_lengths(self.routes.shape)[0]
        expert = workgroup()
        return_if(expert >= experts)
        count = batch.length(extent_of(self.ids.shape))
        routes = Array(self.routes, I32)
        found = Local(self.threads, I32, shared=True)

        def is_mine(token: Value) -> Value:
            return clamp(Array(self.ids, I32)[unravel(token, self.ids.shape)], 0, experts - 1).equals(expert)

        own = Variable(0)
        with loop(thread(), count, self.threads) as token:
            own.value += is_mine(token).to(I32)
        found[thread()] = own.value
        barrier()
        place = Variable(0)
        with loop(0, thread()) as earlier:
            place.value += found[earlier]
        with loop(thread(), count, self.threads) as token, when(is_mine(token)):
            place.value += 1
            routes[expert, place.value] = token
        with when(thread().equals(self.threads - 1)):
            routes[expert, 0] = place.value


@dataclass(frozen=True)
class PlainMatmul(EachOutput):
    """For a matrix that the graph computes, or a stack of matrices with tokens of their own. It has no tiles."""

    matrix: Buffer
    x: Buffer

    def work(self, sizes: Sizes) -> int:
        return sizes.length(self.extent) * fixed_lengths(self.x.shape)[-1]

    def compute(self, batch: BatchWords, index: Indices) -> None:
        total = Variable(0.0)
        with loop(0, fixed_lengths(self.x.shape)[-1]) as column:
            total.value += Array(self.matrix)[index[0], index[-1], column] * Array(self.x)[*index[:-1], column]
        Array(self.out)[index] = total.value
