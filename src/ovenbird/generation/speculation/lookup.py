"""Drafts from the text itself."""

import sys
from bisect import bisect_right
from collections.abc import Iterator
from itertools import count

from ovenbird.generation.speculation.drafter import Drafter, Guess
from ovenbird.runtime.job import Job

_MATCHES = (1, 2, 3, 4, 6, 12)  # the lengths of match at which the next kind of guess begins
_A_COPY = 6  # so many matching tokens are no coincidence


class LookupDrafter(Drafter):
    """Prompt lookup: the last few tokens may go on as they did last time. The more match, the likelier that is.

    Where a copy departs from its source, one token may have been replaced, as when a variable is renamed. So the
    next guess is that the copy goes on after it. That is the kind with no matching token.
    """

    chances = (0.3, 0.12, 0.25, 0.4, 0.5, 0.7, 0.9)
    free = True

    def __init__(self) -> None:
        self._text = ""  # one character for each token, so that `str.rfind` does the search
        self._source: int | None = None  # the place of the token that is expected next
        self._matched = 0

    def guesses(self, job: Job) -> Iterator[Guess]:
        added = "".join([chr(token % sys.maxunicode) for token in job.sequence.tokens[len(self._text) :]])
        self._text += added
        self._follow(added)
        if self._source is None:
            self._search()
        if (source := self._source) is None:
            return
        period = len(self._text) - source  # a short one means that the text is repeating itself
        matched = self._matched
        for ahead in count():
            yield Guess(ord(self._text[source + ahead % period]), bisect_right(_MATCHES, matched))
            matched = _longer(matched)

    def _follow(self, added: str) -> None:
        for token in added:
            if self._source is None:
                return
            if token == self._text[self._source]:
                self._matched = _longer(self._matched)
                self._source += 1
            elif self._matched > _A_COPY:
                self._matched = 0
                self._source += 1
            else:
                self._source = None

    def _search(self) -> None:
        """Find the latest of the longest matches."""
        text = self._text
        end = len(text) - 1
        for length in range(1, min(_MATCHES[-1], end) + 1):
            if (found := text.rfind(text[-length:], 0, end)) < 0:
                break
            end = found + length
            self._source = end
            self._matched = length


def _longer(matched: int) -> int:
    return matched + 1 if matched else _A_COPY
