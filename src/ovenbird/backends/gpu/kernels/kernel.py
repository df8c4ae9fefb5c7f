"""What every kernel has, and how it becomes a pipeline."""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from dataclasses import dataclass, fields

from ovenbird.backends.gpu.batch_words import BatchWords, Sizes
from ovenbird.backends.gpu.device import Device
from ovenbird.backends.gpu.process import Handle
from ovenbird.backends.gpu.wgsl.arrays import Indices, unravel
from ovenbird.backends.gpu.wgsl.control import loop, return_if, thread, workgroup
from ovenbird.backends.gpu.wgsl.shader import Shader, shader
from ovenbird.backends.gpu.wgsl.values import Value
from ovenbird.backends.shared.buffers import Buffer, Extent, Storage, extent_of
from ovenbird.graph.node import Shape


@dataclass(frozen=True)
class Kernel(ABC):
    """A compute shader and its arguments. Kernels that differ only in their buffers' storage share one pipeline."""

    @property
    def threads(self) -> int:
        """The size of a workgroup."""
        return 64

    @abstractmethod
    def workgroups(self, sizes: Sizes) -> int:
        """How many to dispatch. An op may have a kernel for each size of batch, and the others then answer 0."""

    def work(self, sizes: Sizes) -> int:
        """Roughly the multiplications in a dispatch, if they are many."""
        return 0

    @abstractmethod
    def run(self, batch: BatchWords) -> None:
        """Write what each thread does."""


@dataclass(frozen=True)
class ForEach(Kernel):
    """A kernel with one thread for each index of a shape."""

    @property
    @abstractmethod
    def shape(self) -> Shape: ...

    @abstractmethod
    def compute(self, batch: BatchWords, index: Indices) -> None: ...

    @property
    def extent(self) -> Extent:
        return extent_of(self.shape)

    def workgroups(self, sizes: Sizes) -> int:
        return -(-sizes.length(self.extent) // self.threads)

    def run(self, batch: BatchWords) -> None:
        number = workgroup() * self.threads + thread()
        return_if(number >= batch.length(self.extent))
        self.compute(batch, unravel(number, self.shape))

    def run_token(self, batch: BatchWords, token: Value) -> None:
        """Write how one workgroup does all of a token's work."""
        with loop(thread(), self.extent.rows, shader().threads) as number:
            self.compute(batch, (token, *unravel(number, self.shape)[1:]))


def signature(value: object, storages: dict[Storage, int]) -> Hashable:
    """All that decides a kernel's source. Its storages are numbered in `storages`, as they are met."""
    if isinstance(value, Storage):
        return storages.setdefault(value, len(storages))
    if isinstance(value, Buffer):
        return signature(value.storage, storages), value.shape, value.strides, value.offset
    if isinstance(value, Kernel):
        return type(value), *(signature(getattr(value, field.name), storages) for field in fields(value))
    if isinstance(value, tuple):
        return type(value), *(signature(item, storages) for item in value)
    return value


def storages_of(value: object) -> list[Storage]:
    """Those that a kernel, or a tuple of kernels and buffers, refers to."""
    found: dict[Storage, int] = {}
    signature(value, found)
    return list(found)


def write_shader(kernel: Kernel, batch: BatchWords, features: frozenset[str]) -> Shader:
    written = Shader(kernel.threads, features)
    with written.writing():
        kernel.run(batch)
    return written


def compile_kernel(device: Device, kernel: Kernel, batch: BatchWords) -> tuple[Handle, list[Storage]]:
    """The kernel's pipeline, and the storage for each of its bindings."""
    numbers: dict[Storage, int] = {}
    key = signature((kernel, batch), numbers)
    if key not in device.compiled:
        written = write_shader(kernel, batch, device.features)
        # A storage that is no argument is a constant of the shader's own, such as a codebook.
        bound = [numbers.get(binding.storage, binding.storage) for binding in written.bindings.values()]
        device.compiled[key] = device.compile(written), bound
    pipeline, bound = device.compiled[key]
    arguments = list(numbers)
    return pipeline, [arguments[each] if isinstance(each, int) else each for each in bound]
