"""What every tower does: it plans how a picture is cut into tiles, and has a graph from one tile to its features."""

import math
import re
from abc import ABC, abstractmethod
from dataclasses import replace
from typing import ClassVar, NamedTuple

import numpy as np

from ovenbird.base.errors import GraphError
from ovenbird.formats.model_file import ModelFile
from ovenbird.formats.picture import Size
from ovenbird.formats.tensor import Tensor
from ovenbird.graph import Graph, Node
from ovenbird.models.reader import Reader

FILTERS = {1: "lanczos", 2: "bilinear", 3: "bicubic"}  # by Pillow's numbers
MAX_PATCHES = 1 << 16  # in one tile
MAX_SIDE = 1 << 13  # pixels, of a picture that is resized to be cut into tiles
_LAYER = re.compile(r"blk\.(\d{1,9})\.")


class Tile(NamedTuple):
    """A part of a picture that is encoded at once: a `size` cut out after each of `resizes` in turn."""

    resizes: tuple[Size, ...]
    size: Size
    left: int = 0
    top: int = 0
    row: int | None = None  # if the prompt has markup between its rows of tokens, the one that stands here

    @classmethod
    def whole(cls, *resizes: Size) -> "Tile":
        return cls(resizes, resizes[-1])


Layout = list[str | Tile]  # a picture's part of the prompt: markup, and a span of placeholders for each tile


class Tower(ABC):
    """A vision encoder with its projector.

    The graph gives "features", a row for each `merge` by `merge` patches, in reading order.
    A row is the token's embedding, followed by what is added after each of the model's first `deep_layers` layers.
    """

    architectures: ClassVar[tuple[str, ...]]  # of the language models that take it
    mark: ClassVar[str]  # what a chat template writes for a picture
    placeholder: ClassVar[str]
    usual_filter: ClassVar[str]

    merge: int
    max_patches: int  # in a tile
    deep_layers = 0

    def __init__(self, file: ModelFile, max_tokens: int | None) -> None:
        self.model = model = _reader(file)
        self.patch = model.count("patch_size", most=128)
        self.filter = model.choice("image_resize_algo", list(FILTERS.values()), self.usual_filter)
        self.mean = np.array([entry.number("", least=-10) for entry in model.entries("image_mean", 3)], np.float32)
        self.deviation = np.array([entry.number("") for entry in model.entries("image_std", 3)], np.float32)
        try:
            self.graph = Graph({"features": self.build(max_tokens)})
        except GraphError as error:
            raise model.damaged(f"its clip.vision.* fields do not fit together ({error})") from error
        model.check_leftovers()
        if self.max_patches > MAX_PATCHES:
            raise model.unsupported(f"a tile of {self.max_patches:,} patches", "lower image_tokens")

    @abstractmethod
    def build(self, max_tokens: int | None) -> Node:
        """Read the settings, and make the graph's output."""

    @abstractmethod
    def layout(self, size: Size) -> Layout: ...

    @abstractmethod
    def inputs(self, pixels: np.ndarray) -> dict[str, np.ndarray]:
        """The graph's inputs for a tile's normalised pixels, [height, width, 3]."""

    @property
    def token_side(self) -> int:
        """The pixels along each side of what becomes one token."""
        return self.patch * self.merge

    def count_merge(self, key: str, default: int) -> int:
        return self.model.count(key, default, most=16)


def fitted_size(size: Size, step: int, least_tokens: float, most_tokens: int) -> Size:
    """The nearest size in whole steps, scaled if need be to between so many squares of one step."""
    area = size.width * size.height
    columns, rows = (max(1, round(side / step)) for side in size)
    if rows * columns > most_tokens:
        shrink = math.sqrt(area / (most_tokens * step**2))
        columns, rows = (max(1, math.floor(side / shrink / step)) for side in size)
    elif rows * columns < least_tokens:
        stretch = math.sqrt(least_tokens * step**2 / area)
        columns, rows = (math.ceil(side * stretch / step) for side in size)
    # A sliver is one step wide however much it is shrunk, so its length alone must give way.
    columns = min(columns, max(1, most_tokens // rows))
    rows = min(rows, most_tokens // columns)
    return Size(columns * step, rows * step)


def _reader(file: ModelFile) -> Reader:
    """With the tensors named as a language model's are, so that the same layers can read them."""
    metadata = {**file.metadata, "clip.vision.context_length": 1}
    if str(metadata.get("clip.vision.block_count")) == "0":  # a reader needs one layer, even if it is never read
        metadata["clip.vision.block_count"] = 1
    layers = Reader(replace(file, metadata=metadata), "clip.vision", None).layers
    tensors: dict[str, Tensor] = {}
    for full_name, tensor in file.tensors.items():
        name = full_name.removeprefix("v.")
        layer = _LAYER.match(name)
        if not layer or int(layer[1]) < layers:  # some files keep last layers that the model does not use
            tensors[name] = tensor
    return Reader(replace(file, metadata=metadata, tensors=tensors), "clip.vision", None)
