"""Drafts from a model's own drafter: a multi-token-prediction layer, or an assistant."""

from collections.abc import Iterator
from itertools import count

import numpy as np

from ovenbird.generation.speculation.drafter import Drafter, Guess, guess_from
from ovenbird.graph.passes.drafter import COMMON_LOGITS, LOGITS
from ovenbird.runner.drafting import DraftingPass
from ovenbird.runtime.job import Job
from ovenbird.settings import Settings

_RECENT_TOKENS = 64
_MAX_RARE_SHARE = 0.15  # beyond it, the guesses that are lost cost more than the whole head


class OwnDrafter(Drafter):
    """A small network that was trained with the model, and guesses from its hidden state.

    The head is a large part of its work, so it guesses among the commonest tokens, unless the text has many others.
    """

    def __init__(self, forward: DraftingPass, settings: Settings) -> None:
        self.writes_cache = forward.drafter.has_cache
        self._forward = forward
        self._settings = settings
        self._common = forward.drafter.common

    def guesses(self, job: Job) -> Iterator[Guess]:
        sequence = job.sequence
        features = sequence.pages.features.get(sequence.computed - 1)
        if features is None:
            return
        output = COMMON_LOGITS if self._is_common(sequence.tokens[-_RECENT_TOKENS:]) else LOGITS
        token = sequence.tokens[-1]
        for ahead in count():
            if (guessed := self._forward.guess(job, token, ahead, features, output)) is None:
                return
            logits, features = guessed
            token, kind = guess_from(logits, self._settings, len(sequence.tokens) + ahead)
            if output == COMMON_LOGITS:
                token = self._common_token(token)
            yield Guess(token, kind)

    def _is_common(self, tokens: list[int]) -> bool:
        ids = np.array(tokens)
        common = sum(np.count_nonzero((ids >= run.start) & (ids < run.stop)) for run in self._common)
        return bool(common >= (1 - _MAX_RARE_SHARE) * len(tokens))

    def _common_token(self, index: int) -> int:
        for run in self._common:
            if index < len(run):
                break
            index -= len(run)
        return run[index]
