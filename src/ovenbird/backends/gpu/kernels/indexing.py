"""Kernels that pick values. An index that is out of range, as NaN upstream may cause, gives the nearest entry."""

from dataclasses import dataclass

from ovenbird.backends.gpu.batch_words import BatchWords
from ovenbird.backends.gpu.kernels.kernel import ForEach
from ovenbird.backends.gpu.weights import QUADS, Layout
from ovenbird.backends.gpu.wgsl.arrays import Array, Indices, unravel
from ovenbird.backends.gpu.wgsl.control import Variable, loop, when
from ovenbird.backends.gpu.wgsl.maths import clamp
from ovenbird.backends.gpu.wgsl.values import Value, as_value, select
from ovenbird.backends.shared.buffers import Buffer, extent_of, fixed_lengths
from ovenbird.backends.shared.language import F32, I32
from ovenbird.graph import ops
from ovenbird.graph.node import Shape


@dataclass(frozen=True)
class EachOutput(ForEach):
    """A kernel with a thread for each value of its result."""

    out: Buffer

    @property
    def shape(self) -> Shape:
        return self.out.shape


@dataclass(frozen=True)
class GetRows(EachOutput):
    """Copies the rows of a table that `ids` name."""

    table: Buffer
    ids: Buffer

    def compute(self, batch: BatchWords, index: Indices) -> None:
        axes = len(self.ids.shape)
        row = clamp(Array(self.ids, I32)[index[:axes]], 0, batch.length(extent_of(self.table.shape[:1])) - 1)
        Array(self.out)[index] = Array(self.table)[row, *index[axes:]]


@dataclass(frozen=True)
class DecodeRows(ForEach):
    """Decodes the rows of a quantised table that the host has looked up. `units` is [..., unit, vector, word]."""

    layout: Layout
    units: Buffer
    out: Buffer

    @property
    def shape(self) -> Shape:
        return self.units.shape[:-2]

    def compute(self, batch: BatchWords, index: Indices) -> None:
        layout = self.layout
        words = Array(self.units, I32, layout.lanes)
        first_quad = index[-1] * layout.runs * QUADS

        def word(number: int) -> Value:
            return words[*index, number // layout.lanes, 0][number % layout.lanes]

        for run in range(layout.runs):
            for number, quad in enumerate(layout.floats(word, run), run * QUADS):
                Array(self.out, F32, 4)[*index[:-1], first_quad + number] = quad


@dataclass(frozen=True)
class Take(EachOutput):
    """Copies from each row the values that the same row of `ids` names."""

    x: Buffer
    ids: Buffer

    def compute(self, batch: BatchWords, index: Indices) -> None:
        column = clamp(Array(self.ids, I32)[index], 0, fixed_lengths(self.x.shape)[-1] - 1)
        Array(self.out)[index] = Array(self.x)[*index[:-1], column]


@dataclass(frozen=True)
class TopK(ForEach):
    """Each value counts those of its row that come before it, and so finds its own rank."""

    out: Buffer
    x: Buffer

    @property
    def shape(self) -> Shape:
        return self.x.shape

    def compute(self, batch: BatchWords, index: Indices) -> None:
        *row, column = index
        x = Array(self.x, I32)
        own = _in_order(x[index])
        rank = Variable(0)
        with loop(0, fixed_lengths(self.x.shape)[-1]) as other:
            rival = _in_order(x[*row, other])
            rank.value += ((rival > own) | rival.equals(own) & (other < column)).to(I32)
        with when(rank.value < fixed_lengths(self.out.shape)[-1]):
            Array(self.out, I32)[*row, rank.value] = column


def _in_order(bits: Value) -> Value:
    """An integer that sorts as the float with these bits does. Even NaN gets a place, so every rank is taken."""
    return select(bits < 0, -(bits & 0x7FFFFFFF), bits)


@dataclass(frozen=True)
class Im2col(EachOutput):
    """Writes the patches of a convolution as rows."""

    x: Buffer
    sweep: ops.Sweep

    def compute(self, batch: BatchWords, index: Indices) -> None:
        sweep = self.sweep
        _, channels, *lengths = fixed_lengths(self.x.shape)
        image, *positions, column = index
        channel, *taps = unravel(column, (channels, *sweep.kernel))
        axes = zip(positions, sweep.stride, taps, sweep.dilation, sweep.padding, strict=True)
        places = [as_value(at * stride + tap * dilation - padding) for at, stride, tap, dilation, padding in axes]
        inside = [clamp(place, 0, length - 1) for place, length in zip(places, lengths, strict=True)]
        value = Array(self.x)[image, channel, *inside]
        for place, nearest in zip(places, inside, strict=True):
            value = select(place.equals(nearest), value, 0.0)
        Array(self.out)[index] = value
