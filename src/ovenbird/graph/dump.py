"""A graph as text, or in Graphviz's DOT language. In both, %n is the node `graph.nodes[n]`."""

import json
from itertools import groupby

from ovenbird.graph import ops
from ovenbird.graph.graph import Graph
from ovenbird.graph.node import Node

_MAX_TUPLE_LENGTH = 6


def to_text(graph: Graph) -> str:
    """A line for each node, with its op, inputs, attributes, type, name and layer, and then the outputs."""
    ids = _ids(graph)
    lines = []
    for node, label in ids.items():
        arguments = ", ".join([*(ids[source] for source in node.inputs), *_attributes(node.op)])
        notes = [_printable(node.name)] * bool(node.name) + [f"layer {node.layer}"] * (node.layer is not None)
        lines.append(f"{label} = {node.op.name}({arguments}): {_type(node)}{'  # ' * bool(notes)}{', '.join(notes)}")
    lines += [f"output {key!r} = {ids[node]}" for key, node in graph.outputs.items()]
    return "\n".join(lines) + "\n"


def to_dot(graph: Graph) -> str:
    """For `dot -Tsvg`. Each layer is a cluster, leaves are grey, and outputs have a double border."""
    ids = _ids(graph)
    lines = ["digraph ovenbird {", '  node [shape=box, fontname="monospace"];']
    by_layer = sorted(graph.nodes, key=lambda node: -1 if node.layer is None else node.layer)
    for layer, nodes in groupby(by_layer, lambda node: node.layer):
        boxes = [f'  "{ids[node]}" [{_box(graph, node, ids[node])}];' for node in nodes]
        cluster = [f"  subgraph cluster_{layer} {{", f'    label="layer {layer}";', *(f"  {b}" for b in boxes), "  }"]
        lines += boxes if layer is None else cluster
    lines += [f'  "{ids[source]}" -> "{ids[node]}";' for node in graph.nodes for source in node.inputs]
    return "\n".join([*lines, "}"]) + "\n"


def _box(graph: Graph, node: Node, label: str) -> str:
    keys = [f"output {key!r}" for key, output in graph.outputs.items() if output is node]
    rows = [f"{label} {node.op.name}", _printable(node.name), *_attributes(node.op), _type(node), *keys]
    text = json.dumps("\n".join(filter(None, rows)), ensure_ascii=False)  # DOT quotes as JSON does
    return f"label={text}" + ", style=filled" * (not node.inputs) + ", peripheries=2" * bool(keys)


def _ids(graph: Graph) -> dict[Node, str]:
    return {node: f"%{number}" for number, node in enumerate(graph.nodes)}


def _printable(name: str) -> str:
    """A name comes from a file, and may hold anything."""
    return name if name.isprintable() else ascii(name)


def _type(node: Node) -> str:
    return f"{node.dtype}{list(node.shape)}"


def _attributes(op: ops.Op) -> list[str]:
    if isinstance(op, ops.Weight):
        return [op.tensor.type.name]
    values = {name: value for name, value in ops.attributes(op).items() if name != "function"}
    return [f"{name}={_brief(value)}" for name, value in values.items() if value is not None]


def _brief(value: object) -> str:
    if isinstance(value, tuple) and len(value) > _MAX_TUPLE_LENGTH:
        return f"({_brief(value[0])}, ... {len(value)} in all, {_brief(value[-1])})"
    return f"{value:g}" if isinstance(value, float) else repr(value)
