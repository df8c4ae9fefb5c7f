"""The stateful mode: one sequence's cache lives inside the request, and the plugin appends to it."""

import numpy as np

from ovenbird.backends.batch import Batch
from ovenbird.backends.openvino.api import ov
from ovenbird.backends.openvino.devices import Device
from ovenbird.backends.openvino.mode import ContiguousMode
from ovenbird.backends.openvino.ports import Form, Keeping
from ovenbird.backends.openvino.request import InferRequest
from ovenbird.backends.program import Arrays, Limits
from ovenbird.graph import Graph

_FORM = Form(Keeping.VARIABLES)


class StatefulMode(ContiguousMode):
    """The stateful mode: OpenVINO keeps the cache of one sequence in its variables.

    A K/V variable is float32 [1, heads, rows, size] from outside, and can only be read or replaced whole.
    """

    @classmethod
    def forms(cls, graph: Graph, limits: Limits, device: Device) -> list[Form]:
        return [_FORM]

    def read(self, group: int, start: int, stop: int) -> Arrays:
        described = self._layout.groups[group]
        held = {name: self._variables[name].state.data for name in described.arrays}
        return held if described.recurrent else {name: x[0, :, start:stop].swapaxes(0, 1) for name, x in held.items()}

    def write(self, group: int, start: int, arrays: Arrays) -> None:
        described = self._layout.groups[group]
        self._lengths[group] = None
        for name in described.arrays:
            variable = self._variables[name]
            whole = arrays[name]
            if not described.recurrent:
                kept = [variable.state.data[:, :, :start]] if start else []
                whole = np.concatenate([*kept, whole.swapaxes(0, 1)[None]], axis=2)
            variable.state = ov.Tensor(np.ascontiguousarray(whole, np.float32))
        self._lengths[group] = start + len(arrays[name])

    def _new_request(self, graph: Graph, form: Form) -> InferRequest:
        request = super()._new_request(graph, form)
        self._variables = request.variables()
        self._lengths: dict[int, int | None] = {}  # the rows of each K/V group, if they are known
        return request

    def close(self) -> None:
        self._variables.clear()
        super().close()

    def _step(self, batch: Batch, inputs: Arrays) -> list[np.ndarray]:
        feeds = self._feeds(batch, inputs, _FORM)
        for index, group in enumerate(self._layout.groups):
            span = batch.spans[0]
            if span.start == 0:
                for name in group.arrays:
                    self._variables[name].reset()
            elif not group.recurrent and self._lengths.get(index) != span.start:
                self.write(index, span.start, {name: np.empty((0, *shape)) for name, shape in group.arrays.items()})
            if not group.recurrent:
                feeds |= self._masks(feeds, span, group.window, np.arange(span.start))
        self._lengths = {}  # a run that fails may have grown some variables
        results = self._requests[_FORM].infer(feeds)
        self._lengths = dict.fromkeys(range(len(self._layout.groups)), batch.spans[0].stop)
        return results
