"""The forward pass, and the variants of the graph that it runs."""

import weakref
from dataclasses import dataclass

import numpy as np

from ovenbird.backends.batch import Batch
from ovenbird.backends.program import Arrays, Program
from ovenbird.graph import Axis, Graph, Node
from ovenbird.graph.passes.long_rope import POSITIONS_BY_LENGTH
from ovenbird.graph.passes.lora import AdapterWeights, scale_key, with_adapters
from ovenbird.models.media import describe_as_text
from ovenbird.runner.network import Network
from ovenbird.runtime.scheduler import Work

MAX_UNUSED_ADAPTERS = 4  # each compiled adapter costs a little at every token, but compiling it again costs more


@dataclass(frozen=True, eq=False)
class LoraHandle:
    """A claim on a LoRA adapter. While one exists, the adapter stays in the program."""

    digest: str = ""
    path: str | None = None


class ForwardPass:
    """One pass of a batch through a program, with the inputs that each token has besides its id.

    The graph grows as it is used: it gains the products of each LoRA adapter, and inputs for media with the first
    picture. A token that needs neither is given zeros for them, and keeps its bits.
    """

    def __init__(self, network: Network, program: Program) -> None:
        self.adapters: dict[str, AdapterWeights] = {}  # by digest, in the order of their inputs
        self._network = network
        self._program = program
        self._graph = network.graph  # without adapters
        self._per_token = _per_token_inputs(self._complete(network.graph)) if network.graph else network.inputs
        self._handles: weakref.WeakSet[LoraHandle] = weakref.WeakSet()

    def __call__(self, batch: Batch, work: Work) -> Arrays:
        self._network.check_unchanged()
        outputs = sorted({name for job, _ in work for name in job.outputs})
        return self._run(batch, work, self._inputs(batch, work) if self._per_token else {}, outputs)

    def switch_graph(self, graph: Graph) -> None:
        """Run another graph of the same model, with the same cache and adapters."""
        self._compile(graph, self.adapters)

    def add_adapter(self, handle: LoraHandle, weights: AdapterWeights) -> None:
        assert self._graph
        self._handles.add(handle)
        if handle.digest in self.adapters:
            return
        in_use = {each.digest for each in self._handles}
        dropped = [digest for digest in self.adapters if digest not in in_use][:-MAX_UNUSED_ADAPTERS]
        kept = {digest: each for digest, each in self.adapters.items() if digest not in dropped}
        self._compile(self._graph, kept | {handle.digest: weights})

    def _run(self, batch: Batch, work: Work, inputs: Arrays, outputs: list[str]) -> Arrays:
        return self._program.run(batch, inputs, outputs)

    def _complete(self, graph: Graph) -> Graph:
        """All that the program holds for this variant of the model."""
        return graph

    def _compile(self, graph: Graph, adapters: dict[str, AdapterWeights]) -> None:
        self._network.check_unchanged()
        adapted = self._complete(with_adapters(graph, list(adapters.values())))
        self._program.recompile(adapted)
        self._graph = graph
        self.adapters = adapters
        self._per_token = _per_token_inputs(adapted)

    def _inputs(self, batch: Batch, work: Work) -> Arrays:
        inputs = {}
        for key, node in self._per_token.items():
            inputs[key] = np.zeros([len(batch.tokens), *map(node.dim, range(1, len(node.shape)))], node.dtype)
        describe_as_text(inputs, batch.positions)
        scale_keys = {digest: scale_key(index) for index, digest in enumerate(self.adapters)}
        for (job, span), first in zip(work, batch.row_starts, strict=False):
            rows = {key: array[first : first + len(span.tokens)] for key, array in inputs.items()}
            namespace = job.sequence.namespace
            if namespace.adapter in scale_keys:
                rows[scale_keys[namespace.adapter]][:] = namespace.adapter_scale
            if POSITIONS_BY_LENGTH in rows:
                rows[POSITIONS_BY_LENGTH][:, int(namespace.is_long)] = range(span.start, span.stop)
            job.fill_inputs(span, rows)
        return inputs


def _per_token_inputs(graph: Graph) -> dict[str, Node]:
    return {key: node for key, node in graph.inputs.items() if node.dynamic_axis == Axis.TOKENS}
