"""What every kernel has, and how it becomes a pipeline."""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from dataclasses import dataclass, fields

from ovenbird.backends.gpu.batch_words import BatchWords, Sizes
from ovenbird.backends.gpu.device import Device, Pipeline
from ovenbird.backends.gpu.wgsl.arrays import Indices, unravel
from ovenbird.backends.gpu.wgsl.control import return_if, thread, workgroup
from ovenbird.backends.gpu.wgsl.shader import Shader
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


def signature(value: object, storages: dict[Storage, int]) -> Hashable:
    """All that decides a kernel's source. Its storages are numbered in `storages`, as they are met."""
    if isinstance(value, Buffer):
        return storages.setdefault(value.storage, len(storages)), value.shape, value.strides, value.offset
    if isinstance(value, Kernel):
        return type(value), *(signature(getattr(value, field.name), storages) for field in fields(value))
    if isinstance(value, tuple):
        return tuple(signature(item, storages) for item in value)
    return value


def write_shader(kernel: Kernel, batch: BatchWords, *, subgroups: bool) -> Shader:
    shader = Shader(kernel.threads, subgroups=subgroups)
    with shader.writing():
        kernel.run(batch)
    return shader


def compile_kernel(device: Device, kernel: Kernel, batch: BatchWords) -> tuple[Pipeline, list[Storage]]:
    """The kernel's pipeline, and the storage for each of its bindings."""
    numbers: dict[Storage, int] = {}
    key = signature((kernel, batch), numbers)
    if key not in device.compiled:
        shader = write_shader(kernel, batch, subgroups=device.subgroups)
        # A storage that is no argument is a constant of the shader's own, such as a codebook.
        bound = [numbers.get(binding.storage, binding.storage) for binding in shader.bindings.values()]
        device.compiled[key] = device.compile(shader), bound
    pipeline, bound = device.compiled[key]
    arguments = list(numbers)
    return pipeline, [arguments[each] if isinstance(each, int) else each for each in bound]
