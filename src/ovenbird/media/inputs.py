"""The inputs that media give the language model, as `models.media` declares them."""

import time
from collections.abc import Callable
from functools import partial

import numpy as np

from ovenbird.backends.batch import Span
from ovenbird.backends.program import Arrays
from ovenbird.base.tokens import MediaSpan, spans_in
from ovenbird.models.media import FEATURES, IS_TEXT, LOOKAHEAD, POSITIONS
from ovenbird.runtime.job import Errand

Encode = Callable[[MediaSpan], np.ndarray]


class MediaInputs:
    """The features of one prompt's media. A span is encoded only when a step is about to compute its tokens.

    Where positions have three axes (M-RoPE), a grid's tokens share one time and count their own rows and columns.
    The text after it goes on from the highest of these, and so falls behind its place in the sequence.
    """

    def __init__(self, tokens: list[int], encode: Encode) -> None:
        self.seconds = 0.0  # spent encoding
        self._encode = encode
        self._spans = spans_in(tokens)
        self._features: dict[MediaSpan, np.ndarray] = {}  # of the spans that the next step needs

    @property
    def longest_two_way(self) -> int:
        return max((media.length for *_, media in self._spans if media.two_way), default=0)

    def prepare(self, positions: range) -> Errand | None:
        """The encoding that must be done before these positions are computed, if any."""
        needed = [
            media.first_row
            for start, length, media in self._spans
            if start < positions.stop and positions.start < start + length
        ]
        self._features = {media: self._features[media] for media in needed if media in self._features}
        missing = next((media for media in needed if media not in self._features), None)
        return partial(self._add_features, missing) if missing else None

    def fill(self, span: Span, inputs: Arrays) -> None:
        """Put the media into a span's inputs, which describe it as text so far."""
        positions = np.arange(span.start, span.stop)
        lag = np.zeros((len(positions), 3), np.int32)
        for start, length, media in self._spans:
            rows = slice(max(0, start - span.start), max(0, start + length - span.start))
            indices = positions[rows] - start
            if columns := media.columns:
                lag[rows.stop :] += length - max(-(-length // columns), min(length, columns))
                lag[rows] += indices[:, None] - np.stack([0 * indices, *np.divmod(indices, columns)], axis=1)
            if len(indices):
                inputs[FEATURES][rows] = self._features[media.first_row][media.row * media.length + indices]
                inputs[IS_TEXT][rows] = 0
                if media.two_way:
                    inputs[LOOKAHEAD][rows] = length - 1 - indices
        if POSITIONS in inputs:
            inputs[POSITIONS][:] -= lag

    def _add_features(self, media: MediaSpan) -> None:
        started = time.perf_counter()
        self._features[media] = self._encode(media)
        self.seconds += time.perf_counter() - started
