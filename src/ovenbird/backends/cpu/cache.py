"""The cache's pages, laid out for the kernels."""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from ovenbird.backends.batch import Batch, Span
from ovenbird.backends.cache import PAGE_TOKENS, CacheLayout, HostCache, page_rows
from ovenbird.backends.cpu.kernels.pages import HeadLayout, PageLayout, StoreKeys
from ovenbird.backends.cpu.kernels.recurrent import CopyStates
from ovenbird.backends.cpu.plan import Step
from ovenbird.backends.shared.buffers import Extent
from ovenbird.backends.shared.quantised_cache import SCALE_GROUP, quantise_rows
from ovenbird.base.reservation import Reservation
from ovenbird.graph import Axis
from ovenbird.graph.ops import KVSlot, Slot

_SKEW = 4096 + 64  # pages of a round size would all fall in the same sets of the processor's caches
_LINE_BYTES = 64
_SCALES = ".scales"


class CpuCache(HostCache):
    """The paged cache as the kernels read it.

    A page has all of its group's slots side by side, so memory fills from one end and huge pages waste little.
    """

    def __init__(self, layout: CacheLayout, run: Callable[[list[Step], Batch], None], *, quantised: bool) -> None:
        self.layout = layout
        self.quantised = quantised
        self._run = run
        self.pages = {}
        self._regions: list[np.ndarray] = []
        self._reservations: list[Reservation] = []
        self._places: dict[Slot, tuple[int, int]] = {}
        for group, capacity in zip(layout.groups, layout.capacities, strict=True):
            sizes = [self._bytes_of(slot) for slot in group.slots]
            stride = sum(sizes) + _SKEW
            self._reservations.append(Reservation(capacity * stride))
            region = self._reservations[-1].memory.reshape(capacity, stride)
            self._regions.append(region)
            for slot, part in zip(group.slots, np.split(region, np.cumsum(sizes), axis=1), strict=False):
                self._places[slot] = part.ctypes.data, stride
                self._name_arrays(slot, part)

    def page_layout(self, slot: KVSlot) -> PageLayout:
        return PageLayout.of(slot, quantised=self.quantised)

    def rows_of(self, slot: Slot) -> tuple[int, int]:
        """The address of the slot's share of page 0, and the bytes between pages."""
        return self._places[slot]

    def commit(self, group: int, pages: Sequence[int]) -> None:
        """Call this before the pages are touched."""
        reservation = self._reservations[group]
        if not reservation.complete:
            reservation.commit((max(pages, default=-1) + 1) * self._regions[group].shape[1])

    def release(self) -> None:
        self._reservations.clear()
        self.pages.clear()
        self._regions.clear()
        self._places.clear()

    def copy(self, group: int, source: int, target: int) -> None:
        self.commit(group, (source, target))
        pages = self._regions[group]
        if not self.layout.groups[group].recurrent:
            pages[target] = pages[source]
            return
        step = Step("copy", CopyStates(), pages=(pages.ctypes.data, pages.shape[1]), source=source, target=target)
        self._run([step], Batch([Span([0], 0, [])]))

    def read(self, group: int, table: Sequence[int], start: int, stop: int) -> dict[str, np.ndarray]:
        self.commit(group, table)
        arrays = super().read(group, table, start, stop)
        if self.quantised and not self.layout.groups[group].recurrent:
            rows = page_rows(table, start, stop)
            for name, integers in arrays.items():
                scales = self.pages[name + _SCALES][rows].repeat(SCALE_GROUP, axis=-1)
                arrays[name] = integers * scales[..., : integers.shape[-1]]
        return arrays

    def write(self, group: int, table: Sequence[int], start: int, arrays: Mapping[str, np.ndarray]) -> None:
        self.commit(group, table)
        described = self.layout.groups[group]
        if not described.recurrent and all(arrays[name].dtype == np.float32 for name in described.arrays):
            self._store(group, table, start, {name: np.ascontiguousarray(arrays[name]) for name in described.arrays})
            return
        if self.quantised and not described.recurrent:
            arrays = dict(arrays)
            for name in self.layout.groups[group].arrays:
                arrays[name], scales = quantise_rows(arrays[name])
                self.pages[name + _SCALES][page_rows(table, start, start + len(scales))] = scales
        super().write(group, table, start, arrays)

    def _bytes_of(self, slot: Slot) -> int:
        """A state takes whole lines of the processor's cache, so that the next is aligned for the kernels."""
        if isinstance(slot, KVSlot):
            return self.page_layout(slot).bytes
        return math.ceil(4 * math.prod(slot.shape) / _LINE_BYTES) * _LINE_BYTES

    def _store(self, group: int, table: Sequence[int], start: int, arrays: Mapping[str, np.ndarray]) -> None:
        """Float32 rows go through attention's own kernel, which is ten times as fast as NumPy's conversion."""
        described = self.layout.groups[group]
        count = len(next(iter(arrays.values())))
        fits = all(arrays[name].shape == (count, *shape) for name, shape in described.arrays.items())
        assert fits and start + count <= len(table) * PAGE_TOKENS and max(table) < self.layout.capacities[group]
        steps = []
        for slot in described.slots:
            assert isinstance(slot, KVSlot)
            sources = [(arrays[name].ctypes.data, math.prod(shape)) for name, shape in slot.arrays.items()]
            kernel = StoreKeys(Extent(Axis.TOKENS), self.page_layout(slot), 0)
            steps.append(Step("store keys", kernel, pages=self.rows_of(slot), sources=sources))
        self._run(steps, Batch([Span([0] * count, start, [table])]))

    def _name_arrays(self, slot: Slot, memory: np.ndarray) -> None:
        """Enter views with the canonical axes in `pages`."""
        if not isinstance(slot, KVSlot):
            values = memory.view(np.float32)[:, : math.prod(slot.shape)]
            self.pages[slot.key] = values.reshape(len(memory), *slot.shape)
            return
        sections = self.page_layout(slot).sections
        parts = np.split(memory, np.cumsum([count * head.bytes for count, head in sections])[:-1], axis=1)
        for name, (count, head), part in zip(slot.arrays, sections, parts, strict=True):
            heads = part.reshape(len(memory), count, -1)
            stored, scales = np.split(heads, [PAGE_TOKENS * head.size * head.value_bytes], axis=2)
            self.pages[name] = _by_token(stored.view(np.int8 if self.quantised else np.float16), head)
            if self.quantised:
                self.pages[name + _SCALES] = _by_token(scales.view(np.float16), head)


def _by_token(heads: np.ndarray, layout: HeadLayout) -> np.ndarray:
    """[page, head, values] as [page, token, head, column]."""
    if layout.transposed:
        return heads.reshape(*heads.shape[:2], -1, PAGE_TOKENS).transpose(0, 3, 1, 2)
    return heads.reshape(*heads.shape[:2], PAGE_TOKENS, -1).transpose(0, 2, 1, 3)
