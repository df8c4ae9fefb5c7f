"""Pictures as input."""

from typing import TYPE_CHECKING

import numpy as np

from ovenbird.backends.batch import Batch, Span
from ovenbird.base.options import Options
from ovenbird.base.tokens import MediaSpan
from ovenbird.formats.picture import Picture, Size
from ovenbird.media.encoder import Salt, for_any_length
from ovenbird.models.towers.tower import Tile, Tower
from ovenbird.runner.model_runner import ModelRunner
from ovenbird.vocabulary.vocabulary import Vocabulary

if TYPE_CHECKING:
    from PIL.Image import Image


class VisionEncoder:
    """A vision tower at work: it lays a picture out as tiles, and computes each tile's features."""

    def __init__(self, tower: Tower, vocabulary: Vocabulary, options: Options, *, two_way: bool) -> None:
        self.mark = tower.mark
        self._tower = tower
        self._token = vocabulary.find(tower.placeholder) or 0  # some of Gemma 3's files leave it out
        self._options = options
        self._two_way = two_way
        self._canvas: tuple[str, tuple[Size, ...], Image] | None = None  # a picture's next tile is cut from it too
        self._canvas_salt: Salt = None

    def pieces(self, picture: Picture) -> list[str | MediaSpan]:
        pieces: list[str | MediaSpan] = []
        tiles = 0
        for piece in self._tower.layout(picture.size):
            if isinstance(piece, str):
                pieces.append(piece)
                continue
            columns, rows = (side // self._tower.token_side for side in piece.size)
            length = rows * columns if piece.row is None else columns
            pieces.append(MediaSpan(picture.digest, tiles, length, self._token, self._two_way, columns, piece.row or 0))
            tiles += 1
        return pieces

    def compile(self, runner: ModelRunner) -> None:
        tower = self._tower
        self._program = runner.compile_encoder(tower.graph, for_any_length(self._options, "vision"), tower.max_patches)

    def encode(self, picture: Picture, span: MediaSpan, salt: Salt) -> np.ndarray:
        if salt != self._canvas_salt:
            self._canvas = None
            self._canvas_salt = salt
        tiles = [piece for piece in self._tower.layout(picture.size) if not isinstance(piece, str)]
        return self._encode(picture, tiles[span.part])

    def _encode(self, picture: Picture, tile: Tile) -> np.ndarray:
        tower = self._tower
        box = (tile.left, tile.top, tile.left + tile.size.width, tile.top + tile.size.height)
        pixels = np.asarray(self._resized(picture, tile.resizes).crop(box), np.float32)  # [height, width, 3]
        normalised = (pixels / 255 - tower.mean) / tower.deviation
        patches = tile.size.width * tile.size.height // tower.patch**2
        batch = Batch([Span([0] * patches, 0, (), patches // tower.merge**2)])
        return self._program.run(batch, tower.inputs(normalised))["features"].copy()

    def _resized(self, picture: Picture, resizes: tuple[Size, ...]) -> "Image":
        from PIL.Image import Resampling

        digest, done, image = self._canvas or ("", (), None)
        filter = self._tower.filter
        if image is None or digest != picture.digest or resizes[: len(done)] != done:
            done = resizes[:1]
            image = picture.decode(resizes[0], filter)
        for size in resizes[len(done) :]:
            image = image.resize(size, Resampling[filter.upper()])
        self._canvas = (picture.digest, resizes, image)
        return image
