"""The one driver that runs every pass."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from ovenbird.graph.graph import Graph
from ovenbird.graph.node import Node, in_layer
from ovenbird.graph.ops import Op


@dataclass(frozen=True)
class Pass:
    """A pattern and a function: `rule` sees each node whose op is one of `pattern`, and returns its stand-in or None.

    The rule's second argument says whether a node has just one reader, and so may be absorbed.
    """

    name: str
    pattern: type[Op] | tuple[type[Op], ...]
    rule: Callable[[Node, Callable[[Node], bool]], Node | None]


def rewrite(graph: Graph, passes: Iterable[Pass]) -> Graph:
    """The graph after one sweep of each pass in turn, from inputs to outputs."""
    for one in passes:
        graph = _sweep(graph, one)
    return graph


def _sweep(graph: Graph, one: Pass) -> Graph:
    current: dict[Node, Node] = {}
    sole_readers: dict[Node, bool] = {}
    for old in graph.nodes:
        inputs = tuple(current[source] for source in old.inputs)
        node = old if inputs == old.inputs else replace(old, inputs=inputs)
        if isinstance(node.op, one.pattern):
            with in_layer(node.layer):
                node = one.rule(node, lambda other: sole_readers.get(other, True)) or node
            assert (node.shape, node.dtype) == (old.shape, old.dtype), f"{one.name} changed the type of {old}"
        current[old] = node
        sole_readers[node] = sole_readers.get(node, True) and graph.has_one_reader(old)
    if all(current[node] is node for node in graph.outputs.values()):
        return graph
    return Graph({key: current[node] for key, node in graph.outputs.items()})
