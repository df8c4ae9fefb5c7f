"""Matrix products for a few tokens. Weights are decoded as they are read, and multiplied in float32."""

from dataclasses import dataclass
from typing import NamedTuple

from ovenbird.backends.gpu.batch_words import BatchWords, Sizes
from ovenbird.backends.gpu.kernels.indexing import EachOutput
from ovenbird.backends.gpu.kernels.kernel import Kernel
from ovenbird.backends.gpu.weights import STRIP, Part
from ovenbird.backends.gpu.wgsl.arrays import Array, Indices, Local, is_aligned, unravel
from ovenbird.backends.gpu.wgsl.control import Variable, barrier, loop, return_if, thread, when, workgroup
from ovenbird.backends.gpu.wgsl.maths import dot, minimum
from ovenbird.backends.gpu.wgsl.values import Index, Value, select, vector
from ovenbird.backends.shared.buffers import Buffer, Extent, extent_of, fixed_lengths
from ovenbird.backends.shared.language import F32, I32
from ovenbird.backends.shared.weights.blocks import RUN

QUADS = RUN // 4
_MAX_SLICES = 8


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


@dataclass(frozen=True)
class MatVec(Matmul):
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
        return sizes.length(self.extent) * self.strips * STRIP * fixed_lengths(self.x.shape)[-1]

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
                for index, weights in enumerate(part.floats(expert, row, unit, run), run * QUADS):
                    quad = unit * (layout.unit // 4) + index
                    for number, token in enumerate(tokens):
                        sums[number] += weights * read_activations(self.x, token, quad)
            for total, value in zip(totals, sums, strict=True):
                total.value = value
        return [dot(total.value, vector([1.0] * 4)) for total in totals]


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
