"""Making tokens more or less likely before the draw."""

import math
from collections import deque
from collections.abc import Iterable, Sequence

import numpy as np

from ovenbird.base.errors import OptionError
from ovenbird.generation.drawing import LOWEST_LOGIT
from ovenbird.settings import Settings

REPEAT_WINDOW = 64


class Penalties:
    """The biases and penalties of one reply.

    The repeat penalty looks at the last `REPEAT_WINDOW` tokens of the context, as llama.cpp's does. The presence and
    frequency penalties look at the reply, as OpenAI's do.
    """

    def __init__(self, settings: Settings, size: int, banned: Sequence[int], prompt: Sequence[int]) -> None:
        self._settings = settings
        self._recent = deque(prompt[-REPEAT_WINDOW:], REPEAT_WINDOW)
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

    def adjusted(self, logits: np.ndarray) -> np.ndarray:
        adjusted = logits + self._offsets
        if (penalty := self._settings.repeat_penalty) != 1:
            ids = np.array(self._recent)
            recent = logits[ids]
            adjusted[ids] = np.where(recent > 0, recent / penalty, recent * penalty) + self._offsets[ids]
        return adjusted
