"""Products of quantised weights in narrow arithmetic: float16, or 8-bit integers that are multiplied four at once.

The weights' own integers are exact in both. Only the activations are rounded, in runs of 32 that each have a scale.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import reduce
from operator import add
from typing import ClassVar, Literal, NamedTuple

from ovenbird.backends.gpu.weights import QUADS, Layout, Quad
from ovenbird.backends.gpu.wgsl.arrays import Local
from ovenbird.backends.gpu.wgsl.maths import dot, dot_of_bytes, largest_lane, maximum, pack_bytes, unpack_bytes
from ovenbird.backends.gpu.wgsl.values import Index, Value, call, vector
from ovenbird.backends.shared.language import F16, F32, I32, Type
from ovenbird.backends.shared.weights.blocks import RUN, Quant

Arithmetic = Literal["float32", "float16", "int8"]


class Run(NamedTuple):
    """32 values as narrow `vectors`, and four `factors` that give them their meaning.

    For weights those are the scale of each half, and then what is added to each half. For activations they are the
    scale, the sum of all, and the sum of each half.
    """

    vectors: Sequence[Value]
    factors: Value


class Rounding(ABC):
    """A narrow arithmetic. A run is so many `vectors` of an `element`, and its largest activation becomes `top`."""

    element: ClassVar[Type]
    vectors: ClassVar[int]
    top: ClassVar[float]

    def weights(self, quads: Sequence[Quad]) -> Run:
        first = quads[0]
        second = quads[QUADS // 2]
        factors = vector([first.scale, second.scale, first.base, second.base])
        return Run(self._from_bytes([quad.bytes for quad in quads]), factors)

    def activations(self, quads: Sequence[Value]) -> Run:
        scale = largest_lane(reduce(maximum, map(abs, quads))) / self.top
        inverse = 1.0 / maximum(scale, 1e-30)
        rounded = [self._round(quad * inverse) for quad in quads]
        first, second = (dot(reduce(add, half), scale.spread(4)) for half in _halves(rounded))
        return Run(self._from_floats(rounded), vector([scale, first + second, first, second]))

    def product(self, weights: Run, x: Run, layout: Layout) -> Value:
        assert isinstance(layout.encoding, Quant)
        if layout.encoding.group % RUN == 0:  # both halves have the same factors
            scaled = self._dot(weights.vectors, x.vectors) * weights.factors[0]
            bases = weights.factors[2] * x.factors[1]
        else:
            first, second = map(self._dot, _halves(weights.vectors), _halves(x.vectors))
            scaled = first * weights.factors[0] + second * weights.factors[1]
            bases = weights.factors[2] * x.factors[2] + weights.factors[3] * x.factors[3]
        return scaled * x.factors[0] + bases

    @abstractmethod
    def _round(self, quad: Value) -> Value: ...

    @abstractmethod
    def _from_floats(self, quads: Sequence[Value]) -> list[Value]: ...

    @abstractmethod
    def _from_bytes(self, words: Sequence[Value]) -> list[Value]: ...

    @abstractmethod
    def _dot(self, a: Sequence[Value], b: Sequence[Value]) -> Value:
        """As a float32."""


class _Int8(Rounding):
    """For GPUs with an instruction for packed dot products."""

    element = I32
    vectors = QUADS // 4
    top = 127.0

    def _round(self, quad: Value) -> Value:
        return call("round", quad)

    def _from_floats(self, quads: Sequence[Value]) -> list[Value]:
        return self._from_bytes(list(map(pack_bytes, quads)))

    def _from_bytes(self, words: Sequence[Value]) -> list[Value]:
        return list(map(vector, _halves(words)))

    def _dot(self, a: Sequence[Value], b: Sequence[Value]) -> Value:
        return reduce(add, map(dot_of_bytes, a, b)).to(F32)


class _Float16(Rounding):
    """For GPUs that are faster in float16. No activation is above 1, so a run's sum cannot overflow."""

    element = F16
    vectors = QUADS
    top = 1.0

    def _round(self, quad: Value) -> Value:
        return quad.to(F16).to(F32)

    def _from_floats(self, quads: Sequence[Value]) -> list[Value]:
        return [quad.to(F16) for quad in quads]

    def _from_bytes(self, words: Sequence[Value]) -> list[Value]:
        return [unpack_bytes(word, F16) for word in words]

    def _dot(self, a: Sequence[Value], b: Sequence[Value]) -> Value:
        sums = reduce(add, (first * second for first, second in zip(a, b, strict=True)))
        return dot(sums.to(F32), vector([1.0] * 4))


ROUNDINGS: dict[Arithmetic, Rounding] = {"float16": _Float16(), "int8": _Int8()}


def rounding_of(arithmetic: Arithmetic, layout: Layout) -> Rounding | None:
    """Weights that are floats are always multiplied in float32."""
    return ROUNDINGS.get(arithmetic) if isinstance(layout.encoding, Quant) else None


def _halves(values: Sequence[Value]) -> tuple[Sequence[Value], Sequence[Value]]:
    return values[: len(values) // 2], values[len(values) // 2 :]


class SharedRuns:
    """So many runs in workgroup memory: rounded ones, or without a `rounding` their quads of float32."""

    def __init__(self, count: int, rounding: Rounding | None) -> None:
        self.vectors = rounding.vectors if rounding else QUADS
        self._pitch = count + 1  # so that one run's vectors fall in different banks
        self._memory = Local(self.vectors * self._pitch, rounding.element if rounding else F32, 4, shared=True)
        self.factors = Local(count if rounding else 1, F32, 4, shared=True)

    def put_vector(self, place: Index, index: Index, value: Value) -> None:
        self._memory[index * self._pitch + place] = value

    def vector(self, place: Index, index: Index) -> Value:
        return self._memory[index * self._pitch + place]

    def put(self, place: Index, run: Run) -> None:
        for index, value in enumerate(run.vectors):
            self.put_vector(place, index, value)
        self.factors[place] = run.factors

    def get(self, place: Index) -> Run:
        return Run([self.vector(place, index) for index in range(self.vectors)], self.factors[place])
