"""Guessing the next few tokens, so that one step can check them all.

A guess never decides anything. Each position is sampled as usual, and a right guess only means that the logits of
the position after it are already there.
"""

import sys
from typing import Protocol

MAX_GUESSED = 7
_MAX_PAUSE = 64
_MIN_MATCH = 3
_MAX_MATCH = 12


class Guesser(Protocol):
    def guess(self, tokens: list[int], count: int) -> list[int]:
        """Up to `count` tokens to follow `tokens`, which only ever grows between calls."""

    def close(self) -> None: ...


class Speculation:
    """One reply's guesses: longer after right ones, shorter after wrong ones, and none for a while if that goes on."""

    def __init__(self, guesser: Guesser) -> None:
        self.drafted = self.accepted = 0
        self.close = guesser.close
        self._guesser = guesser
        self._length = 3
        self._failures = 0
        self._pause = 0

    def guess(self, tokens: list[int], room: int) -> list[int]:
        if self._pause:
            self._pause -= 1
            return []
        return self._guesser.guess(tokens, min(self._length, room)) if room else []

    def learn(self, guessed: int, right: int) -> None:
        self.drafted += guessed
        self.accepted += right
        if right == guessed:
            self._length = min(MAX_GUESSED, 2 * self._length + 1)
        else:
            self._length = max(1, (self._length + right) // 2)
        self._failures = self._failures // 2 if right else self._failures + 1
        self._pause = 0 if right else min(_MAX_PAUSE, 2 ** (self._failures - 1) - 1)


class Lookup:
    """Guesses that the last few tokens go on as they did when they last occurred: the more match, the further."""

    def __init__(self) -> None:
        self._text = ""  # one character for each token, so that `str.rfind` does the search

    def guess(self, tokens: list[int], count: int) -> list[int]:
        self._text += "".join(chr(token % sys.maxunicode) for token in tokens[len(self._text) :])
        text, matched, end = self._text, 0, len(tokens) - 1
        for length in range(_MIN_MATCH, min(_MAX_MATCH, end) + 1):
            if (found := text.rfind(text[-length:], 0, end)) < 0:
                break
            matched, end = length, found + length
        if not matched:
            return []
        period = tokens[end : end + count]  # a short one means that the text is repeating itself
        return (period * count)[: min(count, matched - _MIN_MATCH + 1)]

    def close(self) -> None:
        pass
