"""Kernels that copy weights out of a user's file, which is never mapped. They call `pread`, and need no GIL."""

from dataclasses import dataclass
from typing import NamedTuple

from ovenbird.backends.cpu.codegen.control import Variable, call_address, loop, repeat, when
from ovenbird.backends.cpu.codegen.maths import clamp
from ovenbird.backends.cpu.codegen.values import Index, Pointer, Value
from ovenbird.backends.cpu.kernels.arguments import ByteRows, Ints
from ovenbird.backends.cpu.kernels.kernel import Call, Kernel
from ovenbird.backends.shared.buffers import Buffer, Extent
from ovenbird.backends.shared.language import I64
from ovenbird.base.pread import native_pread
from ovenbird.formats.open_file import FileRange


class Source(NamedTuple):
    """A range of an open file, as a kernel's argument."""

    pread: Value
    descriptor: Value
    start: Value
    failed: Ints

    def read(self, target: Pointer, offset: Index, size: Value) -> None:
        done = Variable(0)
        with repeat() as reading:
            at = done.value
            reading.leave_if(at >= size)
            count = call_address(self.pread, self.descriptor, target + at, size - at, self.start + offset + at)
            with when(count <= 0):
                self.failed[0] = 1
            reading.leave_if(count <= 0)
            done.value = at + count


def source_of(stored: FileRange) -> dict[str, object]:
    """A `Source` argument. Whoever runs its step must then call the file's `check_unchanged`."""
    return {
        "pread": native_pread(),
        "descriptor": stored.file.descriptor,
        "start": stored.start,
        "failed": Buffer.over(stored.file.read_failed),
    }


@dataclass(frozen=True)
class ReadRows(Kernel):
    """A gather of the rows that `ids` name, as stored. An id beyond the table's `rows` gives the nearest row."""

    extent: Extent
    columns: int

    def run(self, call: Call, source: Source, rows: Value, row_bytes: Value, ids: Ints, out: ByteRows) -> None:
        with loop(*call.share_of(self.extent, self.columns)) as index:
            source.read(out.at(index), clamp(ids[index].to(I64), 0, rows - 1) * row_bytes, row_bytes)
