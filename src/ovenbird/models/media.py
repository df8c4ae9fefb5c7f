"""How a medium's features enter a language model. A graph has these inputs only once it has been given one."""

from collections.abc import Mapping, Sequence

import numpy as np

from ovenbird import graph as g
from ovenbird.graph import Axis, Node

FEATURES = "media.features"  # zeros for a token of text
IS_TEXT = "media.is_text"
POSITIONS = "media.positions"  # in time, in rows and in columns; for text, all three are alike
LOOKAHEAD = "media.lookahead"  # how many later tokens each one sees


def describe_as_text(inputs: Mapping[str, np.ndarray], positions: Sequence[int]) -> None:
    """Turn zeroed inputs into those of text that follows no medium."""
    if IS_TEXT in inputs:
        inputs[IS_TEXT][:] = 1
    if POSITIONS in inputs:
        inputs[POSITIONS][:] = np.array(positions)[:, None]


class MediaPorts:
    """The graph's inputs for media.

    A row of features is a token's embedding, and then what is added after each of the first `deep_layers` layers.
    """

    def __init__(self, width: int, deep_layers: int) -> None:
        self.positions = g.input(POSITIONS, (Axis.TOKENS, 3), "int32")
        self.lookahead = g.input(LOOKAHEAD, (Axis.TOKENS,), "int32")
        self._is_text = g.input(IS_TEXT, (Axis.TOKENS, 1))
        self._features = g.input(FEATURES, (Axis.TOKENS, (1 + deep_layers) * width))
        self._width = width
        self._deep_layers = deep_layers

    def merged(self, embeddings: Node) -> Node:
        """Text is multiplied by one and has zero added, so it keeps its bits."""
        return g.add(g.mul(embeddings, self._is_text), self._part(0))

    def after_layer(self, layer: int) -> Node | None:
        return self._part(1 + layer) if layer < self._deep_layers else None

    def _part(self, number: int) -> Node:
        return g.narrow(self._features, 1, number * self._width, (number + 1) * self._width)
