"""Kernels that choose values within a row, such as a token's experts."""

import math
from dataclasses import dataclass

from ovenbird.backends.cpu.codegen.control import Variable, loop, repeat
from ovenbird.backends.cpu.codegen.maths import clamp, maximum, minimum
from ovenbird.backends.cpu.kernels.arguments import FloatRows, Floats, IntRows, Ints
from ovenbird.backends.cpu.kernels.kernel import Call, Kernel
from ovenbird.backends.shared.buffers import Extent
from ovenbird.backends.shared.language import I32, I64


@dataclass(frozen=True)
class TopK(Kernel):
    """An insertion sort that keeps the best `count`. NaN counts as smallest."""

    extent: Extent
    columns: int
    count: int

    @property
    def scratch_bytes(self) -> int:
        return 8 * (self.count + 1)

    def run(self, call: Call, x: FloatRows, out: Ints) -> None:
        best = call.scratch
        indices = (call.scratch + self.count + 1).view(I32)
        with loop(*call.share_of(self.extent, self.columns)) as row:
            with loop(0, self.columns) as column:
                value = maximum(x.at(row)[column], -math.inf)
                place = Variable(minimum(column, self.count))
                with repeat() as rising:
                    rising.leave_if(place.value.equals(0))
                    rising.leave_if(best[place.value - 1] >= value)
                    best[place.value] = best[place.value - 1]
                    indices[place.value] = indices[place.value - 1]
                    place.value -= 1
                best[place.value] = value
                indices[place.value] = column.to(I32)
            with loop(0, self.count) as rank:
                out[row * self.count + rank] = indices[rank]


@dataclass(frozen=True)
class Take(Kernel):
    """A gather within each row: the columns that its `ids` name."""

    extent: Extent
    columns: int
    count: int

    def run(self, call: Call, x: FloatRows, ids: IntRows, out: Floats) -> None:
        with loop(*call.share_of(self.extent, self.count)) as row, loop(0, self.count) as index:
            out[row * self.count + index] = x.at(row)[clamp(ids.at(row)[index].to(I64), 0, self.columns - 1)]
