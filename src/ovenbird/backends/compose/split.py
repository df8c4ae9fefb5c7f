"""One graph on two backends: it is cut into fragments that run in turn, behind one program and one cache."""

import logging
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ovenbird.backends.batch import Batch
from ovenbird.backends.cache import Cache, CacheLayout
from ovenbird.backends.guard import Guard
from ovenbird.backends.program import Arrays, Limits, Program
from ovenbird.graph import Graph, Node, ops

log = logging.getLogger(__name__)

Backend = tuple[str, Callable[[Graph, CacheLayout], Program]]  # a name for the log, and a compiler


@dataclass(frozen=True)
class Placement:
    """The rule for which nodes run on the device.

    The device takes the nodes that it `supports` in the last `layers` layers; the host takes the rest.

    What is in no layer, the embeddings and the head, goes to the device only when every layer does.
    """

    supports: Callable[[Node], bool]
    layers: int | None = None

    def stages(self, graph: Graph) -> dict[Node, int]:
        """The earliest turn at which each computed node can run: even on the host, odd on the device."""
        layers = sorted({node.layer for node in graph.nodes if node.layer is not None})
        everything = self.layers is None or self.layers >= max(len(layers), 1)
        offloaded = layers[len(layers) - (self.layers or 0) :]
        stages: dict[Node, int] = {}
        for node in graph.nodes:
            if not _is_free(node) or node in graph.outputs.values():
                on_device = (everything or node.layer in offloaded) and self.supports(node)
                ready = max((stages.get(source, 0) for source in node.inputs), default=0)
                stages[node] = ready + (ready + on_device) % 2
        return stages


def _is_free(node: Node) -> bool:
    """Whether it is a leaf or a view of one, of which each fragment can have its own."""
    return not node.view_origin.inputs


def cut(graph: Graph, stages: Mapping[Node, int]) -> dict[int, Graph]:
    """The fragment of each stage. A value that crosses between two is an output of one and an input of the other."""
    keys = {node: f"split %{number}" for number, node in enumerate(graph.nodes)}
    copies: dict[int, dict[Node, Node]] = {stage: {} for stage in sorted(set(stages.values()))}
    outputs: dict[int, dict[str, Node]] = {stage: {} for stage in copies}

    def within(stage: int, node: Node) -> Node:
        if node not in copies[stage] and not _is_free(node):
            outputs[stages[node]][keys[node]] = copies[stages[node]][node]
            copies[stage][node] = replace(node, op=ops.Input(keys[node]), inputs=())
        return copies[stage].get(node, node)

    for node, stage in stages.items():
        inputs = tuple(within(stage, source) for source in node.inputs)
        copies[stage][node] = node if _is_free(node) else replace(node, inputs=inputs)
    for key, node in graph.outputs.items():
        outputs[stages[node]][key] = copies[stages[node]][node]
    return {stage: Graph(found) for stage, found in outputs.items()}


@dataclass
class _Fragment:
    graph: Graph
    backend: str
    program: Program
    groups: list[int]  # the whole layout's number for each of its own groups


class SplitProgram:
    """A program whose graph is cut into fragments, which run in turn on the host and on a device."""

    def __init__(
        self, graph: Graph, placement: Placement, backends: Sequence[Backend], layout: CacheLayout, limits: Limits
    ) -> None:
        """`backends` are the host's and the device's."""
        self.limits = limits
        self._placement = placement
        self._backends = backends
        self._fragments: list[_Fragment] = []
        self.cache: Cache = _SplitCache(layout, self._fragments)
        self.recompile(graph)

    def recompile(self, graph: Graph) -> None:
        """A fragment with slots is known by them, and keeps its program and so its part of the cache."""
        stages = self._placement.stages(graph)
        earlier = {(f.backend, frozenset(f.graph.slots)): f.program for f in self._fragments if f.graph.slots}
        fragments = []
        for stage, part in cut(graph, stages).items():
            name, compile_part = self._backends[stage % 2]
            log.info("%s runs %s", name, _summary([node for node in stages if stages[node] == stage]))
            layout = self.cache.layout.restricted_to(part.slots)
            if program := earlier.pop((name, frozenset(part.slots)), None):
                program.recompile(part)
            groups = [self.cache.layout.group_of(group.slots[0]) for group in layout.groups]
            fragments.append(_Fragment(part, name, program or compile_part(part, layout), groups))
        for fragment in self._fragments:
            if not any(fragment.program is kept.program for kept in fragments):
                fragment.program.close()
        self._fragments[:] = fragments
        self._guard = Guard(graph, self.cache.layout, self.limits)
        self._graph = graph

    def run(self, batch: Batch, inputs: Arrays | None = None, outputs: Sequence[str] | None = None) -> Arrays:
        known = dict(self._guard.check(batch, inputs))  # before any fragment has moved its cache on
        results: dict[str, np.ndarray] = {}
        for fragment in self._fragments:
            spans = [span._replace(tables=[span.tables[group] for group in fragment.groups]) for span in batch.spans]
            own = {key: known[key] for key in fragment.graph.inputs if key in known}  # a held one may be absent
            for key, array in fragment.program.run(Batch(spans), own).items():
                (results if key in self._graph.outputs else known)[key] = array
        return {key: results[key] for key in outputs or self._graph.outputs}

    def profile(self, enabled: bool) -> Mapping[str, float]:
        return dict(sum((Counter(fragment.program.profile(enabled)) for fragment in self._fragments), Counter()))

    def close(self) -> None:
        for fragment in self._fragments:
            fragment.program.close()


class _SplitCache:
    """A slot that layers on both sides share is kept by both."""

    def __init__(self, layout: CacheLayout, fragments: Sequence[_Fragment]) -> None:
        self.layout = layout
        self._fragments = fragments

    def copy(self, group: int, source: int, target: int) -> None:
        for cache, own in self._holders(group):
            cache.copy(own, source, target)

    def read(self, group: int, table: Sequence[int], start: int, stop: int) -> dict[str, np.ndarray]:
        arrays: dict[str, np.ndarray] = {}
        for cache, own in self._holders(group):
            arrays |= cache.read(own, table, start, stop)
        return {name: arrays[name] for name in self.layout.groups[group].arrays}

    def write(self, group: int, table: Sequence[int], start: int, arrays: Arrays) -> None:
        for cache, own in self._holders(group):
            cache.write(own, table, start, {name: arrays[name] for name in cache.layout.groups[own].arrays})

    def _holders(self, group: int) -> list[tuple[Cache, int]]:
        return [(f.program.cache, f.groups.index(group)) for f in self._fragments if group in f.groups]


def _summary(nodes: Sequence[Node]) -> str:
    layers = [node.layer for node in nodes if node.layer is not None]
    kinds = sorted({node.op.name for node in nodes if not node.op.is_view})
    place = f" of layers {min(layers)} to {max(layers)}" if layers else ""
    return f"{len(nodes)} nodes{place}: {', '.join(kinds)}"
