"""Matrix products for prompts, where each weight is decoded once for a whole tile of tokens."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from ovenbird.backends.gpu.batch_words import BatchWords, Sizes
from ovenbird.backends.gpu.kernels.kernel import ForEach, Kernel
from ovenbird.backends.gpu.kernels.matmul import Matmul, Product, read_activations, read_run
from ovenbird.backends.gpu.kernels.rounding import Rounding, SharedRuns
from ovenbird.backends.gpu.weights import QUADS, Layout, Part
from ovenbird.backends.gpu.wgsl.arrays import Array, Indices, Local, unravel
from ovenbird.backends.gpu.wgsl.control import Variable, barrier, loop, return_if, thread, when, workgroup
from ovenbird.backends.gpu.wgsl.maths import clamp, dot, minimum
from ovenbird.backends.gpu.wgsl.values import Index, Value
from ovenbird.backends.shared.buffers import Buffer, Extent, extent_of, fixed_lengths
from ovenbird.backends.shared.language import F32, I32
from ovenbird.backends.shared.weights.blocks import FLOAT32, RUN
from ovenbird.graph.node import Shape

_ROWS = 64
_ACROSS = 8  # the threads that share a token, and the rows that each of them takes


class Tile(NamedTuple):
    """The work of a workgroup of `threads`: 64 rows by so many `tokens`."""

    threads: int = 64
    tokens: int = 32


class _Staged(NamedTuple):
    """One run of a tile's rows or tokens in workgroup memory, and the places of those that are this thread's `own`."""

    memory: SharedRuns
    own: list[Value]


@dataclass(frozen=True)
class TiledMatmul(Matmul):
    """A workgroup takes a tile, and each of its threads 8 rows by a few tokens, whose sums stay in registers.

    For each run of 32 columns, the threads first put the tile's weights and activations in workgroup memory, and
    then multiply them. With `routes`, a workgroup takes all the tokens of one expert.
    """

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
            self.compute_tile(0, number * self.tile.tokens, count, self.token)
            return
        experts = self.product.part.experts
        return_if(number >= len(experts))
        routes = Array(self.routes, I32)
        count = routes[number + experts.start, 0]
        with loop(0, count, self.tile.tokens) as first:
            self.compute_tile(number, first, count, lambda place: self.token(routes[number + experts.start, 1 + place]))

    def compute_tile(self, expert: Index, first: Value, count: Index, token_at: Callable[[Value], Indices]) -> None:
        """For the tokens from place `first` in a list of `count`. Beyond its end the last is computed again."""
        part = self.product.part
        runs = part.layout.runs
        first_row = workgroup() % self.row_tiles * _ROWS
        across = thread() % _ACROSS
        own_rows = [across + each for each in range(0, _ROWS, _ACROSS)]
        own_tokens = [thread() // _ACROSS + each for each in range(0, self.tile.tokens, self.threads // _ACROSS)]
        tokens = [token_at(minimum(first + place, count - 1)) for place in own_tokens]
        weights = _Staged(self.shared_runs(_ROWS), own_rows)
        activations = _Staged(self.shared_runs(self.tile.tokens), own_tokens)
        totals = [[Variable(0.0) for _ in own_rows] for _ in tokens]
        with loop(0, part.layout.units * runs) as run:
            row = minimum(first_row + thread(), len(part.rows) - 1)
            for known in range(runs):  # a type's description takes its columns as numbers
                with when((run % runs).equals(known) & (thread() < _ROWS)):
                    self.stage_row(weights.memory, expert, row, run // runs, known)
            for place, token in zip(own_tokens, tokens, strict=True):
                self.stage_token(activations.memory, place, token, run, across)
            barrier()
            self.multiply(weights, activations, totals)
            barrier()
        for place, token, sums in zip(own_tokens, tokens, totals, strict=True):
            with when(first + place < count):
                for row, total in zip(own_rows, sums, strict=True):
                    self.product.store(token, first_row + row, total.value)

    def shared_runs(self, count: int) -> SharedRuns:
        return SharedRuns(count, None)

    def stage_row(self, memory: SharedRuns, expert: Index, row: Value, unit: Value, run: int) -> None:
        """One thread decodes all of a row's run."""
        for index, quad in enumerate(self.product.part.floats(expert, row, unit, run)):
            memory.put_vector(thread(), index, quad)

    def stage_token(self, memory: SharedRuns, place: Value, token: Indices, run: Value, index: Value) -> None:
        """The threads that share a token each copy one vector of its run."""
        memory.put_vector(place, index, read_activations(self.x, token, run * QUADS + index))

    def multiply(self, weights: _Staged, activations: _Staged, totals: list[list[Variable]]) -> None:
        """Add one run's products to `totals` [this thread's token][this thread's row]."""
        with loop(0, QUADS) as quad:
            rows = [weights.memory.vector(place, quad) for place in weights.own]
            for place, sums in zip(activations.own, totals, strict=True):
                x = activations.memory.vector(place, quad)
                for total, row in zip(sums, rows, strict=True):
                    total.value += dot(row, x)


@dataclass(frozen=True)
class RoundedMatmul(TiledMatmul):
    """The same in narrow arithmetic. `x` and `factors` are the runs that `RoundRuns` has written."""

    rounding: Rounding = field(kw_only=True)
    factors: Buffer = field(kw_only=True)

    def shared_runs(self, count: int) -> SharedRuns:
        return SharedRuns(count, self.rounding)

    def stage_row(self, memory: SharedRuns, expert: Index, row: Value, unit: Value, run: int) -> None:
        memory.put(thread(), self.rounding.weights(self.product.part.integers(expert, row, unit, run)))

    def stage_token(self, memory: SharedRuns, place: Value, token: Indices, run: Value, index: Value) -> None:
        with when(index < memory.vectors):
            stored = Array(self.x, self.rounding.element, 4)[*token, run * memory.vectors + index]
            memory.put_vector(place, index, stored)
        with when(index.equals(_ACROSS - 1)):
            memory.factors[place] = Array(self.factors, F32, 4)[*token, run]

    def multiply(self, weights: _Staged, activations: _Staged, totals: list[list[Variable]]) -> None:
        tokens = list(map(activations.memory.get, activations.own))
        for number, place in enumerate(weights.own):
            row = weights.memory.get(place)
            for x, sums in zip(tokens, totals, strict=True):
                sums[number].value += self.rounding.product(row, x, self.product.part.layout)


@dataclass(frozen=True)
class RoundRuns(ForEach):
    """Rounds each run of activations. It runs when its product does: if the length of `tokens` is one of `counts`."""

    x: Buffer
    rounding: Rounding
    vectors: Buffer
    factors: Buffer
    tokens: Extent
    counts: range

    @property
    def shape(self) -> Shape:
        return (*self.x.shape[:-1], fixed_lengths(self.x.shape)[-1] // RUN)

    def workgroups(self, sizes: Sizes) -> int:
        return super().workgroups(sizes) if sizes.length(self.tokens) in self.counts else 0

    def compute(self, batch: BatchWords, index: Indices) -> None:
        token = index[:-1]
        run = self.rounding.activations(read_run(self.x, token, index[-1]))
        for number, stored in enumerate(run.vectors):
            Array(self.vectors, self.rounding.element, 4)[*token, index[-1] * len(run.vectors) + number] = stored
        Array(self.factors, F32, 4)[index] = run.factors


class ComputedPart(Part):
    """A matrix that the graph computes, or a stack of them. Its `words` are plain rows of floats."""

    @classmethod
    def of(cls, matrix: Buffer) -> "ComputedPart":
        *stack, rows, columns = fixed_lengths(matrix.shape)
        return cls(Layout(FLOAT32, columns), matrix, range(math.prod(stack)), range(rows))

    def floats(self, expert: Index, row: Value, unit: Value, run: int) -> list[Value]:
        return read_run(self.words, (expert, row), unit * self.layout.runs + run)


@dataclass(frozen=True)
class StackedMatmul(TiledMatmul):
    """For a stack of matrices that each have tokens of their own: `x` is [matrix, token, column]."""

    @property
    def token_tiles(self) -> int:
        return -(-fixed_lengths(self.x.shape)[1] // self.tile.tokens)

    def workgroups(self, sizes: Sizes) -> int:
        return len(self.product.part.experts) * self.token_tiles * self.row_tiles

    def run(self, batch: BatchWords) -> None:
        matrices, count, _ = fixed_lengths(self.x.shape)
        number = workgroup() // self.row_tiles
        matrix = number // self.token_tiles
        return_if(matrix >= matrices)
        self.compute_tile(matrix, number % self.token_tiles * self.tile.tokens, count, lambda place: (matrix, place))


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
