"""From a row of logits to a token."""

import math
from collections import deque
from collections.abc import Iterable, Sequence

import numpy as np

from ovenbird.base.errors import ModelError, OptionError
from ovenbird.runtime.settings import Settings

REPEAT_WINDOW = 64
_GREEDY_BELOW = 1e-6
_BLOCK = 512
_LOWEST = np.finfo(np.float32).min
_WORD = (1 << 64) - 1


def uniform(seed: int, position: int, attempt: int = 0) -> float:
    """A number in [0, 1) that depends on its arguments alone: SplitMix64's mixer, applied after each."""
    state = 0
    for part in (seed, position << 16 | attempt):
        state = (state + part + 0x9E3779B97F4A7C15) & _WORD
        state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 & _WORD
        state = (state ^ state >> 27) * 0x94D049BB133111EB & _WORD
        state ^= state >> 31
    return (state >> 11) / (1 << 53)


def largest(logits: np.ndarray, count: int) -> np.ndarray:
    """The ids of the `count` largest finite logits, largest first."""
    bounds = logits
    if count * 4 <= _BLOCK <= len(logits) // 4:  # the count-th largest column maximum is a cheap bound from below
        bounds = logits[: len(logits) // _BLOCK * _BLOCK].reshape(-1, _BLOCK).max(axis=0)
    count = min(count, len(bounds))
    ids = (logits >= max(np.partition(bounds, -count)[-count], _LOWEST)).nonzero()[0]
    return ids[(-logits[ids]).argsort(kind="stable")[:count]]


def log_normaliser(logits: np.ndarray) -> float:
    peak = logits.max()
    return float(peak) + math.log(np.exp(logits - peak).sum())


def draw(logits: np.ndarray, settings: Settings, position: int) -> int:
    """Temperature, then top-k, top-p and min-p, then the draw that belongs to the seed and `position`."""
    best = int(logits.argmax())
    peak = float(logits[best])
    if peak == -math.inf:
        raise OptionError("logit_bias forbids every token that may come next")
    if not math.isfinite(peak):
        raise ModelError(f"the model computed a logit of {peak}; its weights or the loaded state are damaged")
    temperature, top_p, min_p = settings.temperature, settings.top_p, settings.min_p
    if temperature < _GREEDY_BELOW or top_p == 0:
        return best

    ids = None
    if 0 < settings.top_k < len(logits):
        ids = largest(logits, settings.top_k)
    elif min_p and top_p == 1:
        ids = (logits >= peak + temperature * math.log(min_p)).nonzero()[0]
    weights = (logits if ids is None else logits[ids]) - peak
    weights *= 1 / temperature
    np.exp(weights, out=weights)
    index = _draw_from_nucleus(weights, top_p, min_p, settings.seed or 0, position)
    return index if ids is None else int(ids[index])


def _draw_from_nucleus(weights: np.ndarray, top_p: float, min_p: float, seed: int, position: int) -> int:
    """Top-p with no sort. A token is in the nucleus if those heavier than it weigh less than the nucleus.

    So draw, and test. A failure rules out every token that is no heavier, and the next draw is among the rest: the
    nucleus is always among them, in its own proportions, and a second failure is rare.
    """
    nucleus = top_p * float(weights.sum()) if top_p < 1 else math.inf
    if min_p:
        weights *= weights >= min_p
    attempt = 0
    while True:
        index = _pick(weights, uniform(seed, position, attempt))
        if top_p == 1 or weights[index] == 1:
            return index
        weights *= weights > weights[index]
        if weights.sum() < nucleus:
            return index
        attempt += 1


def _pick(weights: np.ndarray, share: float) -> int:
    """The index at which the running sum passes `share` of the total. A long row is summed in blocks first."""
    if len(weights) > 4 * _BLOCK:
        block, share = _locate(np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK)), share)
        return block * _BLOCK + _locate(weights[block * _BLOCK : (block + 1) * _BLOCK], share)[0]
    return _locate(weights, share)[0]


def _locate(weights: np.ndarray, share: float) -> tuple[int, float]:
    """Also returns how far into that entry's weight the point lies."""
    sums = np.add.accumulate(weights, dtype=np.float64)
    point = min(share, 1 - 1e-12) * float(sums[-1])
    index = int(sums.searchsorted(point, "right"))
    return index, max(0.0, 1 - (float(sums[index]) - point) / float(weights[index]))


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
                raise OptionError(f"logit_bias names token {token}, but the vocabulary has {size:,}")
            self._offsets[token] = bias if bias > _LOWEST else -math.inf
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
