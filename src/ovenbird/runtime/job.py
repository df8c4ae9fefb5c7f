"""What the scheduler works on."""

import weakref
from collections.abc import Callable

import numpy as np

from ovenbird.backends.batch import Span
from ovenbird.backends.program import Arrays
from ovenbird.base.errors import StateError
from ovenbird.base.tokens import indivisible
from ovenbird.runtime.sequence import Sequence

Errand = Callable[[], None]


class Job:
    """One request to the scheduler: run this sequence, and return its outputs' rows from position `first_output` on.

    The job ends when its sequence has no token left to compute, so `receive` keeps it going by appending one.
    """

    outputs: tuple[str, ...] = ("logits",)
    chunkable = True  # an encoder must see its whole text in one step
    speculates = False  # `draft` is worth calling
    drafts_in_cache = False  # and needs the pages of the positions that it drafts
    persistent = False  # its pages are worth keeping on disk
    streaming = False  # its caller wants to hear of every step

    def __init__(self, sequence: Sequence, first_output: int) -> None:
        self.sequence = sequence
        self.first_output = first_output
        self.paused = False  # its caller has fallen behind
        self.errand: Errand | None = None  # it sits out the steps until this is done
        self.done = False
        self.error: BaseException | None = None
        self.listener: Callable[[], None] | None = None  # stands in for a caller who does not wait
        self.owner: weakref.ref[object] | None = None  # dropping this object cancels the job
        self._cancelled = False

    @property
    def cancelled(self) -> bool:
        return self._cancelled or (self.owner is not None and self.owner() is None)

    @property
    def decoding(self) -> bool:
        """Whether it is past its prompt, with one new token and perhaps a draft to compute."""
        return self.chunkable and self.sequence.pending == 1 + self.sequence.drafted

    @property
    def least_span(self) -> int:
        """The fewest tokens that it can compute in a step. Those of some media must see each other."""
        sequence = self.sequence
        return len(indivisible(sequence.tokens, sequence.computed)) if self.chunkable else sequence.pending

    def cancel(self) -> None:
        """End the job before its next step. Any thread may call this at any time."""
        self._cancelled = True

    def begin(self) -> None:
        """Called once, when the job joins the queue."""

    def is_ready(self) -> bool:
        """Asked before each step. A job may wait for an earlier one, which is computing what it needs."""
        return True

    def prepare(self, positions: range) -> Errand | None:
        """Slow work that must come before these positions, such as encoding a picture. It gets a thread of its own."""
        return None

    def fill_inputs(self, span: Span, inputs: Arrays) -> None:
        """Write the span's rows of the graph's other inputs, if they are not those of plain text."""

    def draft(self, costs: list[float]) -> list[int]:
        """Tokens that are likely to come next. Like a step, this may be slow; it must not change the sequence.

        With a draft of k tokens, the job's share of the next step takes `costs[k]` seconds. None may be longer.
        """
        return []

    def receive(self, span: Span, rows: Arrays, seconds: float) -> bool:
        """Take each output's rows for a span that took `seconds` to compute. Returns whether the job is complete."""
        self.first_output += span.outputs
        return self.first_output == len(self.sequence.tokens)

    def conclude(self) -> None:
        """Called once, however the job ends."""


class Readout(Job):
    """A job that collects `rows` of an output into `result`, or with `summed` their sum in float64."""

    cached = False  # whether its pages stay for later sequences that start the same way

    def __init__(self, sequence: Sequence, output: str, width: int, rows: range, *, summed: bool = False) -> None:
        super().__init__(sequence, rows.start)
        self.outputs = (output,)
        self.result = np.zeros(width) if summed else np.empty((len(rows), width), np.float32)
        self.rows = rows

    def receive(self, span: Span, rows: Arrays, seconds: float) -> bool:
        kept = rows[self.outputs[0]][: max(0, self.rows.stop - self.first_output)]
        if self.result.ndim == 1:
            for row in kept:  # in order, so that the sum does not depend on where the text was divided
                self.result += row
        else:
            first = self.first_output - self.rows.start
            self.result[first : first + len(kept)] = kept
        return super().receive(span, rows, seconds)

    def conclude(self) -> None:
        if not self.cached:
            self.sequence.truncate(0)
        if self.cancelled and not self.error:
            self.error = StateError("the engine was closed during the call")
