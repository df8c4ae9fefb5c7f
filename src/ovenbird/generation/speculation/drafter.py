"""What a drafter is, and how long its drafts may be.

A draft never decides anything. Each position is sampled as usual, and a right draft token only means that the logits of
the position after it are already there.
"""

from typing import Protocol

MAX_DRAFT = 7
_MAX_PAUSE = 64


class Drafter(Protocol):
    """A cheap guesser of one reply's next tokens."""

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
