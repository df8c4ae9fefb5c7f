"""An open adapter: its memory, its compiled kernels and its queue."""

from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ovenbird.backends.gpu.adapters import Adapter
from ovenbird.backends.gpu.process import GpuProcess, Handle
from ovenbird.backends.gpu.wgsl.shader import GRID_WIDTH, OPTIONAL_FEATURES, Shader
from ovenbird.backends.shared.buffers import ITEM, Storage
from ovenbird.base.errors import DeviceError

_VECTOR_BYTES = 16
_MAX_KEPT_READABLE = 64 << 20


@dataclass(eq=False)
class Resident(Storage):
    """Storage that has a buffer of its own on the device. Its `memory`, if any, is the host's copy."""

    handle: Handle | None = None


def handle_of(storage: Storage) -> Handle:
    assert isinstance(storage, Resident) and storage.handle
    return storage.handle


class Region(NamedTuple):
    """Some bytes of a buffer."""

    buffer: Handle
    offset: int
    size: int


class Write(NamedTuple):
    """Values of the host's, and their place in a buffer."""

    values: np.ndarray
    buffer: Handle
    offset: int = 0


class Copy(NamedTuple):
    """A region, and its place in another buffer."""

    source: Region
    buffer: Handle
    offset: int = 0


class Dispatch(NamedTuple):
    """A pipeline that is `bound` to its buffers, and the workgroups to run it on."""

    bound: Handle
    workgroups: int


@dataclass
class Submission:
    """Work for the device. It is done in the order of these fields, and after all earlier submissions."""

    writes: list[Write] = field(default_factory=list)
    dispatches: Handle | None = None  # from `Device.sequence`
    copies: list[Copy] = field(default_factory=list)
    reads: list[Region] = field(default_factory=list)


class Device:
    """An open adapter. Unless it is `portable`, kernels may use the optional features that the adapter has."""

    def __init__(self, adapter: Adapter, *, portable: bool) -> None:
        self.adapter = adapter
        self.features = frozenset() if portable else adapter.features & OPTIONAL_FEATURES
        self.binding_bytes = adapter.binding_bytes
        self.compiled: dict[Hashable, Any] = {}  # by the signature of a kernel
        self.process = GpuProcess(adapter.label)
        self.process.call("open", adapter.name, adapter.api, sorted(self.features))
        self._readable = self._buffer(ITEM, readable=True)  # results are copied here for the host

    def allocate(self, size: int) -> Handle:
        """A buffer of zeros."""
        if size > self.binding_bytes:
            limit = f"{self.adapter.label} takes at most {self.binding_bytes:,}"
            advice = "lower chunk_size, or image_tokens for a picture"
            raise DeviceError(f"one tensor needs {size:,} bytes, and {limit}; {advice}", field="device")
        return self._buffer(size, readable=False)

    def resident(self, size: int, memory: np.ndarray | None = None) -> Resident:
        return Resident(size, memory, self.allocate(size))

    def compile(self, shader: Shader) -> Handle:
        """A pipeline."""
        return self.process.create("compile", shader.source(), [each.written for each in shader.bindings.values()])

    def bind(self, pipeline: Handle, buffers: Sequence[Handle]) -> Handle:
        return self.process.create("bind", pipeline.number, [buffer.number for buffer in buffers])

    def sequence(self, dispatches: Sequence[Dispatch]) -> Handle:
        """Dispatches that can be submitted any number of times."""
        grids = [(bound.number, min(count, GRID_WIDTH), -(-count // GRID_WIDTH)) for bound, count in dispatches]
        return self.process.create("sequence", grids)

    def start(self, submission: Submission) -> None:
        """Submit work that reads nothing back, and do not wait for it."""
        self._submit(submission, [], None)

    def run(self, submission: Submission) -> np.ndarray:
        """Submit work, wait for it, and return the bytes of its reads, one after another."""
        total = sum(int(region.size) for region in submission.reads)
        readable = self._readable
        if total > readable.size:
            readable = self._buffer(total, readable=True)
            if total <= _MAX_KEPT_READABLE:
                self._readable = readable
        copies = []
        offset = 0
        for region in submission.reads:
            copies.append(Copy(region, readable, offset))
            offset += region.size
        return self._submit(submission, copies, (readable.number, max(total, ITEM)))[:total]

    def write(self, values: np.ndarray, buffer: Handle, offset: int = 0) -> None:
        self.run(Submission(writes=[Write(values, buffer, offset)]))

    def free_unused(self) -> None:
        """Give back the buffers that nothing refers to now, and not only with the next call."""
        with suppress(DeviceError):  # a lost device holds none
            self.run(Submission())

    def _buffer(self, size: int, *, readable: bool) -> Handle:
        size = max(1, -(-int(size) // _VECTOR_BYTES)) * _VECTOR_BYTES
        buffer = self.process.create("allocate", size, readable)
        buffer.size = size
        return buffer

    def _submit(self, submission: Submission, more: list[Copy], result: tuple[int, int] | None) -> np.ndarray:
        writes = [
            (buffer.number, int(offset), np.ascontiguousarray(values).reshape(-1).view(np.uint8))
            for values, buffer, offset in submission.writes
            if values.size
        ]
        dispatches = submission.dispatches.number if submission.dispatches else None
        copies = tuple(
            (source.buffer.number, int(source.offset), buffer.number, int(offset), int(source.size))
            for source, buffer, offset in submission.copies + more
            if source.size
        )
        return self.process.call("submit", writes, dispatches, copies, result)


_open: dict[tuple[Adapter, bool], Device] = {}


def open_device(adapter: Adapter, *, portable: bool = False) -> Device:
    """All models on an adapter share one device, and so its compiled kernels, until it fails."""
    device = _open.get((adapter, portable))
    if not (device and device.process.is_sound):
        device = _open[adapter, portable] = Device(adapter, portable=portable)
    return device
