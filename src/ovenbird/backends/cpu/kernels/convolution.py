"""Convolution as a matmul over patches, of which only a few exist at a time."""

import math
from dataclasses import dataclass

from ovenbird.backends.cpu.codegen.control import loop, select
from ovenbird.backends.cpu.codegen.maths import ceil_div, minimum
from ovenbird.backends.cpu.codegen.values import Pointer, Value, as_value
from ovenbird.backends.cpu.kernels.arguments import Floats, Rows
from ovenbird.backends.cpu.kernels.kernel import Call, Kernel
from ovenbird.backends.cpu.kernels.matrices import Matrix
from ovenbird.backends.shared.buffers import Extent
from ovenbird.graph import ops

_PATCHES_AT_ONCE = 24


@dataclass(frozen=True)
class Patches:
    """The patches of an input that has the given shape, [batch, channels, *space], and strides."""

    sweep: ops.Sweep
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def count(self) -> int:
        return self.shape[0] * math.prod(self.sweep.positions(self.shape[2:]))

    @property
    def size(self) -> int:
        return self.shape[1] * math.prod(self.sweep.kernel)

    def gather(self, x: Pointer, patch: Value, out: Pointer) -> None:
        sweep = self.sweep
        taps = math.prod(self.sweep.kernel)
        places: list[Value] = []
        for positions in reversed(sweep.positions(self.shape[2:])):
            places.insert(0, patch % positions)
            patch //= positions
        with loop(0, taps) as tap:
            offset = patch * self.strides[0]
            inside = as_value(0).equals(0)
            rest = tap
            for axis in reversed(range(len(places))):
                at = places[axis] * sweep.stride[axis] + rest % sweep.kernel[axis] * sweep.dilation[axis]
                at -= sweep.padding[axis]
                inside &= (at >= 0) & (at < self.shape[2 + axis])
                offset += at * self.strides[2 + axis]
                rest //= sweep.kernel[axis]
            source = x + select(inside, offset, 0)
            with loop(0, self.shape[1]) as channel:
                out[channel * taps + tap] = select(inside, source[channel * self.strides[1]], 0.0)


@dataclass(frozen=True)
class Im2col(Kernel):
    """The kernel that writes each patch of a convolution's input as a row."""

    patches: Patches

    def run(self, call: Call, x: Floats, out: Floats) -> None:
        size = self.patches.size
        with loop(*call.share_of(Extent(None, self.patches.count), size)) as patch:
            self.patches.gather(x, patch, out + patch * size)


@dataclass(frozen=True)
class Convolve(Kernel):
    """A convolution, which gathers a few patches at a time and multiplies them by a matrix of floats."""

    patches: Patches

    @property
    def scratch_bytes(self) -> int:
        return 4 * _PATCHES_AT_ONCE * self.patches.size

    def run(self, call: Call, x: Floats, matrix: Matrix) -> None:
        patches = self.patches
        first = call.chunk_of(ceil_div(patches.count, _PATCHES_AT_ONCE)) * _PATCHES_AT_ONCE
        count = minimum(patches.count - first, _PATCHES_AT_ONCE)
        with loop(0, count) as index:
            patches.gather(x, first + index, call.scratch + index * patches.size)
        with loop(0, matrix.strips) as strip:
            gathered = Rows(call.scratch, 4 * patches.size)
            matrix.multiply(strip, gathered, count, matrix.results(strip, first), call.scratch)
