"""What every drafter is."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ovenbird.generation.drawing import draw, log_normaliser
from ovenbird.runtime.job import Job
from ovenbird.settings import Settings


class Guess(NamedTuple):
    """A token that may come next. Guesses of one `kind` are about equally reliable."""

    token: int
    kind: int


class Drafter:
    """A cheap guesser of one reply's next tokens."""

    chances: tuple[float, ...] = (0.2, 0.35, 0.5, 0.7, 0.9)  # that a guess of each kind is right, until that is known
    free = False  # its guesses take no time worth counting
    writes_cache = False  # it needs the sequence's pages for the positions that it guesses

    def guesses(self, job: Job) -> Iterator[Guess]:
        """The tokens after the job's, each worked out when it is asked for. Between calls, tokens only grow."""
        raise NotImplementedError

    def close(self) -> None:
        """Called when the reply ends."""


def guess_from(logits: np.ndarray, settings: Settings, position: int) -> Guess:
    """A network's guess, whose kind is its confidence. It is drawn with the reply's seed, to agree more often."""
    token = draw(logits.copy(), settings, position)
    confidence = math.exp(logits.item(token) - log_normaliser(logits))
    kinds = len(Drafter.chances)
    return Guess(token, min(int(confidence * kinds), kinds - 1))
