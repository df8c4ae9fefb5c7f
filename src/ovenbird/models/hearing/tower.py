"""What every audio tower does: it plans how a clip is cut into windows, and has graphs from a window to features."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise
from typing import ClassVar, NamedTuple

import numpy as np

from ovenbird import graph as g
from ovenbird.base.errors import GraphError
from ovenbird.formats.model_file import ModelFile
from ovenbird.graph import Graph, Node
from ovenbird.models.reader import Reader

Arrays = dict[str, np.ndarray]
Subsample = Callable[[Arrays], np.ndarray]  # runs a tower's `stem`

KERNEL = 3  # along each side, in a stem's convolutions
STRIDE = 2


class Window(NamedTuple):
    """A part of a clip that is encoded at once: rows `start` to `stop` of what the tower prepared."""

    start: int
    stop: int
    tokens: int


Layout = list[str | Window]  # a clip's part of the prompt: markup, and a span of placeholders for each window


class AudioTower(ABC):
    """An audio encoder with its projector.

    A convolution needs a fixed shape and a clip has any length, so there are two graphs. The `stem` subsamples one
    second of a spectrogram to "rows". The `graph` takes those of a whole window, and gives "features".
    """

    architectures: ClassVar[tuple[str, ...]]  # of the language models that take it
    mark: ClassVar[str]  # what a chat template writes for a clip
    placeholder: ClassVar[str]
    max_tokens: ClassVar[int]  # in a window
    deep_layers = 0

    def __init__(self, file: ModelFile) -> None:
        own = {name: tensor for name, tensor in file.tensors.items() if name.startswith(("a.", "mm.a."))}
        tensors = {name.removeprefix("a."): tensor for name, tensor in own.items()}
        metadata = {**file.metadata, "clip.audio.context_length": 1}
        self.model = model = self.reader(replace(file, metadata=metadata, tensors=tensors))
        try:
            rows = self.build_stem()
            self.stem = Graph({"rows": rows}) if rows else None
            self.graph = Graph({"features": self.build()})
        except GraphError as error:
            raise model.damaged(f"its clip.audio.* fields do not fit together ({error})") from error
        model.check_leftovers()

    def reader(self, file: ModelFile) -> Reader:
        return Reader(file, "clip.audio", None)

    @abstractmethod
    def build_stem(self) -> Node | None: ...

    @abstractmethod
    def build(self) -> Node: ...

    @abstractmethod
    def layout(self, length: int) -> Layout:
        """For a clip of so many samples."""

    def prepare(self, samples: np.ndarray) -> np.ndarray:
        """What the windows are cut from. It is made once for the whole clip."""
        return samples

    @abstractmethod
    def inputs(self, window: np.ndarray, subsample: Subsample) -> Arrays:
        """The graph's inputs for one window of what was prepared."""


def even_parts(length: int, most: int) -> list[range]:
    """As few parts as can be, all about as long, so that the last is not a scrap."""
    count = -(-length // most)
    return [range(*ends) for ends in pairwise(length * index // count for index in range(count + 1))]


def halving_convolution(model: Reader, name: str, x: Node, padding: tuple[int, int]) -> Node:
    """[1, channels, height, width] to [1, height / 2, width / 2, channels]. The convolution pass fuses the product."""
    kernels = model.weight(f"{name}.weight", None, x.dim(1), KERNEL, KERNEL)
    return g.mul_mat(g.reshape(kernels, (kernels.dim(0), -1)), g.im2col(x, (KERNEL, KERNEL), STRIDE, padding))


def channels_first(x: Node) -> Node:
    return g.permute(x, (0, 3, 1, 2))


def sinusoids(positions: np.ndarray, width: int) -> np.ndarray:
    """The original transformer's position embeddings, with all the sines before the cosines."""
    angles = positions[:, None] * np.geomspace(1, 1e-4, width // 2)
    return np.concatenate([np.sin(angles), np.cos(angles)], axis=1).astype(np.float32)
