"""The static mode: models with fixed shapes, which read one sequence's whole cache and return what to add to it."""

import numpy as np

from ovenbird.backends.batch import Batch
from ovenbird.backends.cache import CacheLayout
from ovenbird.backends.openvino import ports
from ovenbird.backends.openvino.devices import Device
from ovenbird.backends.openvino.mode import ContiguousMode
from ovenbird.backends.openvino.ports import Form, Keeping
from ovenbird.backends.program import Arrays, Limits
from ovenbird.base.disk_cache import DiskCache
from ovenbird.graph import Axis, Graph


class StaticMode(ContiguousMode):
    """The static mode: models of fixed shapes, as an NPU needs.

    Prefill takes a padded chunk and gives one row of output, and decode takes one token.

    A third model, for the outputs of a whole chunk, is compiled if a step ever asks for more than one.
    """

    def __init__(self, graph: Graph, device: Device, disk: DiskCache, layout: CacheLayout, limits: Limits) -> None:
        super().__init__(graph, device, disk, layout, limits)
        self._new_arrays = ports.new_arrays(graph, Keeping.FED)
        self._tensors = {}
        self._arrays = {}
        for group in layout.groups:
            for name, shape in group.arrays.items():
                whole = shape if group.recurrent else (limits.context, *shape)
                self._tensors[ports.past_port(name)], self._arrays[name] = device.common_tensor(whole, group.dtype)

    @classmethod
    def forms(cls, graph: Graph, limits: Limits, device: Device) -> list[Form]:
        return list(dict.fromkeys(_form(graph, limits, tokens, 1) for tokens in (limits.tokens, 1)))

    def read(self, group: int, start: int, stop: int) -> Arrays:
        described = self._layout.groups[group]
        return {
            name: self._arrays[name][... if described.recurrent else slice(start, stop)] for name in described.arrays
        }

    def write(self, group: int, start: int, arrays: Arrays) -> None:
        for name, held in self.read(group, start, self.limits.context).items():
            held[: len(arrays[name])] = arrays[name]

    def _step_tokens(self) -> int | None:
        return self.limits.tokens

    def _step(self, batch: Batch, inputs: Arrays) -> list[np.ndarray]:
        form = _form(self._graph, self.limits, len(batch.tokens), len(batch.output_rows))
        if form not in self._requests:
            self._requests[form] = self._new_request(self._graph, form)
        feeds = self._feeds(batch, inputs, form)
        for group in self._layout.groups:
            if not group.recurrent:
                feeds |= self._masks(feeds, batch.spans[0], group.window, np.arange(self.limits.context))
            elif batch.spans[0].start == 0:
                for name in group.arrays:
                    self._arrays[name].fill(0)
        self._requests[form].bind(self._tensors)
        results = self._requests[form].infer(feeds)
        new = dict(zip(self._new_arrays, results[len(self._graph.outputs) :], strict=True))
        for index, group in enumerate(self._layout.groups):
            real = new if group.recurrent else {name: new[name][: len(batch.tokens)] for name in group.arrays}
            self.write(index, batch.spans[0].start, real)
        return results


def _form(graph: Graph, limits: Limits, tokens: int, outputs: int) -> Form:
    """The smallest model that takes such a step. An axis that the graph lacks makes no difference."""
    axes = {node.dynamic_axis for node in graph.nodes if not node.inputs}
    tokens = limits.tokens if tokens > 1 and Axis.TOKENS in axes else 1
    outputs = limits.tokens if outputs > 1 and Axis.OUTPUTS in axes else 1
    return Form(Keeping.FED, tokens, outputs, limits.context)
