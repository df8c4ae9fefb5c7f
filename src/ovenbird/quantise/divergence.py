"""How far one model's predictions are from another's."""

from collections.abc import Sequence

import numpy as np


class Predictions:
    """A model's distributions of the next token, one in each row, to measure others against."""

    def __init__(self, logits: np.ndarray) -> None:
        self._logits = logits - logits.max(axis=1, keepdims=True)
        self._odds = np.exp(self._logits)
        self._totals = self._odds.sum(axis=1, dtype=np.float64)

    def divergences(self, logits: np.ndarray) -> np.ndarray:
        """The Kullback-Leibler divergence of each row of another model's logits from these, in nats."""
        shifted = logits - logits.max(axis=1, keepdims=True)
        totals = np.exp(shifted).sum(axis=1, dtype=np.float64)
        gaps = (self._odds * (self._logits - shifted)).sum(axis=1, dtype=np.float64)
        return np.maximum(gaps / self._totals + np.log(totals / self._totals), 0)

    def losses(self, tokens: Sequence[int]) -> np.ndarray:
        """The negative log-probability of each row's token."""
        return np.log(self._totals) - self._logits[range(len(tokens)), tokens]

    def agreements(self, logits: np.ndarray) -> np.ndarray:
        """Whether each row's likeliest token is the same."""
        return logits.argmax(axis=1) == self._logits.argmax(axis=1)
