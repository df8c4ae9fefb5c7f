"""Drafts from a model's own drafter: a multi-token-prediction layer, an assistant, or EAGLE-3."""

from collections.abc import Iterator
from itertools import count

from ovenbird.generation.speculation.drafter import Drafter, Guess, guess_from
from ovenbird.graph.passes.drafter import COMMON_LOGITS, LOGITS
from ovenbird.runner.drafting import DraftingPass
from ovenbird.runtime.job import Job
from ovenbird.settings import Settings

_RECENT_TOKENS = 64
_MAX_RARE_SHARE = 0.15  # beyond it, the guesses that are lost cost more than the whole head


class OwnDrafter(Drafter):
    """A small network that was trained for the model, and guesses from its hidden state.

    The head is a large part of its work, so it guesses among the commonest tokens, unless the text has many others.
    """

    def __init__(self, forward: DraftingPass, settings: Settings) -> None:
        self.writes_cache = forward.drafter.has_cache
        self._forward = forward
        self._settings = settings

    def guesses(self, job: Job) -> Iterator[Guess]:
        sequence = job.sequence
        features = sequence.pages.features.get(sequence.computed - 1)
        if features is None:
            return
        output = COMMON_LOGITS if self._is_common(sequence.tokens[-_RECENT_TOKENS:]) else LOGITS
        ids = self._forward.drafter.tokens.get(output)
        token = sequence.tokens[-1]
        for ahead in count():
            if (guessed := self._forward.guess(job, token, ahead, features, output)) is None:
                return
            logits, features = guessed
            token, kind = guess_from(logits, self._settings, len(sequence.tokens) + ahead)
            if ids is not None:
                token = ids.item(token)
            yield Guess(token, kind)

    def _is_common(self, tokens: list[int]) -> bool:
        common = self._forward.drafter.common
        return sum(token in common for token in tokens) >= (1 - _MAX_RARE_SHARE) * len(tokens)
