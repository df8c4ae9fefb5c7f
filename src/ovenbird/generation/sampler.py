"""Sampling: from a row of logits to the next token of one reply.

    logits -> penalties and biases -> the constraint's mask -> temperature, top-k, top-p, min-p -> draw

The random number of a draw depends on the seed and the token's position alone. So a reply is the same whether it is
streamed, cut and continued, saved and loaded, or drafted and verified.
"""

import math
import time
from collections import deque
from collections.abc import Collection, Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from ovenbird.base.errors import OptionError
from ovenbird.generation.drawing import LOWEST_LOGIT, draw, largest, log_normaliser
from ovenbird.loading.token_rules import TokenRules
from ovenbird.results import Logprob
from ovenbird.settings import Settings
from ovenbird.vocabulary.vocabulary import Vocabulary

if TYPE_CHECKING:
    from ovenbird.chat.constraints import Constraint
    from ovenbird.generation.reasoning_budget import ReasoningBudget


class Penalties:
    """The biases and penalties of one reply.

    The repeat penalty looks at the last `repeat_last_n` tokens of the context, as llama.cpp's does. The presence and
    frequency penalties look at the reply, as OpenAI's do.
    """

    def __init__(
        self,
        settings: Settings,
        size: int,
        banned: Sequence[int],
        prompt: Sequence[int],
        rules: TokenRules | None = None,
        end_ids: Collection[int] = (),
    ) -> None:
        self._settings = settings
        self._rules = rules
        self._end_ids = end_ids
        self._prompt_length = len(prompt)
        self._tokens = list(prompt) if rules else []
        self._recent = deque(prompt, None if settings.repeat_last_n < 0 else settings.repeat_last_n)
        self._seen: set[int] = set()
        self._offsets = np.zeros(size, np.float32)
        for token, bias in (settings.logit_bias or {}).items():
            if token >= size:
                raise OptionError(
                    f"logit_bias names token {token}, but the vocabulary has {size:,}", field="logit_bias"
                )
            self._offsets[token] = bias if bias > LOWEST_LOGIT else -math.inf
        self._offsets[list(banned)] = -math.inf

    @staticmethod
    def apply_to(settings: Settings) -> bool:
        return any(
            (settings.logit_bias, settings.repeat_penalty != 1, settings.presence_penalty, settings.frequency_penalty)
        )

    def accept(self, tokens: Iterable[int]) -> None:
        for token in tokens:
            self._offsets[token] -= self._settings.frequency_penalty
            if token not in self._seen:
                self._offsets[token] -= self._settings.presence_penalty
            self._seen.add(token)
            self._recent.append(token)
            self._tokens.append(token)

    def adjusted(self, logits: np.ndarray) -> np.ndarray:
        adjusted = logits + self._offsets
        if (penalty := self._settings.repeat_penalty) != 1:
            ids = np.array(self._recent, np.intp)
            recent = logits[ids]
            adjusted[ids] = np.where(recent > 0, recent / penalty, recent * penalty) + self._offsets[ids]
        if self._rules:
            self._rules.apply(adjusted, self._tokens, self._prompt_length, self._end_ids)
        return adjusted


class Sampler:
    """The step from a row of logits to the next token: penalties, the constraint's mask, then the draw.

    `logprobs` gets an entry for each token, if the settings ask for them.
    """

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
