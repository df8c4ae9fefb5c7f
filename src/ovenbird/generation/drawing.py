"""Drawing a token from a row of logits, with temperature, top-k, top-p and min-p.

A step of the model leaves the processor's caches cold, where each different NumPy routine costs about ten microseconds.
So this code uses few of them.
"""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence

import numpy as np

from ovenbird.base.errors import ModelError, OptionError
from ovenbird.settings import Settings

_GREEDY_BELOW = 1e-6
_COLUMNS = 1024
_BLOCK = 256
LOWEST_LOGIT = float(np.finfo(np.float32).min)
_MAX_ATTEMPTS = 1 << 16  # each rules out half of the weight, on average
_WORD = (1 << 64) - 1


def uniform(seed: int, position: int, attempt: int = 0) -> float:
    """A number in [0, 1) that depends on its arguments alone: SplitMix64's mixer, applied after each."""
    state = 0
    for part in (seed, position * _MAX_ATTEMPTS + attempt):
        state = (state + part + 0x9E3779B97F4A7C15) & _WORD
        state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 & _WORD
        state = (state ^ state >> 27) * 0x94D049BB133111EB & _WORD
        state ^= state >> 31
    return (state >> 11) / (1 << 53)


def largest(logits: np.ndarray, count: int) -> np.ndarray:
    """The ids of the `count` largest finite logits, largest first."""
    if count * 4 <= _COLUMNS <= len(logits) // 4:  # the count-th largest column maximum is a cheap bound from below
        bounds = np.maximum.reduce(logits[: len(logits) // _COLUMNS * _COLUMNS].reshape(-1, _COLUMNS))
    else:
        bounds = logits.copy()
    rank = max(0, len(bounds) - count)
    bounds.partition(rank)
    ids = (logits >= max(bounds.item(rank), LOWEST_LOGIT)).nonzero()[0]
    return ids[(-logits[ids]).argsort(kind="stable")[:count]]


def log_normaliser(logits: np.ndarray) -> float:
    peak = logits.max()
    return float(peak) + math.log(np.exp(logits - peak).sum())


def draw(logits: np.ndarray, settings: Settings, position: int) -> int:
    """Temperature, then top-k, top-p and min-p, then the draw that belongs to the seed and `position`.

    It works in `logits`, which it spoils: a fresh row of this size would cost more than the arithmetic.
    """
    best = int(logits.argmax())
    peak = logits.item(best)
    if peak == -math.inf:
        raise OptionError("logit_bias forbids every token that may come next")
    if not math.isfinite(peak):
        raise ModelError(f"the model computed a logit of {peak}; its weights or the loaded state are damaged")
    temperature = settings.temperature
    top_p = settings.top_p
    min_p = settings.min_p
    if temperature < _GREEDY_BELOW or top_p == 0:
        return best

    ids = None
    if 0 < settings.top_k < len(logits):
        ids = largest(logits, settings.top_k)
    elif min_p and top_p == 1:
        ids = (logits >= peak + temperature * math.log(min_p)).nonzero()[0]
    weights = logits if ids is None else logits[ids]
    weights -= peak
    weights *= 1 / temperature
    chances = (uniform(settings.seed or 0, position, attempt) for attempt in range(_MAX_ATTEMPTS))
    return _draw_from_nucleus(np.exp(weights, out=weights), ids, top_p, min_p, chances)


def _draw_from_nucleus(
    weights: np.ndarray, ids: np.ndarray | None, top_p: float, min_p: float, chances: Iterator[float]
) -> int:
    """Top-p and min-p with no sort: draw, then see if the token passes.

    If it does not, neither does any that is no heavier. So the next draw is among the rest, where those that pass
    still have their own proportions.
    """
    sums = _running_sums(weights)
    nucleus = top_p * sums[-1]
    while True:
        index = _pick(weights, sums, next(chances))
        weight = weights.item(index)
        token = index if ids is None else ids.item(index)
        if weight == 1 or (weight >= min_p and top_p == 1):
            return token
        heavier = (weights > weight).nonzero()[0]
        weights = weights[heavier]
        ids = heavier if ids is None else ids[heavier]
        sums = _running_sums(weights)
        if weight >= min_p and sums[-1] < nucleus:
            return token


def _running_sums(weights: np.ndarray) -> Sequence[float]:
    """Of the weights, or of blocks of them if they are many. A view makes Python floats only of those that are read."""
    if len(weights) > _BLOCK:
        weights = np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK))
    return np.add.accumulate(weights, dtype=np.float64).data


def _pick(weights: np.ndarray, sums: Sequence[float], share: float) -> int:
    """The index at which the running sum passes `share` of the total."""
    point = min(share, 1 - 1e-12) * sums[-1]
    index = bisect_right(sums, point)
    if len(weights) <= _BLOCK:
        return index
    block = weights[index * _BLOCK : (index + 1) * _BLOCK]
    before = sums[index - 1] if index else 0.0
    share = (point - before) / (sums[index] - before)
    return index * _BLOCK + _pick(block, _running_sums(block), share)
