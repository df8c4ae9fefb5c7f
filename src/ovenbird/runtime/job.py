"""What the scheduler works on."""

from collections.abc import Callable

import numpy as np

from ovenbird.backends.batch import Span
from ovenbird.base.errors import StateError
from ovenbird.runtime.sequence import Sequence


class Job:
    """A wish for the rows of one graph output, at every position of a sequence from `wanted` onwards.

    The job ends when its sequence has no token left to compute, so `receive` keeps it going by appending one.
    Any thread may set `cancelled`, with no lock; all else happens under the runner's.
    """

    output = "logits"
    divisible = True  # an encoder must see its whole text in one step
    speculates = False  # `guess` is worth calling
    streaming = False  # its caller wants to hear of every step

    def __init__(self, sequence: Sequence, wanted: int) -> None:
        self.sequence = sequence
        self.wanted = wanted
        self.cancelled = False
        self.done = False
        self.error: BaseException | None = None
        self.listener: Callable[[], None] | None = None  # stands in for a caller who does not wait

    def guess(self) -> list[int]:
        """Tokens that are likely to come next. This alone runs outside the lock."""
        return []

    def receive(self, span: Span, rows: np.ndarray, seconds: float) -> bool:
        """Take the wanted rows of a span that took `seconds` to compute. Returns whether the job is complete."""
        self.wanted += len(rows)
        return self.wanted == len(self.sequence.tokens)

    def conclude(self) -> None:
        """Called once, however the job ends."""


class Readout(Job):
    """Collects rows into `result`, or with `summed` their sum in float64."""

    def __init__(self, sequence: Sequence, output: str, width: int, rows: range, *, summed: bool = False) -> None:
        super().__init__(sequence, rows.start)
        self.output = output
        self.result = np.zeros(width) if summed else np.empty((len(rows), width), np.float32)
        self.rows = rows

    def receive(self, span: Span, rows: np.ndarray, seconds: float) -> bool:
        kept, first = rows[: max(0, self.rows.stop - self.wanted)], self.wanted - self.rows.start
        if self.result.ndim == 1:
            for row in kept:  # in order, so that the sum does not depend on where the text was divided
                self.result += row
        else:
            self.result[first : first + len(kept)] = kept
        return super().receive(span, rows, seconds)

    def conclude(self) -> None:
        self.sequence.truncate(0)
        if self.cancelled:
            self.error = StateError("the engine was closed during the call")
