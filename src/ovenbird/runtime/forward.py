"""The forward pass of one batch, with the inputs that its jobs bring besides their tokens."""

from collections.abc import Callable

import numpy as np

from ovenbird.backends.batch import Batch
from ovenbird.backends.program import Arrays, Program
from ovenbird.graph import Axis, Graph
from ovenbird.runtime.scheduler import Work


def forward_pass(
    program: Program, graph: Graph | None, shared_inputs: Callable[[Work], Arrays] = lambda _: {}
) -> Callable[[Batch, Work], Arrays]:
    """`shared_inputs` gives those that belong to no one job, such as the scales of adapters."""
    per_token = {key: node for key, node in (graph.inputs if graph else {}).items() if node.dynamic_axis == Axis.TOKENS}

    def forward(batch: Batch, work: Work) -> Arrays:
        inputs = dict(shared_inputs(work))
        for key, node in per_token.items():
            inputs[key] = np.zeros([len(batch.tokens), *map(node.dim, range(1, len(node.shape)))], node.dtype)
        for (job, span), row in zip(work, batch.row_starts, strict=False):
            for key, rows in job.inputs(span).items():
                inputs[key][row : row + len(span.tokens)] = rows
        return program.run(batch, inputs, sorted({job.output for job, _ in work}))

    return forward
