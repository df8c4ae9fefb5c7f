"""The adapters of this machine, and an open one: its memory, its compiled kernels and its queue."""

import os
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from ovenbird.backends.gpu.wgsl.shader import GRID_WIDTH, Shader
from ovenbird.backends.shared.buffers import Storage
from ovenbird.base.code import code_digest
from ovenbird.base.errors import DeviceError

try:
    import wgpu
    from wgpu.backends.wgpu_native import ffi, lib
except ImportError as error:
    message = f"device='gpu' needs wgpu, which has wheels for x86-64 and 64-bit Arm ({error})"
    raise DeviceError(message, field="device") from error

Handle = Any  # one of wgpu's objects

_KINDS = {"DiscreteGPU": "discrete", "IntegratedGPU": "integrated", "Unknown": "unknown", "CPU": "software"}
_APIS = ("Metal", "Vulkan", "D3D12")  # best first, for a card that has several
_LEAST_LIMITS = {
    "max-storage-buffers-per-shader-stage": 16,
    "max-compute-workgroup-storage-size": 32768,
    "max-compute-invocations-per-workgroup": 256,
}
_MAX_BINDING = 1 << 30
_MAX_STAGED = 64 << 20
_VECTOR_BYTES = 16
_USAGE = wgpu.BufferUsage.STORAGE | wgpu.BufferUsage.COPY_SRC | wgpu.BufferUsage.COPY_DST


@dataclass(frozen=True)
class Adapter:
    """A GPU, or a driver that imitates one, as one graphics API offers it."""

    name: str
    kind: str
    api: str
    driver: str
    handle: Handle
    process: int = field(default_factory=os.getpid)  # the one that found it

    @property
    def label(self) -> str:
        return f"{self.name} on {self.api}"

    @property
    def has_subgroups(self) -> bool:
        return "subgroup" in self.handle.features


@cache
def adapters() -> tuple[Adapter, ...]:
    """Those that can run the kernels, best first."""
    found = []
    for handle in wgpu.gpu.enumerate_adapters_sync():
        info = handle.info
        if info["backend_type"] in _APIS and all(handle.limits[name] >= n for name, n in _LEAST_LIMITS.items()):
            kind = _KINDS.get(info["adapter_type"], "unknown")
            found.append(Adapter(info["device"], kind, info["backend_type"], info["description"], handle))
    return tuple(sorted(found, key=lambda each: (list(_KINDS.values()).index(each.kind), _APIS.index(each.api))))


def find_adapter(device: str) -> Adapter:
    """For "gpu" the best real GPU, and for "gpu:TEXT" the best adapter whose label contains the text."""
    text = device.partition(":")[2].casefold()
    for adapter in adapters():
        if text in adapter.label.casefold() if text else adapter.kind != "software":
            return adapter
    present = ", ".join(repr(f"gpu:{adapter.label}") for adapter in adapters())
    advice = f"use device='cpu', or one of {present}" if present else "install its driver, or use device='cpu'"
    subject = f"no GPU's name contains {text!r}" if text else "there is no GPU with Metal, Vulkan or Direct3D 12"
    raise DeviceError(f"{subject}; {advice}", field="device")


def list_devices() -> dict[str, str]:
    """The values that `device` can take, each with a description."""
    found = {f"gpu:{each.label}": f"{each.kind} adapter; {each.driver}".rstrip("; ") for each in adapters()}
    best = next((each for each in adapters() if each.kind != "software"), None)
    return {"gpu": best.label, **found} if best else found


def identity(adapter: Adapter) -> object:
    """All that decides what the kernels compute on an adapter."""
    code = code_digest("ovenbird.backends.gpu", "ovenbird.backends.shared")
    return adapter.label, adapter.driver, wgpu.__version__, code


@dataclass(eq=False)
class Resident(Storage):
    """Storage that has a buffer of its own on the device. Its `memory`, if any, is the host's copy."""

    handle: Handle = None


def handle_of(storage: Storage) -> Handle:
    assert isinstance(storage, Resident)
    return storage.handle


class Pipeline(NamedTuple):
    """A compiled shader, and the layout of its bindings."""

    handle: Handle
    layout: Handle


class Dispatch(NamedTuple):
    """A pipeline with its buffers, and the workgroups to run it on. `work` is roughly its multiplications."""

    pipeline: Handle
    bindings: Handle
    grid: tuple[int, int]
    work: int = 0


def grid_of(workgroups: int) -> tuple[int, int]:
    return min(workgroups, GRID_WIDTH), -(-workgroups // GRID_WIDTH)


class Device:
    """An open adapter. `binding_bytes` is the most that a kernel can see of one buffer."""

    def __init__(self, adapter: Adapter, *, subgroups: bool) -> None:
        self.adapter = adapter
        self.subgroups = subgroups
        with self.errors():
            self.handle = adapter.handle.request_device_sync(required_features=["subgroup"] if subgroups else [])
        limits = self.handle.limits
        self.binding_bytes = min(limits["max-storage-buffer-binding-size"], limits["max-buffer-size"], _MAX_BINDING)
        self.compiled: dict[Hashable, Any] = {}  # by the signature of a kernel
        self._staged = 0

    @contextmanager
    def errors(self) -> Iterator[None]:
        """Turn wgpu's errors into ours. It reports a request that failed later as a `RuntimeError`."""
        if os.getpid() != self.adapter.process:
            advice = "open the model only after the fork, or start workers with 'spawn'"
            raise DeviceError(f"a GPU cannot be used by a process that was forked after it was opened; {advice}")
        try:
            yield
        except (wgpu.GPUError, RuntimeError) as error:
            cause = str(error).strip().rpartition("\n")[2].strip()
            if isinstance(error, wgpu.GPUOutOfMemoryError):
                advice = "close other programs, lower cache_memory or chunk_size, or set offload_layers"
                raise DeviceError(f"{self.adapter.label} is out of memory; {advice}", field="device") from error
            open_device.cache_clear()  # it may be lost, so the next model opens it anew
            advice = "open the model again, or use device='cpu'"
            raise DeviceError(f"{self.adapter.label} failed ({cause}); {advice}", field="device") from error

    def allocate(self, size: int) -> Handle:
        """A buffer of zeros."""
        if size > self.binding_bytes:
            limit = f"{self.adapter.label} takes at most {self.binding_bytes:,}"
            advice = "lower chunk_size, or image_tokens for a picture"
            raise DeviceError(f"one tensor needs {size:,} bytes, and {limit}; {advice}", field="device")
        return self.handle.create_buffer(size=max(1, -(-size // _VECTOR_BYTES)) * _VECTOR_BYTES, usage=_USAGE)

    def resident(self, size: int, memory: np.ndarray | None = None) -> Resident:
        return Resident(size, memory, self.allocate(size))

    def allocate_readable(self, size: int) -> Handle:
        """A buffer that results are copied to, for `finish`."""
        return self.handle.create_buffer(size=size, usage=wgpu.BufferUsage.MAP_READ | wgpu.BufferUsage.COPY_DST)

    def write(self, buffer: Handle, values: np.ndarray, offset: int = 0) -> None:
        """The write comes after all that has been submitted, and before all that has not."""
        if values.size:
            self.handle.queue.write_buffer(buffer, offset, np.ascontiguousarray(values).reshape(-1).view(np.uint8))

    def upload(self, buffer: Handle, values: np.ndarray, offset: int = 0) -> None:
        """A `write` among many large ones. wgpu keeps a copy of each until the queue has moved on."""
        self.write(buffer, values, offset)
        self._staged += values.nbytes
        if self._staged > _MAX_STAGED:
            self._staged = 0
            self.wait(buffer)

    def wait(self, buffer: Handle) -> None:
        """Until all that was written to a buffer, or submitted, is done."""
        self.download([(buffer, 0, 4)])

    def download(self, parts: Sequence[tuple[Handle, int, int]]) -> np.ndarray:
        """The bytes of each (buffer, offset, size), one after another."""
        return self.finish(self.commands(), parts, self.allocate_readable(sum(size for _, _, size in parts)))

    def commands(self, dispatches: Sequence[Dispatch] = ()) -> Handle:
        """A command encoder that starts with these dispatches.

        They are most of the host's work in a step, so they go straight to the C library, past wgpu's Python wrappers.
        It reports their errors only when the commands are finished, so none is missed.
        """
        commands = self.handle.create_command_encoder()
        if dispatches:
            computing = commands.begin_compute_pass()
            native = computing._internal
            for pipeline, bindings, (width, height), _ in dispatches:
                lib.wgpuComputePassEncoderSetPipeline(native, pipeline._internal)
                lib.wgpuComputePassEncoderSetBindGroup(native, 0, bindings._internal, 0, ffi.NULL)
                lib.wgpuComputePassEncoderDispatchWorkgroups(native, width, height, 1)
            computing.end()
        return commands

    def submit(self, commands: Handle) -> None:
        self.handle.queue.submit([commands.finish()])

    def finish(self, commands: Handle, parts: Sequence[tuple[Handle, int, int]], readable: Handle) -> np.ndarray:
        """Submit the commands, wait for them, and `download` the parts in the same submission."""
        total = 0
        for buffer, offset, size in parts:
            commands.copy_buffer_to_buffer(buffer, offset, readable, total, size)
            total += size
        self.submit(commands)
        readable.map_sync("READ_NOSYNC", 0, total)  # a plain READ would make a submission of its own
        content = np.frombuffer(readable.read_mapped(0, total), np.uint8)
        readable.unmap()
        return content

    def compile(self, shader: Shader) -> Pipeline:
        kinds = ["storage" if binding.written else "read-only-storage" for binding in shader.bindings.values()]
        entries = [
            {"binding": number, "visibility": wgpu.ShaderStage.COMPUTE, "buffer": {"type": kind}}
            for number, kind in enumerate(kinds)
        ]
        layout = self.handle.create_bind_group_layout(entries=entries)
        stage = {"module": self.handle.create_shader_module(code=shader.source()), "entry_point": "main"}
        whole = self.handle.create_pipeline_layout(bind_group_layouts=[layout])
        return Pipeline(self.handle.create_compute_pipeline(layout=whole, compute=stage), layout)

    def bind(self, pipeline: Pipeline, buffers: Sequence[Handle]) -> Handle:
        entries = [{"binding": number, "resource": {"buffer": buffer}} for number, buffer in enumerate(buffers)]
        return self.handle.create_bind_group(layout=pipeline.layout, entries=entries)


@cache
def open_device(adapter: Adapter, *, subgroups: bool) -> Device:
    """All models on an adapter share one device, and so its compiled kernels."""
    return Device(adapter, subgroups=subgroups)
