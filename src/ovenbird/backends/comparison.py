"""Finding the node at which a backend leaves `reference`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ovenbird.backends.standalone import run_graph
from ovenbird.formats.quants import FORMATS
from ovenbird.graph import Graph, Node, ops

TOLERANCE = 0.005
# A backend may round the activations of a quantised product to 8 bits, which moves its result by about 1%.
QUANTISED_TOLERANCE = 0.05


class Verdict(NamedTuple):
    """One node's relative L2 error. A `fused` verdict is on an output of the graph as it normally runs."""

    number: int
    node: Node
    error: float
    tolerance: float
    fused: bool = False

    @property
    def departs(self) -> bool:
        return not self.error <= self.tolerance


def compare(graph: Graph, tokens: Sequence[int], tolerance: float | None = None, **options: Any) -> Iterator[Verdict]:
    """A verdict on each computed node in turn, as the device of `options` computes it for one sequence.

    `reference` is given the device's own values of the node's inputs, so errors do not build up, and the node that
    fails is the one at fault. Reading every node keeps the device from fusing any, so last come the outputs of the
    untouched graph, against those of that run.
    """
    numbers = {node: number for number, node in enumerate(graph.nodes)}
    keys = {node: f"%{number}" for node, number in numbers.items() if node.view_origin.inputs}
    values = run_graph({key: node for node, key in keys.items()}, tokens=tokens, **options)
    for node, key in keys.items():
        stand_ins = {x: replace(x, op=ops.Input(keys[x]), inputs=()) for x in node.inputs if x in keys}
        alone = replace(node, inputs=tuple(stand_ins.get(source, source) for source in node.inputs))
        given = {keys[source]: values[keys[source]] for source in stand_ins}
        expected = run_graph({key: alone}, given, tokens=tokens, device="reference")[key]
        yield Verdict(numbers[node], node, _error(values[key], expected), tolerance or _usual_tolerance([node]))
    for key, actual in run_graph(graph, tokens=tokens, **options).items():
        if (node := graph.outputs[key]) in keys:
            error = _error(actual, values[keys[node]])
            yield Verdict(numbers[node], node, error, tolerance or _usual_tolerance(graph.nodes), fused=True)


def _usual_tolerance(nodes: Sequence[Node]) -> float:
    matrices = (node.inputs[0].op for node in nodes if isinstance(node.op, ops.MulMat | ops.MulMatId))
    quantised = any(isinstance(matrix, ops.Weight) and matrix.tensor.type in FORMATS for matrix in matrices)
    return QUANTISED_TOLERANCE if quantised else TOLERANCE


def _error(actual: np.ndarray, expected: np.ndarray) -> float:
    """NaN where either has a value that is not finite: the first such node is worth finding, whoever is at fault."""
    with np.errstate(invalid="ignore"):
        wide = expected.astype(np.float64)
        return float(np.linalg.norm(actual - wide) / (np.linalg.norm(wide) or 1))
