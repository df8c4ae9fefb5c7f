"""A graph on a GPU: its weights and its cache stay there, and a step is one submission."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from ovenbird.backends.batch import Batch
from ovenbird.backends.cache import Cache, CacheLayout
from ovenbird.backends.gpu.batch_words import BatchWords
from ovenbird.backends.gpu.cache import GpuCache
from ovenbird.backends.gpu.device import Device, Handle, handle_of
from ovenbird.backends.gpu.kernels.tiles import Tile
from ovenbird.backends.gpu.lowering.context import Lowering
from ovenbird.backends.gpu.lowering.matmul import matrix_of
from ovenbird.backends.gpu.plan import Plan
from ovenbird.backends.gpu.weights import Part, upload
from ovenbird.backends.guard import Guard
from ovenbird.backends.program import Arrays, Limits
from ovenbird.backends.shared.buffers import ITEM, Buffer, dense_strides, fixed_lengths
from ovenbird.backends.shared.fusion import stored_table
from ovenbird.formats.tensor import Tensor
from ovenbird.graph import DType, Graph, Node, ops
from ovenbird.graph.passes.adjustments import ADJUSTMENTS
from ovenbird.graph.passes.convolution import CONVOLUTION
from ovenbird.graph.rewrite import rewrite

PASSES = (ADJUSTMENTS, CONVOLUTION)
_FIRST_OUTPUT_ROWS = 16  # a row of logits is large, so room for more is made only when a batch needs it


class GpuProgram:
    """A program whose steps are dispatches of WGSL kernels. Programs that run in turn may share their `scratch`."""

    def __init__(
        self, device: Device, tile: Tile, graph: Graph, layout: CacheLayout, limits: Limits, scratch: list[Handle]
    ) -> None:
        self.limits = limits
        self._device = device
        self._tile = tile
        self._plans: dict[tuple[str, ...], Plan] = {}
        with device.errors():
            self._memory = GpuCache(device, layout, partial(_forget_bindings, self._plans))
            self._batch = BatchWords.allocate(device, layout, limits)
        self.cache: Cache = self._memory
        self._matrices: dict[Tensor, list[Part]] = {}
        self._leaves: dict[ops.Op, Buffer] = {}
        self._scratch = scratch
        self._seconds: defaultdict[str, float] | None = None
        try:
            self.recompile(graph)
        except BaseException:
            self.close()
            raise

    def recompile(self, graph: Graph) -> None:
        guard = Guard(graph, self.cache.layout, self.limits)
        graph = rewrite(graph, PASSES)
        with self._device.errors():
            tensors = dict.fromkeys(filter(None, map(matrix_of, graph.nodes)))
            self._matrices = {each: self._matrices.get(each) or upload(self._device, each) for each in tensors}
            self._graph = graph
            self._guard = guard
            self._files = {table.file for table in map(stored_table, graph.nodes) if table and table.file}
            self._plans.clear()
            self._leaves = {node.op: self._room_for(node) for node in graph.inputs.values()}
            self._plan(tuple(graph.outputs)[:1], 1)

    def run(self, batch: Batch, inputs: Arrays | None = None, outputs: Sequence[str] | None = None) -> Arrays:
        checked = self._guard.check(batch, inputs)
        with self._device.errors():
            for key, values in checked.items():
                self._write_input(self._graph.inputs[key], values)
            plan = self._plan(tuple(outputs or self._graph.outputs), len(batch.output_rows))
            self._commit_pages(batch)
            words, sizes = self._batch.encode(batch, len(self.cache.layout.groups))
            self._device.write(handle_of(self._batch.buffer.storage), words)
            results = plan.run(sizes, self._seconds)
        for file in self._files:  # the plan has read rows from them
            file.check_unchanged()
        return results

    def profile(self, enabled: bool) -> Mapping[str, float]:
        seconds = dict(self._seconds or {})
        self._seconds = defaultdict(float) if enabled else None
        return seconds

    def close(self) -> None:
        """wgpu frees a buffer when nothing refers to it."""
        for holder in (self._plans, self._matrices, self._leaves):
            holder.clear()
        self._scratch = []
        self._memory.release()

    def _plan(self, keys: tuple[str, ...], output_rows: int) -> Plan:
        if keys not in self._plans or self._plans[keys].output_rows < output_rows:
            self._plans.pop(keys, None)
            room = min(max(_FIRST_OUTPUT_ROWS, 1 << (output_rows - 1).bit_length()), self.limits.tokens)
            lowering = Lowering(
                self._graph.for_outputs(keys), self.limits, room, self._tile, self._memory, self._matrices, self._leaf
            )
            self._plans[keys] = Plan(self._device, lowering, keys, self._batch, self._scratch)
        return self._plans[keys]

    def _commit_pages(self, batch: Batch) -> None:
        for span in batch.spans:
            for group, table in enumerate(span.tables):
                self._memory.commit(group, table)

    def _write_input(self, node: Node, values: np.ndarray) -> None:
        buffer = self._leaves[node.op]
        if buffer.storage.memory is not None:
            buffer.array(node.dtype, len(values))[...] = values
        self._device.write(handle_of(buffer.storage), values)
        if isinstance(node.op, ops.Input) and node.op.held:
            for plan in self._plans.values():
                plan.is_set_up = False

    def _leaf(self, node: Node) -> Buffer:
        if node.op not in self._leaves:
            if isinstance(node.op, ops.BatchInput):
                self._leaves[node.op] = self._batch.field(node, node.op.field)
            else:
                assert isinstance(node.op, ops.Weight)
                self._leaves[node.op] = self._room_for(node)
                self._write_input(node, node.op.tensor.to_array())
        return self._leaves[node.op]

    def _room_for(self, node: Node) -> Buffer:
        """The host keeps a copy of integers, as it may have to look rows up by them."""
        size = ITEM * math.prod(fixed_lengths(node.shape)) * (self.limits.tokens if node.dynamic_axis else 1)
        storage = self._device.resident(size, np.zeros(size, np.uint8) if node.dtype == DType.I32 else None)
        return Buffer(storage, node.shape, dense_strides(node.shape))


def _forget_bindings(plans: Mapping[tuple[str, ...], Plan]) -> None:
    for plan in plans.values():
        plan.forget_bindings()
