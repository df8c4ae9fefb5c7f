"""The GPU process: a script that makes all the calls of wgpu, at the request of `process.py`.

It imports nothing of Ovenbird, so that it starts quickly. Objects are known by numbers that the other side chooses.
"""

import json
import marshal
import os
import signal
import struct
import sys
import time
from collections.abc import Sequence
from typing import Any, BinaryIO

import wgpu
from wgpu.backends.wgpu_native import ffi, lib
from wgpu.backends.wgpu_native._api import libf  # `lib`, with its errors raised

Copy = tuple[int, int, int, int, int]  # a buffer and an offset to copy from, the same to copy to, and a size

_REQUEST = struct.Struct("=Q")  # both are described in `process.py`
_REPLY = struct.Struct("=BdQ")
_DONE, _OUT_OF_MEMORY, _FAILED = range(3)

_STORAGE = wgpu.BufferUsage.STORAGE | wgpu.BufferUsage.COPY_SRC | wgpu.BufferUsage.COPY_DST
_READABLE = wgpu.BufferUsage.MAP_READ | wgpu.BufferUsage.COPY_DST

# Looking these up takes as long as calling them.
_set_pipeline = lib.wgpuComputePassEncoderSetPipeline
_set_bindings = lib.wgpuComputePassEncoderSetBindGroup
_dispatch = lib.wgpuComputePassEncoderDispatchWorkgroups
_NULL = ffi.NULL


class Driver:
    """One device and its objects. Each public method is a request, and may return the bytes of its reply."""

    def __init__(self) -> None:
        self.objects: dict[int, Any] = {}
        self.seconds_waited = 0.0
        self._last_work: object = None
        self._ahead: dict[object, Any] = {}
        self._mapped: Any = None
        self._map_statuses: list[int] = []
        self._on_mapped = ffi.callback(
            "void(WGPUMapAsyncStatus, WGPUStringView, void *, void *)",
            lambda status, *_: self._map_statuses.append(status),
        )
        self._map_callback = ffi.new(
            "WGPUBufferMapCallbackInfo *",
            {"mode": lib.WGPUCallbackMode_AllowProcessEvents, "callback": self._on_mapped},
        )

    def describe_adapters(self) -> bytes:
        found = [
            {**adapter.info, "features": list(adapter.features), "limits": adapter.limits, "wgpu": wgpu.__version__}
            for adapter in wgpu.gpu.enumerate_adapters_sync()
        ]
        return json.dumps(found).encode()

    def open(self, name: str, api: str, features: list[str]) -> None:
        for adapter in wgpu.gpu.enumerate_adapters_sync():
            if (adapter.info["device"], adapter.info["backend_type"]) == (name, api):
                self._device = adapter.request_device_sync(required_features=features)
                return
        raise RuntimeError("the adapter is gone")

    def allocate(self, number: int, size: int, readable: bool) -> None:
        self.objects[number] = self._device.create_buffer(size=size, usage=_READABLE if readable else _STORAGE)

    def compile(self, number: int, source: str, written: Sequence[bool]) -> None:
        """`written` tells for each of the shader's bindings whether it writes there."""
        kinds = ["storage" if each else "read-only-storage" for each in written]
        entries = [
            {"binding": place, "visibility": wgpu.ShaderStage.COMPUTE, "buffer": {"type": kind}}
            for place, kind in enumerate(kinds)
        ]
        layout = self._device.create_bind_group_layout(entries=entries)
        stage = {"module": self._device.create_shader_module(code=source), "entry_point": "main"}
        whole = self._device.create_pipeline_layout(bind_group_layouts=[layout])
        self.objects[number] = self._device.create_compute_pipeline(layout=whole, compute=stage), layout

    def bind(self, number: int, compiled: int, buffers: Sequence[int]) -> None:
        pipeline, layout = self.objects[compiled]
        entries = [{"binding": place, "resource": {"buffer": self.objects[each]}} for place, each in enumerate(buffers)]
        self.objects[number] = pipeline, self._device.create_bind_group(layout=layout, entries=entries)

    def sequence(self, number: int, dispatches: Sequence[tuple[int, int, int]]) -> None:
        self.objects[number] = [(*self.objects[bound], width, height) for bound, width, height in dispatches]

    def release(self, numbers: Sequence[int]) -> None:
        self._ahead.clear()
        for number in numbers:
            self.objects.pop(number, None)  # it is absent if it could not be made

    def submit(
        self,
        writes: Sequence[tuple[int, int, bytes]],
        sequence: int | None,
        copies: tuple[Copy, ...],
        result: tuple[int, int] | None,
    ) -> Any:
        """A `result` is a readable buffer and a size. Its bytes are returned once all the work is done.

        WebGPU cannot replay commands. But one step of decoding has the same as the last, so when they repeat, those
        of the next step are recorded while the device works.
        """
        for buffer, offset, content in writes:
            target = self.objects[buffer]._internal
            libf.wgpuQueueWriteBuffer(self._device.queue._internal, target, offset, content, len(content))
        work = (sequence, copies)
        self._device.queue.submit([self._ahead.pop(work, None) or self._record(*work)])
        if sequence is not None and work == self._last_work:
            self._ahead = {work: self._record(*work)}
        self._last_work = work
        return self._map(*result) if result else None

    def unmap(self) -> None:
        """The bytes that `submit` has returned are no longer needed."""
        if self._mapped:
            lib.wgpuBufferUnmap(self._mapped)
            self._mapped = None

    def _record(self, sequence: int | None, copies: Sequence[Copy]) -> Any:
        """Dispatches are most of the host's work, so they go straight to the C library, past wgpu's Python wrappers.

        It reports their errors only when the commands are finished, so none is missed.
        """
        commands = self._device.create_command_encoder()
        if sequence is not None:
            computing = commands.begin_compute_pass()
            native = computing._internal
            for pipeline, bindings, width, height in self.objects[sequence]:
                _set_pipeline(native, pipeline._internal)
                _set_bindings(native, 0, bindings._internal, 0, _NULL)
                _dispatch(native, width, height, 1)
            computing.end()
        for source, start, target, offset, size in copies:
            commands.copy_buffer_to_buffer(self.objects[source], start, self.objects[target], offset, size)
        return commands.finish()

    def _map(self, readable: int, size: int) -> Any:
        """The wrappers would wait by way of a second thread, and make a submission and a copy of their own."""
        buffer = self.objects[readable]._internal
        lib.wgpuBufferMapAsync(buffer, lib.WGPUMapMode_Read, 0, size, self._map_callback[0])
        started = time.perf_counter()
        while not self._map_statuses:
            lib.wgpuDevicePoll(self._device._internal, True, ffi.NULL)
        self.seconds_waited += time.perf_counter() - started
        if self._map_statuses.pop() != lib.WGPUMapAsyncStatus_Success:
            raise RuntimeError("its results could not be read")
        self._mapped = buffer
        return ffi.buffer(lib.wgpuBufferGetConstMappedRange(buffer, 0, size), size)


def serve(requests: BinaryIO, replies: BinaryIO) -> None:
    """Until the other side closes its end."""
    driver = Driver()
    while header := requests.read(_REQUEST.size):
        released, method, arguments = marshal.loads(requests.read(*_REQUEST.unpack(header)))
        if released:
            driver.release(released)
        try:
            content = getattr(driver, method)(*arguments) or b""
            status = _DONE
        except (wgpu.GPUError, RuntimeError) as error:
            content = str(error).encode()
            status = _OUT_OF_MEMORY if isinstance(error, wgpu.GPUOutOfMemoryError) else _FAILED
        replies.write(_REPLY.pack(status, driver.seconds_waited, len(content)))
        replies.write(content)
        replies.flush()
        driver.unmap()


def main() -> None:
    # A console or a service manager signals every process, and the other side may still need this one as it stops.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    pipe = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # so that nothing that a driver prints gets among the replies
    serve(sys.stdin.buffer, pipe)


if __name__ == "__main__":
    main()
