"""The paged cache in the device's memory."""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from ovenbird.backends.cache import FLOAT16_MAX, PAGE_TOKENS, CacheLayout, Group
from ovenbird.backends.gpu.device import Device, Resident
from ovenbird.backends.gpu.kernels.pages import page_words, paged
from ovenbird.backends.shared.buffers import ITEM, Buffer, dense_strides
from ovenbird.base.errors import DeviceError

_FIRST_PAGES = 4
_GROWTH = 1.5


def fit_layout(layout: CacheLayout, device: Device) -> CacheLayout:
    """The layout with no more pages than one binding holds of each array."""
    capacities = []
    for group, capacity in zip(layout.groups, layout.capacities, strict=True):
        largest = max(_page_bytes(group, name) for name in group.arrays)
        if 2 * largest > device.binding_bytes:
            raise DeviceError(f"a page of this model's cache is too large for {device.adapter.label}", field="device")
        capacities.append(min(capacity, device.binding_bytes // largest))
    return CacheLayout(layout.groups, tuple(capacities))


def _page_bytes(group: Group, name: str) -> int:
    shape = group.arrays[name]
    return ITEM * (math.prod(shape) if group.recurrent else page_words(*shape))


class GpuCache:
    """A paged cache with one buffer for each array.

    A GPU's memory is taken whole when it is allocated, so the buffers start small and are replaced by larger ones as
    later pages come into use. `unbind` is called first, to drop whatever refers to the old ones.
    """

    def __init__(self, device: Device, layout: CacheLayout, unbind: Callable[[], None]) -> None:
        self.layout = layout
        self._unbind = unbind
        self._device = device
        self._pages = [0] * len(layout.groups)
        self._storages = {name: Resident(0) for group in layout.groups for name in group.arrays}
        self._buffers = {name: self._describe(group, name) for group in layout.groups for name in group.arrays}
        # WebGPU cannot copy within one buffer, so a page goes by way of this one.
        largest = max((_page_bytes(group, name) for group in layout.groups for name in group.arrays), default=0)
        self._spare = device.allocate(largest)
        for group in range(len(layout.groups)):
            self.commit(group, [0])

    def pages(self, name: str) -> Buffer:
        """One of `Group.arrays`, as kernels index it."""
        return self._buffers[name]

    def commit(self, group: int, pages: Sequence[int]) -> None:
        """Call this before the pages are touched."""
        if max(pages) < self._pages[group]:
            return
        described = self.layout.groups[group]
        least = 2 if described.recurrent else _FIRST_PAGES
        count = min(max(max(pages) + 1, least, int(self._pages[group] * _GROWTH)), self.layout.capacities[group])
        self._unbind()
        for name in described.arrays:
            storage = self._storages[name]
            size = count * _page_bytes(described, name)
            if size > storage.size:  # not so if memory ran out halfway through an earlier call
                self._enlarge(storage, size)
        self._pages[group] = count

    def release(self) -> None:
        self._spare = None
        for storage in self._storages.values():
            storage.handle = None

    def copy(self, group: int, source: int, target: int) -> None:
        described = self.layout.groups[group]
        with self._device.errors():
            self.commit(group, (source, target))
            commands = self._device.commands()
            for name in described.arrays:
                size = _page_bytes(described, name)
                commands.copy_buffer_to_buffer(self._storages[name].handle, source * size, self._spare, 0, size)
                commands.copy_buffer_to_buffer(self._spare, 0, self._storages[name].handle, target * size, size)
            self._device.submit(commands)

    def read(self, group: int, table: Sequence[int], start: int, stop: int) -> dict[str, np.ndarray]:
        described = self.layout.groups[group]
        pages = table[:1] if described.recurrent else table[start // PAGE_TOKENS : -(-stop // PAGE_TOKENS)]
        if not len(pages):
            return {name: np.empty((0, *shape), np.float16) for name, shape in described.arrays.items()}
        with self._device.errors():
            stored = self._download(group, pages)
        if described.recurrent:
            return {name: stored[name].view(np.float32).reshape(shape) for name, shape in described.arrays.items()}
        rows = np.divmod(np.arange(stop - start) + start % PAGE_TOKENS, PAGE_TOKENS)
        return {
            name: self._by_token(name, stored[name])[rows].reshape(stop - start, heads, -1)[..., :size]
            for name, (heads, size) in described.arrays.items()
        }

    def write(self, group: int, table: Sequence[int], start: int, arrays: Mapping[str, np.ndarray]) -> None:
        described = self.layout.groups[group]
        with self._device.errors():
            if described.recurrent:
                self._upload(group, table[:1], {name: arrays[name].astype(np.float32) for name in described.arrays})
            elif count := len(arrays[next(iter(described.arrays))]):
                pages = table[start // PAGE_TOKENS : -(-(start + count) // PAGE_TOKENS)]
                stored = self._download(group, pages)  # the first and the last may have other rows to keep
                rows = np.divmod(np.arange(count) + start % PAGE_TOKENS, PAGE_TOKENS)
                for name, (heads, size) in described.arrays.items():
                    padded = np.pad(arrays[name].clip(-FLOAT16_MAX, FLOAT16_MAX), ((0, 0), (0, 0), (0, -size % 4)))
                    self._by_token(name, stored[name])[rows] = padded.reshape(count, heads, -1, 4)
                self._upload(group, pages, stored)

    def _describe(self, group: Group, name: str) -> Buffer:
        shape = group.arrays[name]
        if group.recurrent:
            return Buffer(self._storages[name], (1, *shape), dense_strides((1, *shape)))
        return paged(self._storages[name], *shape, transposed=not name.endswith(".values"))

    def _enlarge(self, storage: Resident, size: int) -> None:
        larger = self._device.allocate(size)
        if storage.size:
            commands = self._device.commands()
            commands.copy_buffer_to_buffer(storage.handle, 0, larger, 0, storage.size)
            self._device.submit(commands)
            self._device.wait(larger)  # so that the old buffer is freed before the next one is made
        storage.handle = larger
        storage.size = size

    def _by_token(self, name: str, stored: np.ndarray) -> np.ndarray:
        """A view of downloaded pages as float16 [page, token, head, quad, 4]."""
        buffer = self._buffers[name]
        shape = (len(stored), *buffer.shape[1:-1], 4)
        strides = (*(ITEM * stride for stride in buffer.strides[:-1]), 2)
        return np.lib.stride_tricks.as_strided(stored.view(np.float16), shape, strides)  # type: ignore[arg-type]

    def _download(self, group: int, pages: Sequence[int]) -> dict[str, np.ndarray]:
        """Each array's bytes [page, byte]."""
        self.commit(group, pages)
        described = self.layout.groups[group]
        stored = {}
        for name in described.arrays:
            size = _page_bytes(described, name)
            parts = [(self._storages[name].handle, page * size, size) for page in pages]
            stored[name] = self._device.download(parts).reshape(len(pages), size)
        return stored

    def _upload(self, group: int, pages: Sequence[int], stored: Mapping[str, np.ndarray]) -> None:
        self.commit(group, pages)
        for name, values in stored.items():
            for page, content in zip(pages, values.reshape(len(pages), -1), strict=True):
                self._device.upload(self._storages[name].handle, content, page * content.nbytes)
