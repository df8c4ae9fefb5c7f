"""What a step is given besides its tokens, once the model can see: see `models.layers.images`."""

from collections.abc import Callable, Iterable, Mapping

import numpy as np

from ovenbird.backends.batch import Span
from ovenbird.base.media import MediaSpan, spans_in
from ovenbird.graph import Node
from ovenbird.models.layers.images import FEATURES, IS_TEXT, LOOKAHEAD, POSITIONS


def text_inputs(wanted: Mapping[str, Node], spans: Iterable[Span]) -> dict[str, np.ndarray]:
    """The `wanted` inputs of a graph, for tokens that are all text and follow no picture."""
    positions = np.concatenate([np.arange(span.start, span.stop, dtype=np.int32) for span in spans])
    inputs = {
        FEATURES: np.zeros((len(positions), wanted[FEATURES].dim(1)), np.float32),
        IS_TEXT: np.ones((len(positions), 1), np.float32),
        POSITIONS: positions[:, None].repeat(3, axis=1),
        LOOKAHEAD: np.zeros(len(positions), np.int32),
    }
    return {key: inputs[key] for key in wanted}


class PromptInputs:
    """The same for a sequence that has pictures. A tile is encoded only when a step computes its tokens.

    Where positions have three axes (M-RoPE), a tile's tokens share one time and count their own rows and columns.
    The text after it goes on from the highest of these, and so falls behind its place in the sequence.
    """

    def __init__(
        self, wanted: Mapping[str, Node], tokens: list[int], encode: Callable[[MediaSpan], np.ndarray]
    ) -> None:
        self._wanted = wanted
        self._encode = encode
        self._tiles = spans_in(tokens)
        self._current: dict[MediaSpan, np.ndarray] = {}  # a large tile takes several steps

    @property
    def longest_two_way(self) -> int:
        return max((media.length for *_, media in self._tiles if media.two_way), default=0)

    def __call__(self, span: Span) -> dict[str, np.ndarray]:
        inputs = text_inputs(self._wanted, [span])
        positions = np.arange(span.start, span.stop)
        lag = np.zeros((len(positions), 3), np.int32)
        for start, length, media in self._tiles:
            rows = slice(max(0, start - span.start), max(0, start + length - span.start))
            indices = positions[rows] - start
            lag[rows.stop :] += length - max(-(-length // media.columns), min(length, media.columns))
            if len(indices):
                lag[rows] += indices[:, None] - np.stack([0 * indices, *np.divmod(indices, media.columns)], axis=1)
                inputs[FEATURES][rows] = self._features(media)[indices]
                inputs[IS_TEXT][rows] = 0
                if media.two_way:
                    inputs[LOOKAHEAD][rows] = length - 1 - indices
        if POSITIONS in inputs:
            inputs[POSITIONS] -= lag
        return inputs

    def _features(self, media: MediaSpan) -> np.ndarray:
        if media not in self._current:
            self._current = {media: self._encode(media)}
        return self._current[media]
