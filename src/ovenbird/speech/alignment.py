"""When each token is spoken. A few heads of the decoder's cross-attention follow the sound as the text is written."""

from collections.abc import Sequence

import numpy as np

_MEDIAN_WIDTH = 7


def token_ends(queries: np.ndarray, keys: Sequence[np.ndarray]) -> list[int]:
    """The encoder position at which each token ends, and the next is predicted.

    `queries` is [tokens, heads, size], and each head's `keys` are [positions, size].
    """
    affinity = np.zeros((len(queries), len(keys[0])), np.float32)
    for head, head_keys in enumerate(keys):
        scores = queries[:, head] @ head_keys.T * queries.shape[2] ** -0.5
        weights = np.exp(scores - scores.max(axis=1, keepdims=True))
        weights /= weights.sum(axis=1, keepdims=True)
        affinity += _median_filtered((weights - weights.mean(axis=0)) / (weights.std(axis=0) + 1e-20))
    return warp(-affinity.astype(np.float64))


def warp(cost: np.ndarray) -> list[int]:
    """Dynamic time warping: the column at which the cheapest path from corner to corner enters each row.

    The path moves right, down or both. Within a row it only moves right, so a row takes one running minimum.
    """
    sums = cost.cumsum(axis=1)
    totals = [sums[0]]  # of the cheapest path to each cell
    entries = []  # what it costs to enter a row at each column, less the row's cells before that
    for row in range(1, len(cost)):
        above = totals[-1]
        entries.append(np.minimum(above, np.append(np.inf, above[:-1])) - sums[row] + cost[row])
        totals.append(np.minimum.accumulate(entries[-1]) + sums[row])
    columns = []
    last = cost.shape[1] - 1
    for entry, above in zip(entries[::-1], totals[-2::-1], strict=True):
        column = int(entry[: last + 1].argmin())
        columns.append(column)
        last = column - 1 if column and above[column - 1] < above[column] else column
    return [0, *reversed(columns)]


def _median_filtered(rows: np.ndarray) -> np.ndarray:
    """By a bubble sort of whole shifted arrays, which is several times faster than `np.median` of each window."""
    half = _MEDIAN_WIDTH // 2
    padded = np.pad(rows, [(0, 0), (half, half)], "reflect")
    shifted = [padded[:, start : start + rows.shape[1]] for start in range(_MEDIAN_WIDTH)]
    for unsorted in range(_MEDIAN_WIDTH, half, -1):
        for index in range(unsorted - 1):
            pair = shifted[index : index + 2]
            shifted[index : index + 2] = np.minimum(*pair), np.maximum(*pair)
    return shifted[half]
