"""The paged cache in the device's memory."""

import math
from collections.abc import Callable, Mapping, Sequence, Set

import numpy as np

from ovenbird.backends.cache import PAGE_TOKENS, CacheLayout, Group
from ovenbird.backends.gpu.device import Copy, Device, Region, Resident, Submission, Write, handle_of
from ovenbird.backends.gpu.kernels.pages import Pages, QuantisedPages
from ovenbird.backends.shared.buffers import ITEM, Storage, fixed_lengths
from ovenbird.base.errors import DeviceError

_FIRST_PAGES = 4
_GROWTH = 1.5


def fit_layout(layout: CacheLayout, device: Device, *, quantised: bool) -> CacheLayout:
    """The layout with no more pages than one binding holds of each array."""
    capacities = []
    for group, capacity in zip(layout.groups, layout.capacities, strict=True):
        largest = max(_page_bytes(group, name, quantised) for name in group.arrays)
        if 2 * largest > device.binding_bytes:
            raise DeviceError(f"a page of this model's cache is too large for {device.adapter.label}", field="device")
        capacities.append(min(capacity, device.binding_bytes // largest))
    return CacheLayout(layout.groups, tuple(capacities))


def _pages(storage: Storage, name: str, shape: tuple[int, ...], quantised: bool) -> Pages:
    heads, size = shape
    return (QuantisedPages if quantised else Pages)(storage, heads, size, transposed=not name.endswith(".values"))


def _page_bytes(group: Group, name: str, quantised: bool) -> int:
    shape = group.arrays[name]
    return ITEM * (math.prod(shape) if group.recurrent else _pages(Storage(0), name, shape, quantised).page_words)


class GpuCache:
    """A paged cache with one buffer for each array.

    A GPU's memory is taken whole when it is allocated, so the buffers start small and are replaced by larger ones as
    later pages come into use. `unbind` is called first, to drop whatever refers to the old ones.
    """

    def __init__(
        self, device: Device, layout: CacheLayout, unbind: Callable[[Set[Storage]], None], *, quantised: bool
    ) -> None:
        self.layout = layout
        self._unbind = unbind
        self._device = device
        self._committed = [0] * len(layout.groups)
        self._page_bytes = {name: _page_bytes(g, name, quantised) for g in layout.groups for name in g.arrays}
        self.storages = {name: Resident(0) for name in self._page_bytes}
        self.pages = {
            name: _pages(self.storages[name], name, shape, quantised)
            for group in layout.groups
            if not group.recurrent
            for name, shape in group.arrays.items()
        }
        # WebGPU cannot copy within one buffer, so a page goes by way of this one.
        self._spare = device.resident(max(self._page_bytes.values(), default=0))
        for group in range(len(layout.groups)):
            self.commit(group, [0])

    def commit(self, group: int, pages: Sequence[int]) -> None:
        """Call this before the pages are touched."""
        if max(pages) < self._committed[group]:
            return
        described = self.layout.groups[group]
        least = 2 if described.recurrent else _FIRST_PAGES
        wanted = max(max(pages) + 1, least, int(self._committed[group] * _GROWTH))
        count = min(wanted, self.layout.capacities[group])
        self._unbind({self.storages[name] for name in described.arrays})
        for name in described.arrays:
            storage = self.storages[name]
            size = count * self._page_bytes[name]
            if size > storage.size:  # not so if memory ran out halfway through an earlier call
                self._enlarge(storage, size)
        self._committed[group] = count

    def release(self) -> None:
        for storage in (self._spare, *self.storages.values()):
            storage.handle = None

    def copy(self, group: int, source: int, target: int) -> None:
        self.commit(group, (source, target))
        spare = handle_of(self._spare)
        copies = []
        for name in self.layout.groups[group].arrays:
            buffer, offset, size = self._region(name, target)
            copies += [Copy(self._region(name, source), spare), Copy(Region(spare, 0, size), buffer, offset)]
        self._device.start(Submission(copies=copies))

    def read(self, group: int, table: Sequence[int], start: int, stop: int) -> dict[str, np.ndarray]:
        described = self.layout.groups[group]
        arrays = described.arrays.items()
        if described.recurrent:
            self.commit(group, table[:1])
            return {name: self._download(name, table[:1]).view(np.float32).reshape(shape) for name, shape in arrays}
        if start == stop:
            return {name: np.empty((0, *shape), np.float16) for name, shape in arrays}
        pages, rows = _locate(table, start, stop)
        self.commit(group, pages)
        found = {}
        for name, (heads, _) in arrays:
            words = np.ascontiguousarray(self._by_token(name, self._download(name, pages))[rows])
            found[name] = self.pages[name].decode(words.reshape(stop - start, heads, -1))
        return found

    def write(self, group: int, table: Sequence[int], start: int, arrays: Mapping[str, np.ndarray]) -> None:
        described = self.layout.groups[group]
        if described.recurrent:
            self.commit(group, table[:1])
            for name in described.arrays:
                self._upload(name, table[:1], arrays[name].astype(np.float32))
        elif count := len(arrays[next(iter(described.arrays))]):
            pages, rows = _locate(table, start, start + count)
            self.commit(group, pages)
            for name in described.arrays:
                stored = self._download(name, pages)  # the first and the last may have other rows to keep
                by_token = self._by_token(name, stored)
                by_token[rows] = self.pages[name].encode(arrays[name]).reshape(count, *by_token.shape[2:])
                self._upload(name, pages, stored)

    def _region(self, name: str, page: int) -> Region:
        size = self._page_bytes[name]
        return Region(handle_of(self.storages[name]), page * size, size)

    def _enlarge(self, storage: Resident, size: int) -> None:
        larger = self._device.allocate(size)
        if storage.handle:  # this is waited for, so that the old buffer is freed before the next one is made
            self._device.run(Submission(copies=[Copy(Region(storage.handle, 0, storage.size), larger)]))
        storage.handle = larger
        storage.size = size

    def _by_token(self, name: str, stored: np.ndarray) -> np.ndarray:
        """A view of downloaded pages with the axes of `Pages.words`."""
        words = self.pages[name].words
        strides = [ITEM * stride for stride in words.strides]
        return np.ndarray((len(stored), *fixed_lengths(words.shape[1:])), np.int32, stored, 0, strides)

    def _download(self, name: str, pages: Sequence[int]) -> np.ndarray:
        """[page, byte]"""
        reads = [self._region(name, page) for page in pages]
        return self._device.run(Submission(reads=reads)).reshape(len(pages), -1)

    def _upload(self, name: str, pages: Sequence[int], stored: np.ndarray) -> None:
        buffer = handle_of(self.storages[name])
        contents = zip(pages, stored.reshape(len(pages), -1), strict=True)
        self._device.run(Submission([Write(content, buffer, page * content.nbytes) for page, content in contents]))


def _locate(table: Sequence[int], start: int, stop: int) -> tuple[Sequence[int], tuple[np.ndarray, np.ndarray]]:
    """The pages that hold these positions, and for each position its number among them and its token there."""
    pages = table[start // PAGE_TOKENS : -(-stop // PAGE_TOKENS)]
    return pages, np.divmod(np.arange(stop - start) + start % PAGE_TOKENS, PAGE_TOKENS)
