"""Beam search, with each beam a job of the scheduler. With one beam it is greedy decoding, or sampling."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ovenbird.backends.batch import Span
from ovenbird.backends.program import Arrays
from ovenbird.base.errors import StateError
from ovenbird.runtime.job import Job
from ovenbird.speech.runner import Window

# From the tokens so far and a row of logits, which it may spoil, to the tokens worth trying and their log-probabilities
Propose = Callable[[list[int], np.ndarray], list[tuple[int, float]]]


class Hypothesis(NamedTuple):
    """A candidate text. `tokens` leaves out the end token; if that came, `logprobs` has one more entry, for it."""

    tokens: list[int]
    logprobs: list[float]
    total: float = 0.0

    @property
    def ended(self) -> bool:
        return len(self.logprobs) > len(self.tokens)


class _Beam(Job):
    """The job of one beam. After each step it pauses until the other beams have their proposals too."""

    def __init__(self, search: "BeamSearch", window: Window, prefix: list[int]) -> None:
        sequence = window.sequence(prefix)
        super().__init__(sequence, len(sequence.tokens) - 1)
        self.hypothesis = Hypothesis([], [])
        self.proposals: list[tuple[int, float]] = []
        self._search = search

    def receive(self, span: Span, rows: Arrays, seconds: float) -> bool:
        if span.outputs:
            self.proposals = self._search.propose(self.hypothesis.tokens, rows["logits"][0].copy())
            self.paused = True
            self._search.advance()
        return False

    def go_on(self, hypothesis: Hypothesis) -> None:
        self.hypothesis = hypothesis
        self.sequence.append(hypothesis.tokens[-1])
        self.first_output = len(self.sequence.tokens) - 1
        self.paused = False

    def conclude(self) -> None:
        self.sequence.truncate(0)
        self._search.stop()


class BeamSearch:
    """A beam search over one window.

    It ends when `width` hypotheses have reached the `end` token, or `gives_up` on the tokens of the best other.
    """

    def __init__(self, width: int, end: int, propose: Propose, gives_up: Callable[[list[int]], bool]) -> None:
        self.propose = propose
        self._width = width
        self._end = end
        self._gives_up = gives_up
        self._beams: list[_Beam] = []
        self._finished: list[Hypothesis] = []
        self._best: Hypothesis | None = None

    def run(self, window: Window, prefix: list[int]) -> Hypothesis:
        """The hypothesis whose tokens are likeliest on average."""
        self._beams = [_Beam(self, window, prefix) for _ in range(self._width)]
        for beam in self._beams[1:]:  # they would all begin alike
            beam.paused = True
        window.driver.complete(self._beams)
        if self._best is None:
            raise StateError("the transcriber was closed during the call")
        return self._best

    def advance(self) -> None:
        if not all(beam.paused for beam in self._beams):
            return
        survivors = self._select()
        if len(self._finished) < self._width and survivors and not self._gives_up(survivors[0][1].tokens):
            self._reassign(survivors)
            return
        candidates = self._finished or [hypothesis for _, hypothesis in survivors]
        self._best = max(candidates, key=lambda hypothesis: hypothesis.total / len(hypothesis.logprobs))
        self.stop()

    def stop(self) -> None:
        for beam in self._beams:
            beam.cancel()

    def _select(self) -> list[tuple[_Beam, Hypothesis]]:
        """The best continuations, each after the beam that it comes from. Those that end are set aside."""
        proposals = [(beam, *proposal) for beam in self._beams for proposal in beam.proposals]
        proposals.sort(key=lambda each: -(each[0].hypothesis.total + each[2]))
        survivors = []
        for beam, token, logprob in proposals:
            tokens, logprobs, total = beam.hypothesis
            if token == self._end:
                self._finished.append(Hypothesis(tokens, [*logprobs, logprob], total + logprob))
            else:
                survivors.append((beam, Hypothesis([*tokens, token], [*logprobs, logprob], total + logprob)))
            if len(survivors) == self._width:
                break
        for beam in self._beams:
            beam.proposals = []
        return survivors

    def _reassign(self, survivors: list[tuple[_Beam, Hypothesis]]) -> None:
        """A beam takes its own best continuation. For its others, beams that have none become its clones."""
        parents = {parent for parent, _ in survivors}
        spare = [beam for beam in self._beams if beam not in parents]
        assigned: dict[_Beam, Hypothesis] = {}
        for parent, hypothesis in survivors:
            beam = parent
            if parent in assigned:
                beam = spare.pop()
                beam.sequence.clone_from(parent.sequence)
            assigned[beam] = hypothesis
        for beam, hypothesis in assigned.items():
            beam.go_on(hypothesis)
