"""A program that evaluates the graph node by node."""

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ovenbird.backends.batch import Batch
from ovenbird.backends.cache import Cache, CacheLayout, HostCache
from ovenbird.backends.guard import Guard
from ovenbird.backends.program import Arrays, Backend, Limits
from ovenbird.backends.reference import stateful, stateless
from ovenbird.base.options import Options
from ovenbird.formats.tensor import Tensor
from ovenbird.graph import Graph, Node, ops


def compile_graph(graph: Graph, options: Options, layout: CacheLayout, limits: Limits) -> "ReferenceProgram":
    return ReferenceProgram(graph, layout, limits)


class _Table:
    """A weight whose rows are decoded as they are looked up, because a table of n-grams may not fit in memory."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor

    def __getitem__(self, ids: np.ndarray) -> np.ndarray:
        return self._tensor.take(ids).to_array() if ids.size else np.empty((*ids.shape, *self._tensor.shape[1:]))


def _values(graph: Graph, node: Node, op: ops.Weight) -> Any:
    looked_up = all(
        isinstance(reader.op, ops.GetRows) and node is not reader.inputs[1] for reader in graph.readers[node]
    )
    return _Table(op.tensor) if looked_up and node not in graph.outputs.values() else op.tensor.to_array()


class ReferenceProgram:
    """An interpreter of a graph in plain NumPy, which defines what every other backend must compute."""

    def __init__(self, graph: Graph, layout: CacheLayout, limits: Limits) -> None:
        self.limits = limits
        self._memory = HostCache(layout)
        self.cache: Cache = self._memory
        self._inputs: dict[str, np.ndarray] = {}
        self._seconds: dict[str, float] = defaultdict(float)
        self.recompile(graph)

    def recompile(self, graph: Graph) -> None:
        self._graph = graph
        self._guard = Guard(graph, self.cache.layout, self.limits)
        self._weights = {node: _values(graph, node, node.op) for node in graph.nodes if isinstance(node.op, ops.Weight)}

    def run(self, batch: Batch, inputs: Arrays | None = None, outputs: Sequence[str] | None = None) -> Arrays:
        self._inputs |= {key: array.copy() for key, array in self._guard.check(batch, inputs).items()}
        values = dict(self._weights)
        graph = self._graph.for_outputs(outputs) if outputs else self._graph
        last_readers = {source: node for node in graph.nodes for source in node.inputs}
        for node in graph.nodes:
            if node not in values:
                started = time.perf_counter()
                with np.errstate(all="ignore"):  # exp overflows harmlessly, and a damaged weight may be NaN
                    result = self._evaluate(node, batch, [values[source] for source in node.inputs])
                values[node] = np.asarray(result, node.dtype)
                self._seconds[node.op.name] += time.perf_counter() - started
            for source in set(node.inputs).difference(graph.outputs.values()):
                if last_readers[source] is node:
                    del values[source]
        return {key: values[self._graph.outputs[key]] for key in outputs or self._graph.outputs}

    def _evaluate(self, node: Node, batch: Batch, arguments: list[np.ndarray]) -> np.ndarray:
        match node.op:
            case ops.Input(key):
                return self._inputs[key]
            case ops.BatchInput(field):
                return batch.array(field)
            case op if getattr(op, "slot", None):
                return stateful.evaluate(node, batch, self._memory, arguments)
        return stateless.evaluate(node, arguments)

    def profile(self, enabled: bool) -> Mapping[str, float]:
        seconds = dict(self._seconds)
        self._seconds.clear()
        return seconds

    def close(self) -> None:
        self._weights.clear()


BACKEND = Backend(compile_graph)
