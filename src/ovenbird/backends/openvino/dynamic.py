"""The dynamic mode: one model for every batch, over the runtime's own pages."""

from collections.abc import Sequence

import numpy as np

from ovenbird.backends.batch import Batch, Span
from ovenbird.backends.cache import NULL_PAGE, PAGE_TOKENS, Cache, CacheLayout, HostCache
from ovenbird.backends.openvino import paged, ports
from ovenbird.backends.openvino.devices import Device
from ovenbird.backends.openvino.mode import ContiguousMode
from ovenbird.backends.openvino.pools import DevicePools, HostPools, pools_for
from ovenbird.backends.openvino.ports import Form, Keeping
from ovenbird.backends.program import Arrays, Limits
from ovenbird.base.disk_cache import DiskCache
from ovenbird.graph import Graph

_PAGES_STEP = 4  # a plugin prepares its kernels again for each new length, so fed rows grow by this many pages


class DynamicProgram(ContiguousMode):
    """The dynamic mode: one compiled model for any batch, over the engine's own pages.

    Sequences share a step, unless the model is recurrent or has attention that the paged kernel cannot do.
    """

    _pools: HostPools | DevicePools | None = None

    def __init__(self, graph: Graph, device: Device, disk: DiskCache, layout: CacheLayout, limits: Limits) -> None:
        super().__init__(graph, device, disk, layout, limits)
        if self._form.keeping == Keeping.PAGES:
            self._pools = pools_for(self._requests[self._form].input_types(ports.pool_port("")), layout, device)
        self._memory = self._pools or HostCache(layout)
        self.cache: Cache = self._memory

    @classmethod
    def forms(cls, graph: Graph, limits: Limits, device: Device) -> list[Form]:
        return [Form(Keeping.PAGES if device.pages and paged.can_page(graph) else Keeping.FED)]

    def recompile(self, graph: Graph) -> None:
        super().recompile(graph)
        (self._form,) = self._requests
        self._new_arrays = ports.new_arrays(graph, self._form.keeping)
        if self._pools and self._form.keeping == Keeping.FED:  # as when a picture's tokens must see each other
            self._pools.leave_device()
            self._pools = None

    def run(self, batch: Batch, inputs: Arrays | None = None, outputs: Sequence[str] | None = None) -> Arrays:
        return super().run(batch, self.check(batch, inputs), outputs)

    def _step_tokens(self) -> int | None:
        return super()._step_tokens() if self._new_arrays else None

    def _step(self, batch: Batch, inputs: Arrays) -> list[np.ndarray]:
        request = self._requests[self._form]
        feeds = self._feeds(batch, inputs, self._form)
        if self._pools and batch.spans:
            request.bind(self._pools.tensors_for(batch))
            feeds |= paged.tables(batch, self._layout, self._device)
        fed = [index for index, group in enumerate(self._layout.groups) if group.recurrent or not self._pools]
        for index in fed:
            feeds |= self._past(index, batch.spans[0], feeds)
        results = request.infer(feeds)
        new = dict(zip(self._new_arrays, results[len(self._graph.outputs) :], strict=True))
        for index in fed:
            self._memory.write(index, batch.spans[0].tables[index], batch.spans[0].start, new)
        return results

    def _past(self, index: int, span: Span, feeds: Arrays) -> Arrays:
        """A group's state, or the pages that the span can see with their masks."""
        group = self._layout.groups[index]
        table = span.tables[index]
        memory = self._memory
        if group.recurrent:
            states = {name: memory.pages[name][table[0]] for name in group.arrays}
            return {ports.past_port(name): s if span.start else np.zeros_like(s) for name, s in states.items()}
        first = max(0, span.start - group.window + 1) // PAGE_TOKENS if group.window else 0
        seen = list(table[first : span.start // PAGE_TOKENS + 1])
        seen += [NULL_PAGE] * (-len(seen) % _PAGES_STEP if span.start else 0)
        positions = first * PAGE_TOKENS + np.arange(len(seen) * PAGE_TOKENS)
        rows = {ports.past_port(name): memory.rows(name, seen).reshape(-1, *row) for name, row in group.arrays.items()}
        return rows | dict(self._masks(feeds, span, group.window, positions))
