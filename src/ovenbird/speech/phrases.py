"""Phrases: what a model has said of one window, with times in samples from the window's start."""

from typing import NamedTuple, TypeVar

import numpy as np

from ovenbird.formats.sound import SAMPLE_RATE
from ovenbird.models.mel import HOP
from ovenbird.speech.decoding import Reading

FADING = 4 * SAMPLE_RATE // 10  # the alignment may end a word this long before its sound has died away
_OVERLAP = 2 * SAMPLE_RATE  # speech may just have begun at the end of a window that seemed to have none
_MAX_TAIL_SAMPLES = 3 * SAMPLE_RATE // 2  # more sound than this after the last phrase is read again


Timed = TypeVar("Timed", "TimedWord", "Phrase")


class TimedWord(NamedTuple):
    """A word of a phrase."""

    text: str
    start: int
    end: int
    probability: float


class Phrase(NamedTuple):
    """The words between two timestamps: the tokens of a reading from `first` on. It is `closed` if one ended it."""

    start: int
    end: int
    tokens: list[int]
    closed: bool
    first: int = 0
    text: str = ""
    words: tuple[TimedWord, ...] = ()

    @property
    def spoken_until(self) -> int:
        """The end of its last word, which its timestamp may miss either way."""
        return self.words[-1].end if self.words else self.end

    def later_by(self, samples: int) -> "Phrase":
        """No time falls below 0."""

        def moved(timed: Timed) -> Timed:
            return timed._replace(start=max(0, timed.start + samples), end=max(0, timed.end + samples))

        return moved(self)._replace(words=tuple(map(moved, self.words)))


class Stretch(NamedTuple):
    """A part of a recording that is done with. There is no `reading` of one that cannot hold speech.

    `speech` has the voice activity of its frames. It was `heard_with` so many samples before it.
    """

    start: int
    length: int
    reading: Reading | None = None
    phrases: tuple[Phrase, ...] = ()
    speech: np.ndarray = np.zeros(0, bool)
    heard_with: int = 0


def settle(phrases: list[Phrase], heard: int, *, interrupted: bool) -> tuple[list[Phrase], int]:
    """The phrases to keep, and the whole frames' samples that are done with. The sound goes on if `interrupted`."""
    if not phrases:
        return [], max(heard - _OVERLAP, heard // 2) if interrupted else heard
    *earlier, last = phrases
    may_be_cut = not last.closed or (interrupted and last.end > heard - SAMPLE_RATE)
    if may_be_cut and earlier and earlier[-1].end >= SAMPLE_RATE:
        return earlier, earlier[-1].end // HOP * HOP
    end = last.end if interrupted else max(last.end, last.spoken_until)
    if end >= SAMPLE_RATE and (interrupted or heard - end > _MAX_TAIL_SAMPLES):
        return phrases, end // HOP * HOP
    return phrases, heard
