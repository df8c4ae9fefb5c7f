"""When each token is spoken. A few heads of the decoder's cross-attention follow the sound as the text is written."""

from collections.abc import Sequence

import numpy as np

# In encoder positions, of which a second has 50
_MEDIAN_WIDTH = 7
_LONGEST_TOKEN = 50
_REACH = 10  # of a token's sound, on each side of the peak of the attention on it
_NEARNESS = 40  # of a phrase's first token to its second


def token_spans(queries: np.ndarray, keys: Sequence[np.ndarray], is_timestamp: Sequence[bool]) -> list[range]:
    """The encoder positions at which each token is spoken.

    `queries` is [tokens, heads, size], and each head's `keys` are [positions, size]. A token's query attends to the
    sound of the next token, so nothing is known of the first.
    """
    attention = np.zeros((len(queries), len(keys[0])), np.float32)
    affinity = np.zeros_like(attention)
    for head, head_keys in enumerate(keys):
        scores = queries[:, head] @ head_keys.T * queries.shape[2] ** -0.5
        weights = np.exp(scores - scores.max(axis=1, keepdims=True))
        weights /= weights.sum(axis=1, keepdims=True)
        attention += weights
        affinity += _median_filtered((weights - weights.mean(axis=0)) / (weights.std(axis=0) + 1e-20))
    return _around_peaks(warp(-affinity.astype(np.float64)), _median_filtered(attention), is_timestamp)


def _around_peaks(ends: list[int], attention: np.ndarray, is_timestamp: Sequence[bool]) -> list[range]:
    """Warping gives every position to some token, pauses and music too. A token is where its attention peaks."""
    spans = []
    following = ends[-1]  # the start of the next token
    for row in reversed(range(len(ends) - 1)):
        earliest, end = ends[row : row + 2]
        weights = attention[row, earliest : following + 1]
        if is_timestamp[row]:  # it attends to its own time too, which may be long before the words
            weights = weights * np.exp(np.arange(1 - len(weights), 1) / _NEARNESS)
        peak = earliest + int(weights.argmax())
        if peak > end:
            end = following
        if end - peak > _LONGEST_TOKEN:
            end = peak + _REACH
        following = max(earliest, peak - _REACH)
        spans.append(range(following, end))
    return [range(0), *reversed(spans)]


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
