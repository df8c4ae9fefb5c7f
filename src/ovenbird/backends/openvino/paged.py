"""All that touches OpenVINO's paged attention, whose Python binding is experimental."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ovenbird.backends.batch import Batch
from ovenbird.backends.cache import PAGE_TOKENS, CacheLayout, Group, HostCache
from ovenbird.backends.openvino import ports
from ovenbird.backends.openvino.api import Value, floats, integers, opset, ov, reshape, shared_tensor
from ovenbird.backends.openvino.devices import Device
from ovenbird.backends.openvino.translation import Translation
from ovenbird.graph import Graph, Node, ops

_HEAD_SIZE_STEP = 16  # the kernels are written for whole vectors


def can_page(graph: Graph) -> bool:
    """Whether the kernel does all of the graph's cached attention."""
    return all(_can_page(node, node.op) for node in graph.nodes if isinstance(node.op, ops.Attention) and node.op.slot)


def _can_page(node: Node, op: ops.Attention) -> bool:
    assert op.slot
    fixed_sinks = op.extras == ("sinks",) and isinstance(node.inputs[3].op, ops.Weight)
    plain_slot = ops.KVSlot(op.slot.key, op.slot.heads, op.slot.key_size, op.slot.value_size, op.slot.window)
    plain = op == ops.Attention(op.scale, plain_slot, causal=True, extras=op.extras if fixed_sinks else ())
    return plain and not (op.slot.key_size | op.slot.value_size) % _HEAD_SIZE_STEP


def attention(
    t: Translation, slot: ops.KVSlot, scale: float, q: Value, k: Value, v: Value, sinks: Value | None
) -> Value:
    """[tokens, heads * size]. Layers that share a slot each write the same rows to it."""
    # The plugin decides the pools' type and shape.
    pools = [t.parameter(ports.pool_port(f"{slot.key}.{x}"), [None] * 4, "dynamic") for x in ("keys", "values")]
    tables = ("past_lengths", "row_starts", _blocks_port(slot.window), "block_starts")
    zero, no_floats, no_integers, no_bytes = t.once(
        "unused", lambda: (integers(0), floats([]), integers([]), opset.constant(np.zeros(0, np.uint8)))
    )
    inputs = [
        *(reshape(x, 0, -1) for x in (q, k, v)),
        *pools,
        *(t.parameter(port, [None], "i32") for port in tables),
        floats(scale),
        integers(slot.window or 0),
        no_floats,  # ALiBi
        t.parameter("longest", [], "i32"),
        no_integers,  # scores
        *(no_integers, no_integers, no_floats),  # rotation of the cache
        *(no_floats, zero, zero),  # sparse attention
        no_floats if sinks is None else reshape(sinks, 1, -1, 1, 1),
        *(zero, no_integers, no_integers, no_integers),  # eviction
        no_integers,  # token types
        *(no_bytes, no_integers),  # bias between queries
    ]
    node = ov.op._PagedAttentionExtension([value.output(0) for value in inputs])
    sizes = {"num_k_heads": slot.heads, "k_head_size": slot.key_size}
    for name, size in (sizes | {"num_v_heads": slot.heads, "v_head_size": slot.value_size}).items():
        node.get_rt_info()[name] = size
    node.set_friendly_name(f"attention#{node.get_instance_id()}")
    return node.output(0)


def tables(batch: Batch, layout: CacheLayout, device: Device) -> dict[str, np.ndarray]:
    """The kernel's view of a batch whose page tables have been checked: it checks nothing itself."""
    per_page = PAGE_TOKENS // device.block_tokens
    counts = [-(-span.stop // device.block_tokens) for span in batch.spans]
    arrays = {
        "past_lengths": [span.start for span in batch.spans],
        "row_starts": batch.row_starts,
        "block_starts": np.cumsum([0, *counts]),
        "longest": max(span.stop for span in batch.spans),
    }
    for index, group in enumerate(layout.groups):
        if not group.recurrent:
            blocks = (np.add.outer(np.multiply(s.tables[index], per_page), range(per_page)) for s in batch.spans)
            arrays[_blocks_port(group.window)] = np.concatenate(
                [table.ravel()[:count] for table, count in zip(blocks, counts, strict=True)]
            )
    return {port: np.asarray(values, np.int32) for port, values in arrays.items()}


def _blocks_port(window: int | None) -> str:
    return f"blocks.{window or 'all'}"


class HostPools(HostCache):
    """Pages that the CPU plugin reads and writes where they are, as [page, heads, token, size]."""

    def __init__(self, layout: CacheLayout) -> None:
        super().__init__(layout)
        names = [name for group in layout.groups if not group.recurrent for name in group.arrays]
        self._tensors = {ports.pool_port(name): shared_tensor(self.pages[name].swapaxes(1, 2)) for name in names}

    def _allocate(self, name: str, group: Group, shape: tuple[int, ...]) -> np.ndarray:
        memory = super()._allocate(name, group, shape)
        return memory if group.recurrent else memory.reshape(shape[0], shape[2], shape[1], shape[3]).swapaxes(1, 2)

    def tensors_for(self, batch: Batch) -> Mapping[str, Any]:
        """The pools by port, large enough for the batch. The same mapping comes back while they have not moved."""
        return self._tensors

    def leave_device(self) -> None:
        """From now on the pages are only used through `pages`."""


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
        begin, end = [first * self._per_page, 0, 0, 0], [stop * self._per_page, *list(pool.get_shape())[1:]]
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
        self._tensors, self._sizes[group] = self._tensors | grown, size

    def _move(self, group: int, pages: Sequence[int], *, to_host: bool) -> None:
        if self.layout.groups[group].recurrent or not pages or not self._sizes:
            return
        self._grow(group, max(pages))
        for name in self.layout.groups[group].arrays:
            for page in pages:
                region, blocks = (
                    self._region(self._tensors[ports.pool_port(name)], page, page + 1),
                    self._blocks(name, page),
                )
                staged = ov.Tensor(np.ascontiguousarray(blocks))
                if to_host:
                    region.copy_to(staged)
                    blocks[...] = staged.data
                else:
                    region.copy_from(staged)
