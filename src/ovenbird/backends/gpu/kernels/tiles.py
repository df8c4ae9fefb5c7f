"""Matrix products for prompts, where each weight is decoded once for a whole tile of tokens."""

from dataclasses import dataclass
from functools import reduce
from typing import ClassVar, NamedTuple

from ovenbird.backends.gpu.batch_words import BatchWords, Sizes
from ovenbird.backends.gpu.kernels.kernel import ForEach, Kernel
from ovenbird.backends.gpu.kernels.matmul import QUADS, Matmul, Product, read_activations
from ovenbird.backends.gpu.wgsl.arrays import Array, Indices, Local, unravel
from ovenbird.backends.gpu.wgsl.control import Variable, barrier, loop, return_if, thread, when, workgroup
from ovenbird.backends.gpu.wgsl.maths import clamp, dot, maximum, minimum
from ovenbird.backends.gpu.wgsl.values import Index, Value, call, emit, vector
from ovenbird.backends.shared.buffers import Buffer, Extent, extent_of, fixed_lengths
from ovenbird.backends.shared.language import F32, I32
from ovenbird.backends.shared.weights.blocks import RUN, Quant
from ovenbird.graph.node import Shape

ROUNDED_RUN_WORDS = 12
_ROWS = 64
_ACROSS = 8  # the threads that share a token, and the rows that each of them takes


class Tile(NamedTuple):
    """The work of a workgroup of `threads`: 64 rows by so many `tokens`, as floats or as `packed` 8-bit integers."""

    threads: int = 64
    tokens: int = 32
    packed: bool = False


@dataclass(frozen=True)
class TiledMatmul(Matmul):
    """A workgroup takes a tile, and each of its threads 8 rows by a few tokens, whose sums stay in registers.

    For each run of 32 columns, the threads first put the tile's weights and activations in workgroup memory, as
    vectors of four words, and then multiply them. With `routes`, a workgroup takes all the tokens of one expert.
    """

    vectors: ClassVar[int] = QUADS  # for a run of one row or token

    product: Product
    tile: Tile
    routes: Buffer | None = None

    @property
    def threads(self) -> int:
        return self.tile.threads

    @property
    def row_tiles(self) -> int:
        return -(-len(self.product.part.rows) // _ROWS)

    def workgroups(self, sizes: Sizes) -> int:
        count = sizes.length(self.extent)
        tiles = len(self.product.part.experts) if self.routes else -(-count // self.tile.tokens)
        return tiles * self.row_tiles if count in self.counts else 0

    def work(self, sizes: Sizes) -> int:
        return sizes.length(self.extent) * len(self.product.part.rows) * self.product.part.layout.columns

    def run(self, batch: BatchWords) -> None:
        number = workgroup() // self.row_tiles
        if not self.routes:
            count = batch.length(self.extent)
            return_if(number * self.tile.tokens >= count)
            places = [number * self.tile.tokens + each for each in self._own_tokens()]
            self._compute(0, [(self.token(minimum(place, count - 1)), place < count) for place in places])
            return
        experts = self.product.part.experts
        return_if(number >= len(experts))
        routes = Array(self.routes, I32)
        count = routes[number + experts.start, 0]
        with loop(0, count, self.tile.tokens) as first:
            places = [first + each for each in self._own_tokens()]
            tokens = [self.token(routes[number + experts.start, 1 + minimum(place, count - 1)]) for place in places]
            self._compute(number, [(token, place < count) for token, place in zip(tokens, places, strict=True)])

    def weight_vectors(self, expert: Index, row: Value, unit: Value, run: int) -> list[Value]:
        return [quad.view(I32) for quad in self.product.part.floats(expert, row, unit, run)]

    def token_vector(self, token: Indices, index: Value) -> Value:
        return read_activations(self.x, token, index).view(I32)

    def multiply(self, weights: "_Staged", activations: "_Staged", totals: list[list[Variable]]) -> None:
        """Add one run's products to `totals` [this thread's token][this thread's row]."""
        with loop(0, QUADS) as quad:
            rows = weights.own(quad)
            for x, sums in zip(activations.own(quad), totals, strict=True):
                for total, row in zip(sums, rows, strict=True):
                    total.value += dot(row.view(F32), x.view(F32))

    def _own_tokens(self) -> list[Value]:
        return [thread() // _ACROSS + each for each in range(0, self.tile.tokens, self.threads // _ACROSS)]

    def _compute(self, expert: Index, tokens: list[tuple[Indices, Value]]) -> None:
        """`tokens` are this thread's, each with whether it is real."""
        part = self.product.part
        runs = part.layout.unit // RUN
        first_row = workgroup() % self.row_tiles * _ROWS
        across = thread() % _ACROSS
        weights = _Staged(self.vectors, _ROWS, [across + each for each in range(0, _ROWS, _ACROSS)])
        activations = _Staged(self.vectors, self.tile.tokens, self._own_tokens())
        totals = [[Variable(0.0) for _ in weights.places] for _ in tokens]
        with loop(0, part.layout.units * runs) as run:
            row = minimum(first_row + thread(), len(part.rows) - 1)
            for known in range(runs):  # a type's description takes its columns as numbers
                with when((run % runs).equals(known) & (thread() < _ROWS)):
                    for index, words in enumerate(self.weight_vectors(expert, row, run // runs, known)):
                        weights.put(index, thread(), words)
            with when(across < self.vectors):
                for place, (token, _) in zip(activations.places, tokens, strict=True):
                    activations.put(across, place, self.token_vector(token, run * self.vectors + across))
            barrier()
            self.multiply(weights, activations, totals)
            barrier()
        for (token, real), sums in zip(tokens, totals, strict=True):
            with when(real):
                for place, total in zip(weights.places, sums, strict=True):
                    self.product.store(token, first_row + place, total.value)


class _Staged:
    """One run of a tile's rows or tokens in workgroup memory. Those at `places` are this thread's."""

    def __init__(self, vectors: int, count: int, places: list[Value]) -> None:
        self.places = places
        self._pitch = count + 1  # so that one token's vectors fall in different banks
        self._memory = Local(vectors * self._pitch, I32, 4, shared=True)

    def put(self, index: Index, place: Value, words: Value) -> None:
        self._memory[index * self._pitch + place] = words

    def own(self, index: Index) -> list[Value]:
        return [self._memory[index * self._pitch + place] for place in self.places]


@dataclass(frozen=True)
class PackedMatmul(TiledMatmul):
    """Multiplies a quantised matrix's own integers by those of `RoundRuns`, four in one instruction.

    A run is two vectors of bytes, and one of floats: for each half of the run, its scale and what is added to it.
    """

    vectors: ClassVar[int] = ROUNDED_RUN_WORDS // 4

    def weight_vectors(self, expert: Index, row: Value, unit: Value, run: int) -> list[Value]:
        quads = self.product.part.integers(expert, row, unit, run)
        words = [quad.bytes for quad in quads]
        floats = vector([quads[0].scale, quads[4].scale, quads[0].base, quads[4].base])
        return [vector(words[:4]), vector(words[4:]), floats.view(I32)]

    def token_vector(self, token: Indices, index: Value) -> Value:
        return Array(self.x, I32, 4)[*token, index]

    def multiply(self, weights: _Staged, activations: _Staged, totals: list[list[Variable]]) -> None:
        encoding = self.product.part.layout.encoding
        assert isinstance(encoding, Quant)
        rows = list(zip(*map(weights.own, range(self.vectors)), strict=True))
        for *x, x_floats, sums in zip(*map(activations.own, range(self.vectors)), totals, strict=True):
            x_floats = x_floats.view(F32)
            for total, (*row, row_floats) in zip(sums, rows, strict=True):
                row_floats = row_floats.view(F32)
                first, second = map(_dot_of_bytes, row, x)
                if encoding.group == RUN:
                    scaled = (first + second).to(F32) * row_floats[0]
                    bases = row_floats[2] * x_floats[1]
                else:
                    scaled = first.to(F32) * row_floats[0] + second.to(F32) * row_floats[1]
                    bases = row_floats[2] * x_floats[2] + row_floats[3] * x_floats[3]
                total.value += scaled * x_floats[0] + bases


def _dot_of_bytes(a: Value, b: Value) -> Value:
    products = " + ".join(f"dot4I8Packed({a[lane]}, {b[lane]})" for lane in range(4))
    return emit(f"u32({products})", I32)


@dataclass(frozen=True)
class RoundRuns(ForEach):
    """Rounds each run of 32 activations to bytes. After them come their scale, their sum, and the sum of each half.

    It runs when the product that needs it does: if the length of `tokens` is one of `counts`.
    """

    x: Buffer
    out: Buffer
    tokens: Extent
    counts: range

    @property
    def shape(self) -> Shape:
        return (*self.x.shape[:-1], fixed_lengths(self.x.shape)[-1] // RUN)

    def workgroups(self, sizes: Sizes) -> int:
        return super().workgroups(sizes) if sizes.length(self.tokens) in self.counts else 0

    def compute(self, batch: BatchWords, index: Indices) -> None:
        token = index[:-1]
        run = index[-1]
        quads = [read_activations(self.x, token, run * QUADS + quad) for quad in range(QUADS)]
        largest = reduce(maximum, map(abs, quads))
        scale = reduce(maximum, (largest[lane] for lane in range(4))) / 127
        inverse = 1.0 / maximum(scale, 1e-30)
        rounded = [call("round", quad * inverse) for quad in quads]
        words = [emit(f"pack4xI8(vec4<i32>({quad}))", I32) for quad in rounded]
        first, second = (dot(sum(half[1:], half[0]), scale.spread(4)) for half in (rounded[:4], rounded[4:]))
        floats = vector([scale, first + second, first, second])
        for number, stored in enumerate([vector(words[:4]), vector(words[4:]), floats]):
            Array(self.out, I32, 4)[*token, run * PackedMatmul.vectors + number] = stored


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
