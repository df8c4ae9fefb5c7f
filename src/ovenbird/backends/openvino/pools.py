"""The memory in which paged attention finds the cache."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ovenbird.backends.batch import Batch
from ovenbird.backends.cache import FLOAT16_MAX, PAGE_TOKENS, CacheLayout, Group, HostCache
from ovenbird.backends.openvino import ports
from ovenbird.backends.openvino.api import ov, shared_tensor
from ovenbird.backends.openvino.devices import Device
from ovenbird.base.errors import OptionError
from ovenbird.formats.tensor import Tensor, TensorType


class HostPools(HostCache):
    """Pages that the CPU plugin reads and writes where they are, as [page, heads, token, size]."""

    element = ov.Type.f16

    def __init__(self, layout: CacheLayout) -> None:
        super().__init__(layout)
        names = [name for group in layout.groups if not group.recurrent for name in group.arrays]
        self._tensors = {
            ports.pool_port(name): shared_tensor(self.pages[name].swapaxes(1, 2), kind=self.element) for name in names
        }

    def _allocate(self, name: str, group: Group, shape: tuple[int, ...]) -> np.ndarray:
        memory = super()._allocate(name, group, shape)
        return memory if group.recurrent else memory.reshape(shape[0], shape[2], shape[1], shape[3]).swapaxes(1, 2)

    def tensors_for(self, batch: Batch) -> Mapping[str, Any]:
        """The pools by port, large enough for the batch. The same mapping comes back while they have not moved."""
        return self._tensors

    def leave_device(self) -> None:
        """From now on the plugin is given copies of the pages."""


class Bfloat16Pools(HostPools):
    """K/V pages for a plugin that computes in bfloat16. They hold that type's bits, and are float16 from outside."""

    element = ov.Type.bf16

    def rows(self, name: str, index: Any) -> np.ndarray:
        bits = super().rows(name, index).view(np.uint16)
        values = (bits.astype(np.uint32) << 16).view(np.float32)
        return values.clip(-FLOAT16_MAX, FLOAT16_MAX).astype(np.float16)

    def set_rows(self, name: str, index: Any, values: np.ndarray) -> None:
        bits = Tensor.from_array(name, values, TensorType.BF16).data
        super().set_rows(name, index, bits.view(np.float16).reshape(values.shape))


class DevicePools(HostCache):
    """K/V pages in a device's own memory, which they leave only to be saved or copied. States stay on the host.

    Such memory is taken when it is allocated, so the pools start small and double as higher pages come into use.
    """

    def __init__(self, layout: CacheLayout, device: Device) -> None:
        super().__init__(layout)  # its K/V pages are where rows wait on their way in and out
        self._device = device
        self._per_page = PAGE_TOKENS // device.block_tokens
        self._sizes = [0] * len(layout.groups)
        self._tensors: dict[str, Any] = {}

    def tensors_for(self, batch: Batch) -> Mapping[str, Any]:
        for index, group in enumerate(self.layout.groups):
            if not group.recurrent:
                self._grow(index, max(max(span.tables[index]) for span in batch.spans))
        return self._tensors

    def leave_device(self) -> None:
        for group, size in enumerate(self._sizes):
            self._move(group, range(size), to_host=True)
        self._tensors = {}
        self._sizes = []

    def copy(self, group: int, source: int, target: int) -> None:
        self._move(group, [source], to_host=True)
        super().copy(group, source, target)
        self._move(group, [target], to_host=False)

    def read(self, group: int, table: Sequence[int], start: int, stop: int) -> dict[str, np.ndarray]:
        self._move(group, table[start // PAGE_TOKENS : -(-stop // PAGE_TOKENS)], to_host=True)
        return super().read(group, table, start, stop)

    def write(self, group: int, table: Sequence[int], start: int, arrays: Mapping[str, np.ndarray]) -> None:
        stop = start + len(next(iter(arrays.values())))
        pages = table[start // PAGE_TOKENS : -(-stop // PAGE_TOKENS)]
        self._move(group, [*pages[:1], *pages[-1:]], to_host=True)  # these may have other rows to keep
        super().write(group, table, start, arrays)
        self._move(group, pages, to_host=False)

    def _axes(self, name: str) -> tuple[int, ...]:
        """The device's order of the axes [block, token, heads, size]."""
        return (0, 2, 3, 1) if self._device.keys_transposed and name.endswith(".keys") else (0, 2, 1, 3)

    def _blocks(self, name: str, page: int) -> np.ndarray:
        """A view of a host page in the device's layout."""
        rows = self.pages[name][page]
        return rows.reshape(self._per_page, -1, *rows.shape[1:]).transpose(self._axes(name))

    def _region(self, pool: Any, first: int, stop: int) -> Any:
        begin = [first * self._per_page, 0, 0, 0]
        end = [stop * self._per_page, *list(pool.get_shape())[1:]]
        return type(pool)(pool, ov.Coordinate(begin), ov.Coordinate(end))

    def _grow(self, group: int, page: int) -> None:
        if page < (old_size := self._sizes[group]):
            return
        size = min(2 * (page + 1), self.layout.capacities[group])
        grown = {}
        for name in self.layout.groups[group].arrays:
            port = ports.pool_port(name)
            grown[port] = self._device.own_tensor((size * self._per_page, *self._blocks(name, 0).shape[1:]))
            if old_size:
                self._tensors[port].copy_to(self._region(grown[port], 0, old_size))
            fresh = self._region(grown[port], old_size, size)  # the kernel multiplies rows that it masks: no NaN
            fresh.copy_from(ov.Tensor(np.zeros(list(fresh.get_shape()), np.float16), shared_memory=True))
        self._tensors = self._tensors | grown
        self._sizes[group] = size

    def _move(self, group: int, pages: Sequence[int], *, to_host: bool) -> None:
        if self.layout.groups[group].recurrent or not pages or not self._sizes:
            return
        self._grow(group, max(pages))
        for name in self.layout.groups[group].arrays:
            for page in pages:
                region = self._region(self._tensors[ports.pool_port(name)], page, page + 1)
                blocks = self._blocks(name, page)
                staged = ov.Tensor(np.ascontiguousarray(blocks))
                if to_host:
                    region.copy_to(staged)
                    blocks[...] = staged.data
                else:
                    region.copy_from(staged)


def pools_for(types: set[str], layout: CacheLayout, device: Device) -> HostPools | DevicePools:
    """`types` are those that the compiled model wants for its pools."""
    if types == {"bf16"} and not device.remote:
        return Bfloat16Pools(layout)
    if others := types - {"f16"}:
        raise OptionError(f"device_properties must leave the paged cache as f16, and make it {min(others)}")
    return DevicePools(layout, device) if device.remote else HostPools(layout)
