"""Rotary position embeddings: a table of angles for each step, and heads that are rotated as they are read."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ovenbird.backends.gpu.batch_words import BatchWords
from ovenbird.backends.gpu.kernels.indexing import EachOutput
from ovenbird.backends.gpu.wgsl.arrays import Array, Indices
from ovenbird.backends.gpu.wgsl.maths import minimum, sin_of_turns
from ovenbird.backends.gpu.wgsl.values import Index, Value, as_value, select, vector
from ovenbird.backends.shared.buffers import Buffer, fixed_lengths
from ovenbird.backends.shared.language import F32, I32
from ovenbird.graph import ops


def rates_of(op: ops.Rope) -> np.ndarray:
    """For each pair: its angle for one position in 2**-32 turns, as an integer and a float's rest, and its axis."""
    rest, whole = np.modf(np.array(op.frequencies) / (2 * math.pi) % 1 * 2**32)
    axes = np.array(op.axes or [0] * len(whole), np.uint32)
    return np.stack([whole.astype(np.uint32), rest.astype(np.float32).view(np.uint32), axes], axis=1)


@dataclass(frozen=True)
class RopeAngles(EachOutput):
    """Writes the cosine and the sine for each token and pair, from `positions` [tokens, axes].

    A GPU has no float64, and float32 would lose the angles of late positions. But in fixed point, whole turns simply
    overflow, and the rest stays exact.
    """

    positions: Buffer
    rates: Buffer
    magnitude: float

    def compute(self, batch: BatchWords, index: Indices) -> None:
        token, pair, is_sine = index
        rates = Array(self.rates, I32)
        position = Array(self.positions, I32)[token, rates[pair, 2]]
        turns = position * rates[pair, 0] + (position.to(F32) * rates[pair, 1].view(F32)).to(I32)
        Array(self.out)[index] = sin_of_turns(turns + (1 - is_sine) * 2**30) * self.magnitude


class Heads(NamedTuple):
    """Values [tokens, heads, size], which with `angles` are rotated by the kernel that reads them."""

    x: Buffer
    angles: Buffer | None = None
    interleaved: bool = False

    @property
    def size(self) -> int:
        return fixed_lengths(self.x.shape)[-1]

    def value(self, token: Index, head: Index, column: Index) -> Value:
        x = Array(self.x)
        if not self.angles:
            return x[token, head, column]
        pairs = fixed_lengths(self.angles.shape)[-2]
        rotated = minimum(column, 2 * pairs - 1)
        pair = rotated // 2 if self.interleaved else rotated % pairs
        is_first = (rotated % 2).equals(0) if self.interleaved else rotated < pairs
        distance = 1 if self.interleaved else pairs
        partner = x[token, head, rotated + select(is_first, distance, -distance)]
        angle = Array(self.angles, F32, 2)[token, pair, 0]
        own = x[token, head, column]
        return select(rotated.equals(column), own * angle[0] + select(is_first, -partner, partner) * angle[1], own)

    def quad(self, token: Index, head: Index, quad: Index) -> Value:
        """Four values, with zeros beyond the head's end."""
        columns = [as_value(quad * 4 + lane) for lane in range(4)]
        if self.size % 4 == 0:
            return vector([self.value(token, head, column) for column in columns])
        values = [self.value(token, head, minimum(column, self.size - 1)) for column in columns]
        return select(vector(columns) < self.size, vector(values), 0.0)


@dataclass(frozen=True)
class Rotate(EachOutput):
    """Writes out rotated heads, for a reader other than attention."""

    heads: Heads

    def compute(self, batch: BatchWords, index: Indices) -> None:
        Array(self.out)[index] = self.heads.value(*index)
