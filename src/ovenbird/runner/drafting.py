"""The forward pass of a model that has a drafter of its own. `graph.passes.drafter` says how the two are joined."""

import logging

import numpy as np

from ovenbird.backends.batch import Batch, Span
from ovenbird.backends.program import Arrays, Program
from ovenbird.graph import Graph
from ovenbird.graph.passes.drafter import FEATURES, FIRST_POSITION, HIDDEN, PREVIOUS, STORED
from ovenbird.runner.forward import ForwardPass
from ovenbird.runner.network import Network
from ovenbird.runtime.job import Job
from ovenbird.runtime.scheduler import Work

log = logging.getLogger(__name__)


class DraftingPass(ForwardPass):
    """A forward pass after which the drafter catches up, whichever job it served, so that any prefix can be shared."""

    def __init__(self, network: Network, program: Program) -> None:
        assert network.drafter
        self.drafter = network.drafter
        self._failed = False
        super().__init__(network, program)

    def guess(
        self, job: Job, token: int, ahead: int, previous: np.ndarray, output: str
    ) -> tuple[np.ndarray, np.ndarray] | None:
        """The drafter's logits and its estimate of the features, for a token `ahead` places after the computed ones.

        Call it between two steps. A drafter with a cache needs the page of that position. None means that it failed.
        """
        sequence = job.sequence
        # Without one, it looks at the model's cache from the last position that has been computed.
        start = sequence.computed + ahead if self.drafter.has_cache else sequence.computed - 1
        span = Span([token], start, sequence.pages.tables)
        batch = Batch([span])
        inputs = self._inputs(batch, [(job, span)])
        inputs[PREVIOUS][0] = previous
        if FIRST_POSITION in inputs:
            inputs[FIRST_POSITION][0] = sequence.computed
        results = self._run_drafter(batch, inputs, [output, HIDDEN])
        return (results[output][0], results[HIDDEN][0].copy()) if results else None

    def _complete(self, graph: Graph) -> Graph:
        return self.drafter.attached_to(graph)

    def _run(self, batch: Batch, work: Work, inputs: Arrays, outputs: list[str]) -> Arrays:
        results = self._program.run(batch, inputs, [*outputs, FEATURES])
        features = results[FEATURES]
        if self.drafter.has_cache:
            self._catch_up(batch, work, inputs, features)
        end = 0
        for job, span in work:
            rows = len(span.tokens) if self.drafter.has_cache else span.outputs
            end += rows
            kept = min(rows, 1 + job.sequence.drafted)  # any of these may turn out to be the last
            job.sequence.pages.features = dict(enumerate(features[end - kept : end].copy(), span.stop - kept))
        return results

    def _catch_up(self, batch: Batch, work: Work, inputs: Arrays, features: np.ndarray) -> None:
        """Store the drafter's keys and values for the batch's tokens.

        The features before a span are unknown if the cache was cut there, or came from a file. Zeros stand in for
        them, which spoils that one position for the drafter and nothing else.
        """
        previous = inputs[PREVIOUS]
        previous[1:] = features[:-1]
        for (job, span), row in zip(work, batch.row_starts, strict=False):
            previous[row] = job.sequence.pages.features.get(span.start - 1, 0)
        self._run_drafter(batch, inputs, [STORED])

    def _run_drafter(self, batch: Batch, inputs: Arrays, outputs: list[str]) -> Arrays | None:
        if not self._failed:
            try:
                return self._program.run(batch, inputs, outputs)
            except Exception as error:
                log.warning("the model's drafter failed, and replies go on without it: %s", error)
                self._failed = True
        return None
