"""What every kernel is: a job in independent chunks that any thread may take."""

from abc import abstractmethod
from typing import Any

from ovenbird.backends.cpu.codegen.control import return_early
from ovenbird.backends.cpu.codegen.maths import ceil_div, minimum
from ovenbird.backends.cpu.codegen.values import Index, Pointer, Value, as_value
from ovenbird.backends.cpu.compiler import Routine
from ovenbird.backends.cpu.kernels.arguments import read_arguments
from ovenbird.backends.cpu.kernels.batch_words import BatchWords
from ovenbird.backends.shared.buffers import Extent
from ovenbird.backends.shared.language import F32, I32, I64

COUNT_CHUNKS = -1
WIDTH = 32  # floats that a kernel handles at once: several registers, so that their latencies overlap
_CHUNK_VALUES = 8192  # enough work to be worth handing to another thread


class Call:
    """One call of a kernel: the batch, the chunk to do, and the thread's own memory."""

    def __init__(self, batch: Pointer, chunk: Value, scratch: Pointer) -> None:
        self._chunk = chunk
        self.batch = BatchWords(batch)
        self.scratch = scratch

    def length(self, extent: Extent) -> Value:
        return self.batch.length(extent.axis) * extent.rows if extent.axis else as_value(extent.rows)

    def chunk_of(self, chunks: Index) -> Value:
        """Declare the number of chunks, and return this call's. What follows runs once for each, on any thread."""
        return_early(self._chunk.equals(COUNT_CHUNKS), chunks)
        return self._chunk

    def share_of(self, extent: Extent, row_values: int) -> tuple[Value, Value]:
        """`chunk_of` for work that splits by rows: this call's first row, and its end."""
        total = self.length(extent)
        each = max(1, _CHUNK_VALUES // row_values)
        first = self.chunk_of(ceil_div(total, each)) * each
        return first, minimum(first + each, total)


class Kernel(Routine):
    """A routine that does one chunk of a step. Its results never depend on how the chunks are shared out.

    Called with COUNT_CHUNKS, it returns their number.
    """

    signature = (I64, I32, int, F32)

    @property
    def scratch_bytes(self) -> int:
        """What it needs of each thread's own memory."""
        return 0

    def define(self, words: Pointer, batch: Pointer, chunk: Value, scratch: Pointer) -> None:
        self.run(Call(batch, chunk, scratch), **read_arguments(type(self).run, words))

    @abstractmethod
    def run(self, call: Call, *arguments: Any, **named: Any) -> None:
        """Emit the body. The parameters after `call` declare the kernel's arguments: see `arguments`."""
