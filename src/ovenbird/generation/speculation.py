"""Speculative decoding: drafting the next few tokens, so that one step can verify them all.

A draft never decides anything. Each position is sampled as usual, and a right draft token only means that the logits of
the position after it are already there.
"""

import sys
from typing import Protocol

MAX_DRAFT = 7
_MAX_PAUSE = 64
_MIN_MATCH = 3
_MAX_MATCH = 12


class Drafter(Protocol):
    patience: int  # wrong drafts in a row before it is held back; until then it chooses their length itself

    def draft(self, tokens: list[int], count: int) -> list[int]:
        """Up to `count` tokens to follow `tokens`, which only ever grows between calls."""

    def close(self) -> None: ...


class Speculation:
    """One reply's drafts: longer after right ones, shorter after wrong ones, and none for a while if that goes on."""

    def __init__(self, drafter: Drafter) -> None:
        self.drafted = self.accepted = 0
        self.close = drafter.close
        self._drafter = drafter
        self._length = 3
        self._failures = 0
        self._pause = 0

    def draft(self, tokens: list[int], room: int) -> list[int]:
        if self._pause:
            self._pause -= 1
            return []
        length = MAX_DRAFT if self._failures < self._drafter.patience else self._length
        return self._drafter.draft(tokens, min(length, room)) if room else []

    def learn(self, drafted: int, accepted: int) -> None:
        self.drafted += drafted
        self.accepted += accepted
        if accepted == drafted:
            self._length = min(MAX_DRAFT, 2 * self._length + 1)
        else:
            self._length = max(1, (self._length + accepted) // 2)
        self._failures = self._failures // 2 if accepted else self._failures + 1
        excess = max(0, self._failures - self._drafter.patience - 1)
        self._pause = 0 if accepted else min(_MAX_PAUSE, 2**excess - 1)


class LookupDrafter:
    """Prompt lookup: the last few tokens may go on as they did last time. The more match, the longer the draft."""

    patience = 0

    def __init__(self) -> None:
        self._text = ""  # one character for each token, so that `str.rfind` does the search

    def draft(self, tokens: list[int], count: int) -> list[int]:
        self._text += "".join(chr(token % sys.maxunicode) for token in tokens[len(self._text) :])
        text = self._text
        matched = 0
        end = len(tokens) - 1
        for length in range(_MIN_MATCH, min(_MAX_MATCH, end) + 1):
            if (found := text.rfind(text[-length:], 0, end)) < 0:
                break
            matched = length
            end = found + length
        if not matched:
            return []
        period = tokens[end : end + count]  # a short one means that the text is repeating itself
        return (period * count)[: min(count, matched - _MIN_MATCH + 1)]

    def close(self) -> None:
        pass
