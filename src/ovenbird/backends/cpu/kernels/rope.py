"""Rotary position embedding. The angles are worked out once per step, and every layer reads them."""

import math
from dataclasses import dataclass

import numpy as np

from ovenbird.backends.cpu.codegen.control import loop, pieces
from ovenbird.backends.cpu.codegen.maths import fma, sin_of_turns
from ovenbird.backends.cpu.codegen.values import constant
from ovenbird.backends.cpu.kernels.arguments import Doubles, FloatRows, Floats, Ints
from ovenbird.backends.cpu.kernels.kernel import WIDTH, Call, Kernel
from ovenbird.backends.shared.buffers import Extent
from ovenbird.backends.shared.language import F64
from ovenbird.graph import ops


def turns_per_position(rope: ops.Rope, axes: int) -> np.ndarray:
    """[axes, rotated values]. A pair's first turns backwards, so both are `value * cos + partner * sin`."""
    follows = np.arange(axes)[:, None] == np.array(rope.axes or [0])
    turns = follows * np.array(rope.frequencies) / (2 * math.pi)
    return np.stack([-turns, turns], axis=2 if rope.interleaved else 1).reshape(axes, -1)


@dataclass(frozen=True)
class RopeAngles(Kernel):
    """The kernel that turns `turns_per_position` into each token's cosines, followed by its sines."""

    extent: Extent
    rotated: int
    magnitude: float
    axes: int

    def run(self, call: Call, positions: Ints, turns: Doubles, out: Floats) -> None:
        with loop(*call.share_of(self.extent, 8 * self.rotated)) as token:
            for column, lanes in pieces(self.rotated, 8):
                angle = constant(0, F64, lanes)
                for axis in range(self.axes):
                    position = positions[token * self.axes + axis].to(F64)
                    angle += (turns + axis * self.rotated + column).load(lanes) * position
                for part, shift in enumerate((0.25, 0.0)):
                    target = out + (token * 2 + part) * self.rotated + column
                    target.store(sin_of_turns(angle + shift) * self.magnitude)


@dataclass(frozen=True)
class Rope(Kernel):
    """Rotary position embedding: the kernel that turns each head's pairs of values by their token's angles."""

    extent: Extent
    heads: int
    size: int
    rotated: int
    interleaved: bool

    def run(self, call: Call, x: FloatRows, angles: Floats, out: Floats) -> None:
        half = self.rotated // 2
        with loop(*call.share_of(self.extent, self.heads * self.size)) as token, loop(0, self.heads) as head:
            source = x.at(token) + head * self.size
            target = out + (token * self.heads + head) * self.size
            cosines = angles + token * (2 * self.rotated)
            for start, length in [(0, self.rotated)] if self.interleaved else [(0, half), (half, half)]:
                for offset, lanes in pieces(length, WIDTH):
                    column = offset + start
                    values = (source + column).load(lanes)
                    if self.interleaved:
                        partners = values.pick(lane ^ 1 for lane in range(lanes))
                    else:
                        partners = (source + (half - start) + offset).load(lanes)
                    cos = (cosines + column).load(lanes)
                    sin = (cosines + self.rotated + column).load(lanes)
                    (target + column).store(fma(partners, sin, values * cos))
            for offset, lanes in pieces(self.size - self.rotated, WIDTH):
                (target + self.rotated + offset).store((source + self.rotated + offset).load(lanes))
