"""The log-probabilities of a prompt's own tokens, shared between prompts that start alike.

An evaluation harness sends one prompt for each answer to a question, and asks for the scores of all their tokens. The
prefix cache alone cannot help, since it has the common start's keys and values but not its scores. So those are kept
here, in a tree of the same pages of 32 tokens. Only the scheduler's thread comes here.
"""

from collections.abc import Hashable
from dataclasses import dataclass

from ovenbird.backends.cache import PAGE_TOKENS
from ovenbird.results import Logprob

MAX_KEPT = 1 << 17  # tokens and their alternatives, at about 250 bytes each

Scores = list[Logprob | None]


@dataclass(eq=False)
class _Page:
    """One page of tokens after one particular past. Until it has `scores`, a `scorer` may be computing them."""

    size: int
    scores: Scores | None = None
    scorer: "PromptScorer | None" = None


class ScoreCache:
    """The pages of an engine's latest scored prompts. The least recently used go first."""

    def __init__(self) -> None:
        self._pages: dict[tuple[Hashable, tuple[int, ...]], _Page] = {}  # by the page before, and their own tokens
        self._size = 0

    def pages_of(self, root: Hashable, tokens: list[int], alternatives: int) -> list[_Page]:
        """A prompt's whole pages, known or new. `root` is all that their scores depend on besides the tokens."""
        path = {}
        previous: Hashable = (root, alternatives)
        for stop in range(PAGE_TOKENS, len(tokens) + 1, PAGE_TOKENS):
            key = (previous, tuple(tokens[stop - PAGE_TOKENS : stop]))
            page = self._pages.pop(key, None)
            if page is None:
                page = _Page(PAGE_TOKENS * (1 + alternatives))
                self._size += page.size
            path[key] = previous = page
        self._pages.update(reversed(path.items()))  # so that a page outlasts those that follow it
        while self._size > MAX_KEPT:
            self._size -= self._pages.pop(next(iter(self._pages))).size
        return list(path.values())


class PromptScorer:
    """The scores of one prompt: first those that earlier prompts have left, and then those that its job computes."""

    def __init__(self, cache: ScoreCache, root: Hashable, tokens: list[int], alternatives: int) -> None:
        self.scores: Scores = [None]  # nothing predicts the first token
        self.alternatives = alternatives
        self._cache = cache
        self._root = root
        self._tokens = tokens
        self._pages: list[_Page] = []
        self._awaited: tuple[_Page, PromptScorer] | None = None

    def begin(self) -> None:
        """Claim the pages that nobody has. It waits only for an earlier job, which the scheduler admits first."""
        self._pages = self._cache.pages_of(self._root, self._tokens, self.alternatives)
        for page in self._pages:
            if page.scorer:
                self._awaited = page, page.scorer
            elif page.scores is None:
                page.scorer = self

    def catch_up(self) -> bool:
        """Take over the scores that are known. Returns False while an earlier job is still computing some of them."""
        if self._awaited:
            page, scorer = self._awaited
            if page.scorer is scorer:
                return False
            self._awaited = None
        for index in range(len(self.scores) // PAGE_TOKENS, len(self._pages)):
            if (known := self._pages[index].scores) is None:
                break
            self.scores[index * PAGE_TOKENS :] = known
        return True

    def extend(self, scores: Scores) -> None:
        first = len(self.scores) // PAGE_TOKENS
        self.scores += scores
        for index in range(first, len(self.scores) // PAGE_TOKENS):
            page = self._pages[index]
            page.scores = self.scores[index * PAGE_TOKENS : (index + 1) * PAGE_TOKENS]
            page.scorer = None

    def close(self) -> None:
        for page in self._pages:
            if page.scorer is self:
                page.scorer = None
        self._pages = []
        self._awaited = None
