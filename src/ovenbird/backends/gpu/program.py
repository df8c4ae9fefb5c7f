"""A graph on a GPU: its weights and its cache stay there, and a step is one submission."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence, Set
from functools import partial

import numpy as np

from ovenbird.backends.batch import Batch
from ovenbird.backends.cache import Cache, CacheLayout
from ovenbird.backends.gpu.batch_words import BatchWords
from ovenbird.backends.gpu.cache import GpuCache
from ovenbird.backends.gpu.device import Device, Write, handle_of
from ovenbird.backends.gpu.lowering.context import Lowering, Tuning
from ovenbird.backends.gpu.lowering.matmul import matrix_of
from ovenbird.backends.gpu.plan import Plan
from ovenbird.backends.gpu.process import Handle
from ovenbird.backends.gpu.weights import Part, upload
from ovenbird.backends.guard import Guard
from ovenbird.backends.program import Arrays, Limits
from ovenbird.backends.shared.buffers import ITEM, Buffer, Storage, dense_strides, fixed_lengths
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
        self,
        device: Device,
        tuning: Tuning,
        graph: Graph,
        layout: CacheLayout,
        limits: Limits,
        scratch: list[Handle],
        *,
        quantised_cache: bool = False,
    ) -> None:
        self.limits = limits
        self._device = device
        self._tuning = tuning
        self._plans: dict[tuple[str, ...], Plan] = {}
        self._memory = GpuCache(device, layout, partial(_forget_bindings, self._plans), quantised=quantised_cache)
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
        tensors = dict.fromkeys(filter(None, map(matrix_of, graph.nodes)))
        self._matrices = {each: self._matrices.get(each) or upload(self._device, each) for each in tensors}
        self._graph = graph
        self._guard = guard
        self._files = {table.file for table in map(stored_table, graph.nodes) if table and table.file}
        self._plans.clear()
        self._leaves = {node.op: self._room_for(node) for node in graph.inputs.values()}
        self._plan(tuple(graph.outputs)[:1], 1)

    def run(self, batch: Batch, inputs: Arrays | None = None, outputs: Sequence[str] | None = None) -> Arrays:
        writes = []
        for key, values in self._guard.check(batch, inputs).items():
            node = self._graph.inputs[key]
            if node.op == ops.Input(key, held=True):
                self._hold(node, values)
            else:
                writes.append(_filling(self._leaves[node.op], values))
        plan = self._plan(tuple(outputs or self._graph.outputs), len(batch.output_rows))
        self._commit_pages(batch)
        words, sizes = self._batch.encode(batch, len(self.cache.layout.groups))
        writes.append(Write(words, handle_of(self._batch.buffer.storage)))
        results = plan.run(sizes, writes, self._seconds)
        for file in self._files:  # the plan has read rows from them
            file.check_unchanged()
        return results

    def profile(self, enabled: bool) -> Mapping[str, float]:
        seconds = dict(self._seconds or {})
        self._seconds = defaultdict(float) if enabled else None
        return seconds

    def close(self) -> None:
        for holder in (self._plans, self._matrices, self._leaves):
            holder.clear()
        self._scratch = []
        self._memory.release()
        self._device.free_unused()

    def _plan(self, keys: tuple[str, ...], output_rows: int) -> Plan:
        if keys not in self._plans or self._plans[keys].output_rows < output_rows:
            self._plans.pop(keys, None)
            room = min(max(_FIRST_OUTPUT_ROWS, 1 << (output_rows - 1).bit_length()), self.limits.tokens)
            graph = self._graph.for_outputs(keys)
            lowering = Lowering(graph, self.limits, room, self._tuning, self._memory, self._matrices, self._leaf)
            self._plans[keys] = Plan(self._device, lowering, keys, self._batch, self._scratch)
        return self._plans[keys]

    def _commit_pages(self, batch: Batch) -> None:
        for span in batch.spans:
            for group, table in enumerate(span.tables):
                self._memory.commit(group, table)

    def _hold(self, node: Node, values: np.ndarray) -> None:
        """A held input is not given again, so it is written even if the run then fails."""
        self._device.write(*_filling(self._leaves[node.op], values))
        for plan in self._plans.values():
            plan.is_set_up = False

    def _leaf(self, node: Node) -> Buffer:
        if node.op not in self._leaves:
            if isinstance(node.op, ops.BatchInput):
                self._leaves[node.op] = self._batch.field(node, node.op.field)
            else:
                assert isinstance(node.op, ops.Weight)
                self._leaves[node.op] = self._constant(node, node.op.tensor.to_array())
        return self._leaves[node.op]

    def _constant(self, node: Node, values: np.ndarray) -> Buffer:
        buffer = self._room_for(node)
        self._device.write(*_filling(buffer, values))
        return buffer

    def _room_for(self, node: Node) -> Buffer:
        """The host keeps a copy of integers, as it may have to look rows up by them."""
        size = ITEM * math.prod(fixed_lengths(node.shape)) * (self.limits.tokens if node.dynamic_axis else 1)
        storage = self._device.resident(size, np.zeros(size, np.uint8) if node.dtype == DType.I32 else None)
        return Buffer(storage, node.shape, dense_strides(node.shape))


def _filling(leaf: Buffer, values: np.ndarray) -> Write:
    """The write that gives a leaf its values. The host's copy, if it has one, gets them at once."""
    if leaf.storage.memory is not None:
        leaf.array(DType.I32, len(values))[...] = values
    return Write(values, handle_of(leaf.storage))


def _forget_bindings(plans: Mapping[tuple[str, ...], Plan], replaced: Set[Storage]) -> None:
    for plan in plans.values():
        plan.forget_bindings(replaced)
