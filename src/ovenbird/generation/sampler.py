"""Sampling: from a row of logits to the next token of one reply.

    logits -> penalties and biases -> the constraint's mask -> temperature, top-k, top-p, min-p -> draw

The random number of a draw depends on the seed and the token's position alone. So a reply is the same whether it is
streamed, cut and continued, saved and loaded, or drafted and verified.
"""

import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from ovenbird.generation.drawing import draw, largest, log_normaliser
from ovenbird.generation.penalties import Penalties
from ovenbird.results import Logprob
from ovenbird.settings import Settings
from ovenbird.vocabulary.vocabulary import Vocabulary

if TYPE_CHECKING:
    from ovenbird.chat.constraints import Constraint
    from ovenbird.chat.reply.reasoning_budget import ReasoningBudget


class Sampler:
    """`logprobs` gets an entry for each token, if the settings ask for them."""

    def __init__(
        self,
        settings: Settings,
        vocabulary: Vocabulary,
        penalties: Penalties | None,
        constraint: "Constraint | ReasoningBudget | None",
    ) -> None:
        self.logprobs: list[Logprob] | None = None if settings.logprobs is None else []
        self.constraint = constraint
        self.seconds = 0.0
        self._settings = settings
        self._vocabulary = vocabulary
        self._penalties = penalties

    @property
    def done(self) -> bool:
        """Whether the constraint allows nothing more."""
        return self.constraint is not None and self.constraint.done

    def sample(self, logits: np.ndarray, position: int) -> int:
        """It may spoil `logits`."""
        started = time.perf_counter()
        scores = self._penalties.adjusted(logits) if self._penalties else logits
        if scores is logits and (self.logprobs is not None or not logits.flags.writeable):
            scores = logits.copy()
        if self.constraint:
            self.constraint.mask(scores)
        token = draw(scores, self._settings, position)
        self.accept([token])
        if self.logprobs is not None:
            self.logprobs.append(logprob(logits, token, self._settings.logprobs or 0, self._vocabulary))
        self.seconds += time.perf_counter() - started
        return token

    def accept(self, tokens: Sequence[int]) -> None:
        """Count tokens as part of the reply."""
        if self._penalties:
            self._penalties.accept(tokens)
        if self.constraint:
            for token in tokens:
                self.constraint.accept(token)


def logprob(logits: np.ndarray, token: int, alternatives: int, vocabulary: Vocabulary) -> Logprob:
    normaliser = log_normaliser(logits)

    def entry(token: int, others: list[Logprob]) -> Logprob:
        spelling = vocabulary.token_bytes(token)
        return Logprob(token, spelling.decode(errors="replace"), spelling, float(logits[token]) - normaliser, others)

    likeliest = largest(logits, alternatives).tolist() if alternatives else []
    return entry(token, [entry(other, []) for other in likeliest])
