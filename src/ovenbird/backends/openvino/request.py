"""One engine's own request on a compiled model, which other engines may share."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from ovenbird.backends.openvino import ports
from ovenbird.backends.openvino.api import device_errors, ov
from ovenbird.backends.openvino.compiled import Compiled
from ovenbird.backends.program import Arrays


class InferRequest:
    """One engine's request on a shared compiled model, with the inputs that it has been fed."""

    def __init__(self, compiled: Compiled) -> None:
        self.compiled = compiled
        self._request = compiled.model.create_infer_request()
        self._ports = {name: port for port in compiled.model.inputs for name in port.get_names()}
        self._fed: dict[str, np.ndarray] = {}
        self._bound: Mapping[str, Any] = {}
        self._runs = 0
        self._reported: Counter[str] = Counter()

    def input_types(self, prefix: str) -> set[str]:
        """The element types of the inputs whose names start so."""
        return {port.element_type.get_type_name() for name, port in self._ports.items() if name.startswith(prefix)}

    def bind(self, tensors: Mapping[str, Any]) -> None:
        """Let the model use these tensors in place from now on. Binding the same mapping again costs nothing."""
        if tensors is not self._bound:
            with device_errors("use the cache's memory"):
                for name, tensor in tensors.items():
                    self._request.set_tensor(self._ports[name], tensor)
            self._bound = tensors

    def infer(self, arrays: Arrays) -> list[np.ndarray]:
        """The results, valid until the next call. Of `arrays` it sets those that the model takes and has not got."""
        with device_errors("run the model"):
            for name, array in arrays.items():
                if name in self._ports and self._fed.get(name) is not array:
                    # A result may be an input's own memory, and outlive it. That is never so for the cache's.
                    in_place = name.startswith(ports.past_port("")) and array.flags.c_contiguous
                    self._request.set_tensor(self._ports[name], ov.Tensor(array, shared_memory=in_place))
                    self._fed[name] = array
            results = self._request.infer(share_outputs=True)
        self._runs += 1
        if self._runs == 1:  # the plugin has now repacked the weights
            self.compiled.release_source()
        return list(results.values())

    def variables(self) -> dict[str, Any]:
        return {state.name: state for state in self._request.query_state()}

    def seconds(self) -> Counter[str]:
        """The time in each kind of op since the last call. Nodes that a plugin made go by its own names."""
        total: Counter[str] = Counter()
        for entry in self._request.profiling_info if self._runs else ():
            kind, ours, _ = entry.node_name.partition("#")
            total[kind if ours else entry.node_type] += entry.real_time.total_seconds() * self._runs  # it is a mean
        news = total - self._reported
        self._reported = total
        return news
