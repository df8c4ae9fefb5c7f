"""A model under construction: what the lowerings of the ops share."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from ovenbird.backends.openvino import ports
from ovenbird.backends.openvino.api import Value, floats, opset, ov
from ovenbird.backends.openvino.devices import Device
from ovenbird.backends.openvino.ports import Form, Keeping
from ovenbird.graph import Axis, Graph


class Translation:
    """The state of one graph's translation to an OpenVINO model."""

    def __init__(self, graph: Graph, form: Form, device: Device) -> None:
        self.graph = graph
        self.form = form
        self.device = device
        self.rotations = ports.rotations(graph)
        self.parameters: dict[str, Value] = {}
        self.new_arrays: dict[str, Value] = {}
        self.assignments: list[Value] = []
        self._variables: dict[str, Any] = {}
        self._made: dict[Hashable, Any] = {}

    def once(self, key: Hashable, make: Callable[[], Any]) -> Any:
        """What `make` returned the first time that `key` was asked for."""
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def parameter(self, port: str, shape: Sequence[int | Axis | None], kind: str = "f32") -> Value:
        """The model's input of this name. A length of None is dynamic."""
        if port not in self.parameters:
            lengths = [self.form.length(n) if isinstance(n, Axis) else n for n in shape]
            declared = ov.PartialShape([-1 if n is None else n for n in lengths])
            self.parameters[port] = opset.parameter(declared, getattr(ov.Type, kind), port)
            self.parameters[port].output(0).set_names({port})
        return self.parameters[port]

    def recall(self, array: str, shape: Sequence[int | None], kind: str = "f32") -> Value:
        """An array of the cache, as the last step left it."""
        if self.form.keeping != Keeping.VARIABLES:
            past = self.parameter(ports.past_port(array), shape, kind)
            return past if kind == "f32" else opset.convert(past, "f32")
        info = ov.op.util.VariableInfo()
        info.variable_id = array
        info.data_type = ov.Type.f32
        info.data_shape = ov.PartialShape([-1 if n is None else n for n in shape])
        self._variables[array] = ov.op.util.Variable(info)
        if None not in shape:  # it starts as zeros; given them as a constant, the CPU plugin takes it for a weight
            return opset.read_value(self._variables[array])
        return opset.read_value(floats(np.zeros([n or 0 for n in shape])), self._variables[array])

    def keep(self, array: str, value: Value) -> None:
        """Hand an array that was recalled on to the next step."""
        if self.form.keeping == Keeping.VARIABLES:
            self.assignments.append(opset.assign(value, self._variables[array]))
        else:
            self.new_arrays[array] = value
