"""Matrix products for a few tokens. Weights are decoded as they are read, and never stored."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, reduce
from operator import add
from typing import NamedTuple

from ovenbird.backends.gpu.batch_words import BatchWords, Sizes
from ovenbird.backends.gpu.kernels.kernel import Kernel
from ovenbird.backends.gpu.kernels.rounding import Arithmetic, Rounding, SharedRuns, rounding_of
from ovenbird.backends.gpu.kernels.rows import FUNCTIONS
from ovenbird.backends.gpu.weights import QUADS, STRIP, Part
from ovenbird.backends.gpu.wgsl.arrays import Array, Indices, Local, is_aligned, unravel
from ovenbird.backends.gpu.wgsl.control import Variable, barrier, loop, return_if, thread, when, workgroup
from ovenbird.backends.gpu.wgsl.maths import dot, minimum
from ovenbird.backends.gpu.wgsl.values import Index, Value, select, vector
from ovenbird.backends.shared.buffers import Buffer, Extent, extent_of, fixed_lengths
from ovenbird.backends.shared.language import F32, I32
from ovenbird.backends.shared.weights.blocks import RUN

_MAX_SLICES = 8


class Product(NamedTuple):
    """A part of a matrix, and where its results go.

    On the way an `addend` is added to them, such as a bias or a residual. Or, as in a gated MLP, they are multiplied by
    the `activation` of the results of a `gate`, which must be computed first.
    """

    part: Part
    out: Buffer
    addend: Buffer | None = None
    gate: "Product | None" = None
    activation: str = ""

    @property
    def in_order(self) -> tuple["Product", ...]:
        return (self.gate, self) if self.gate else (self,)

    def store(self, token: Indices, row: Value, total: Value) -> None:
        with when(row < len(self.part.rows)):
            place = (*token, row + self.part.rows.start)
            if self.addend:
                total += Array(self.addend)[place]
            if self.gate:
                total *= FUNCTIONS[self.activation](Array(self.gate.out)[place])
            Array(self.out)[place] = total


@dataclass(frozen=True)
class Matmul(Kernel):
    """A product with the rows of `x`, called tokens here, for batches in which their number is one of `counts`."""

    x: Buffer
    counts: range

    @property
    def extent(self) -> Extent:
        return extent_of(self.x.shape[:-1])

    def token(self, number: Value) -> Indices:
        return unravel(number, self.x.shape[:-1] or (1,))


def read_activations(x: Buffer, token: Indices, quad: Index) -> Value:
    """Four values of a token, with zeros beyond its end."""
    size = fixed_lengths(x.shape)[-1]
    if size % RUN == 0 and is_aligned(x, 4):
        return Array(x, F32, 4)[*token, quad]
    columns = quad * 4 + vector(range(4))
    inside = minimum(columns, size - 1)
    return select(columns < size, vector([Array(x)[*token, inside[lane]] for lane in range(4)]), 0.0)


def read_run(x: Buffer, token: Indices, run: Index) -> list[Value]:
    return [read_activations(x, token, run * QUADS + quad) for quad in range(QUADS)]


@dataclass(frozen=True)
class MatVec(Matmul):
    """For decoding, where reading the weights is all the cost. A workgroup takes one strip, for a few `tokens`.

    Its threads are the strip's rows times several slices of the columns, whose sums meet in workgroup memory.
    Matrices that share their input, such as Q, K and V, are one dispatch. With `ids`, each token has its own expert.
    """

    products: tuple[Product, ...]
    arithmetic: Arithmetic
    tokens: int = 1
    ids: Buffer | None = None

    @property
    def parts(self) -> list[Part]:
        return [each.part for product in self.products for each in product.in_order]

    @property
    def slices(self) -> int:
        return min(_MAX_SLICES, *(part.layout.units for part in self.parts))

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
        return sizes.length(self.extent) * sum(len(part.rows) * part.layout.columns for part in self.parts)

    def run(self, batch: BatchWords) -> None:
        count = batch.length(self.extent)
        first = workgroup() // self.strips * self.tokens
        return_if(first >= count)

        def token_at(number: Index) -> Indices:
            """Beyond the batch's end the last token is computed again, and not stored."""
            return self.token(minimum(first + number, count - 1))

        sums = Local(self.tokens * self.threads, shared=True)
        shared_runs = cache(SharedRuns)  # the products take turns with one piece of workgroup memory

        def compute(product: Product, expert: Index, row: Value) -> None:
            part = product.part
            if rounding := rounding_of(self.arithmetic, part.layout):
                x = shared_runs(self.tokens * self.slices * part.layout.runs, rounding)
                totals = self._multiply_rounded(part, expert, row, token_at, rounding, x)
            else:
                totals = self._multiply(part, expert, row, list(map(token_at, range(self.tokens))))
            for number, total in enumerate(totals):
                sums[number * self.threads + thread()] = total
            barrier()
            for number in range(self.tokens):
                with when((thread() < STRIP) & (first + number < count)):
                    shares = [sums[number * self.threads + thread() + each * STRIP] for each in range(self.slices)]
                    product.store(token_at(number), row, reduce(add, shares))

        strip = workgroup() % self.strips
        for product in self.products:
            part = product.part
            mine = (strip >= 0) & (strip < part.strips)
            expert: Index = 0
            if self.ids:
                expert = Array(self.ids, I32)[token_at(0)] - part.experts.start
                mine &= (expert >= 0) & (expert < len(part.experts))
            with when(mine):
                row = strip * STRIP + thread() % STRIP
                if product.gate:  # the thread that stores a gate's result is the one that needs it
                    compute(product.gate, expert, row)
                    barrier()
                compute(product, expert, row)
            strip -= part.strips

    def _multiply(self, part: Part, expert: Index, row: Value, tokens: list[Indices]) -> list[Value]:
        """This thread's slice of a row, times each token."""
        layout = part.layout
        totals = [Variable(vector([0.0] * 4)) for _ in tokens]
        with loop(thread() // STRIP, layout.units, self.slices) as unit:
            sums = [total.value for total in totals]
            for run in range(layout.runs):
                for index, weights in enumerate(part.floats(expert, row, unit, run), run * QUADS):
                    quad = unit * (layout.unit // 4) + index
                    for number, token in enumerate(tokens):
                        sums[number] += weights * read_activations(self.x, token, quad)
            for total, value in zip(totals, sums, strict=True):
                total.value = value
        return [dot(total.value, vector([1.0] * 4)) for total in totals]

    def _multiply_rounded(
        self,
        part: Part,
        expert: Index,
        row: Value,
        token_at: Callable[[Index], Indices],
        rounding: Rounding,
        x: SharedRuns,
    ) -> list[Value]:
        """The same in narrow arithmetic. The workgroup rounds each slice's next unit itself, to save a dispatch."""
        layout = part.layout
        width = self.slices * layout.runs
        own_slice = thread() // STRIP
        totals = [Variable(0.0) for _ in range(self.tokens)]
        with loop(0, layout.units, self.slices) as first_unit:
            with when(thread() < self.tokens * width):
                column_run = minimum(first_unit * layout.runs + thread() % width, layout.units * layout.runs - 1)
                x.put(thread(), rounding.activations(read_run(self.x, token_at(thread() // width), column_run)))
            barrier()
            with when(first_unit + own_slice < layout.units):
                for run in range(layout.runs):
                    weights = rounding.weights(part.integers(expert, row, first_unit + own_slice, run))
                    for number, total in enumerate(totals):
                        activations = x.get(own_slice * layout.runs + (number * width + run))
                        total.value += rounding.product(weights, activations, layout)
            barrier()
        return [total.value for total in totals]
