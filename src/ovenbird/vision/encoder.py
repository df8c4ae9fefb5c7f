"""From a tile of a picture to its features."""

import logging
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from ovenbird.backends import compile_graph, resident_bytes
from ovenbird.backends.batch import Batch, Span
from ovenbird.base.memory import BUDGET
from ovenbird.base.options import Options
from ovenbird.formats.mapped import reading
from ovenbird.formats.model_file import ModelFile
from ovenbird.formats.picture import Picture, Size
from ovenbird.models.towers.tower import Tile, Tower

if TYPE_CHECKING:
    from PIL.Image import Image

log = logging.getLogger(__name__)

MAX_KEPT_BYTES = 128 << 20


class Encoder:
    """It runs inside the language model's step, so one thread uses it at a time.

    The latest features are kept, for a picture that comes again after other text, or whose pages were evicted.
    """

    def __init__(self, tower: Tower, file: ModelFile, options: Options, resources: ExitStack) -> None:
        self._tower = tower
        self._file = file
        self._kept: dict[tuple[str, Tile], np.ndarray] = {}  # in order of last use
        self._canvas: tuple[str, tuple[Size, ...], Image] | None = None  # a picture's next tile is cut from it too
        resources.enter_context(closing(BUDGET.open(resident_bytes(tower.graph))))
        program = compile_graph(tower.graph, _for_any_size(options), tower.max_patches, chunk=tower.max_patches)
        self._program = resources.enter_context(closing(program))

    def features(self, picture: Picture, tile: Tile) -> np.ndarray:
        key = (picture.digest, tile)
        features = self._kept.pop(key) if key in self._kept else self._encode(picture, tile)
        self._kept[key] = features
        while sum(kept.nbytes for kept in self._kept.values()) > MAX_KEPT_BYTES:
            del self._kept[next(iter(self._kept))]
        return features

    def _encode(self, picture: Picture, tile: Tile) -> np.ndarray:
        tower = self._tower
        box = (tile.left, tile.top, tile.left + tile.size.width, tile.top + tile.size.height)
        pixels = np.asarray(self._resized(picture, tile.resizes).crop(box), np.float32)  # [height, width, 3]
        normalised = (pixels / 255 - tower.mean) / tower.deviation
        patches = tile.size.width * tile.size.height // tower.patch**2
        batch = Batch([Span([0] * patches, 0, (), patches // tower.merge**2)])
        with reading(self._file.mapped):
            return self._program.run(batch, tower.inputs(normalised))["features"].copy()

    def _resized(self, picture: Picture, resizes: tuple[Size, ...]) -> "Image":
        from PIL.Image import Resampling

        digest, done, image = self._canvas or ("", (), None)
        if image is None or digest != picture.digest or resizes[: len(done)] != done:
            done = ()
            image = picture.decode()
        for size in resizes[len(done) :]:
            image = image.resize(size, Resampling[self._tower.filter.upper()])
        self._canvas = (picture.digest, resizes, image)
        return image


def _for_any_size(options: Options) -> Options:
    """A picture may have any number of patches, which only OpenVINO's dynamic mode allows, and an NPU has not."""
    if options.device.upper().startswith("OPENVINO:NPU"):
        log.warning("the vision tower runs on cpu, since %s takes fixed shapes only", options.device)
        return Options(threads=options.threads, cache_dir=options.cache_dir)
    return replace(options, mode=None, offload_layers=None, requantize=None)
