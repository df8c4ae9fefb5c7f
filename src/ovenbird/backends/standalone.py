"""Running a graph with no model around it."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

from ovenbird.backends import compile_graph
from ovenbird.backends.batch import Batch, Span
from ovenbird.backends.cache import PAGE_TOKENS, CacheLayout
from ovenbird.backends.program import Arrays
from ovenbird.base.options import Options
from ovenbird.graph import Axis, Graph, Node, ops


def run_graph(
    graph: Graph | Mapping[str, Node], inputs: Arrays | None = None, *, tokens: Sequence[int] = (), **options: Any
) -> dict[str, np.ndarray]:
    """Compile `graph`, run it once and return its outputs. `options` are an engine's, such as `device`.

    A dynamic axis is one sequence that starts at position 0: `tokens`, or as many rows as the inputs have.
    Where an output is an input after `write`s, the caller's array is updated too.
    """
    graph = graph if isinstance(graph, Graph) else Graph(graph)
    inputs = inputs or {}
    dynamic = [len(inputs[key]) for key, node in graph.inputs.items() if key in inputs and Axis.TOKENS in node.shape]
    tokens = list(tokens) or [0] * (dynamic[0] if dynamic else 1)
    chosen = Options(**options)
    chosen = replace(chosen, chunk_size=chosen.chunk_size or len(tokens))
    with closing(compile_graph(graph, chosen, len(tokens))) as program:
        span = Span(tokens, 0, lone_tables(program.cache.layout, len(tokens)), len(tokens))
        results = {key: array.copy() for key, array in program.run(Batch([span]), inputs).items()}
    for key, node in graph.outputs.items():
        target = node
        while isinstance(target.op, ops.Write):
            target = target.inputs[0]
        if target is not node and isinstance(target.op, ops.Input):
            inputs[target.op.key][...] = results[key]
    return results


def lone_tables(layout: CacheLayout, length: int) -> list[list[int]]:
    """Page tables for a sequence of up to `length` tokens that has the cache to itself."""
    pages = -(-length // PAGE_TOKENS)
    return [[1] if group.recurrent else list(range(1, pages + 1)) for group in layout.groups]
