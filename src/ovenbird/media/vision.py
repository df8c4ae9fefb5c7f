"""Pictures as input. Nothing is read or compiled before the first one."""

import logging
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ovenbird.backends.batch import Batch, Span
from ovenbird.backends.program import Program
from ovenbird.base.cancellation import Turns
from ovenbird.base.errors import OptionError
from ovenbird.base.options import Options
from ovenbird.base.signals import DeferredSignals
from ovenbird.base.tokens import MediaSpan
from ovenbird.formats.model_file import ModelFile
from ovenbird.formats.picture import Picture, Size
from ovenbird.graph import Graph
from ovenbird.loading.model import Model
from ovenbird.loading.projector import open_projector, open_tower
from ovenbird.media.inputs import MediaInputs
from ovenbird.models import build_model
from ovenbird.models.media import LOOKAHEAD
from ovenbird.runner.model_runner import ModelRunner

if TYPE_CHECKING:
    from PIL.Image import Image

    from ovenbird.models.towers.tower import Tile, Tower

log = logging.getLogger(__name__)

MAX_KEPT_BYTES = 128 << 20

Salt = str | None


class _Parts(NamedTuple):
    """What is read and built at the first picture."""

    file: ModelFile
    tower: "Tower"
    graph: Graph  # the language model's, with inputs for media


class VisionEncoder:
    """A model's vision tower and projector: they lay a picture out as tiles, and compute each tile's features.

    The latest features are kept, for a picture that comes again after other text, or whose pages were evicted. They
    are kept apart by salt, as pages are, or a quick answer would tell one client what another has shown.
    """

    def __init__(self, model: Model, options: Options) -> None:
        self._model = model
        self._options = options
        self._compiling = Turns(1)
        self._encoding = Turns(1)
        self._program: Program | None = None
        self._kept: dict[tuple[Salt, MediaSpan], np.ndarray] = {}  # in order of last use
        self._canvas: tuple[str, tuple[Size, ...], Image] | None = None  # a picture's next tile is cut from it too
        self._canvas_salt: Salt = None
        if options.mmproj:  # a projector that the user named is refused at once if it is another model's
            self._parts  # noqa: B018

    @property
    def mark(self) -> str:
        """What a chat template writes for a picture."""
        return self._parts.tower.mark

    @property
    def projector(self) -> ModelFile:
        return self._parts.file

    def pieces(self, picture: Picture) -> list[str | MediaSpan]:
        """What takes the place of the `mark` in a prompt."""
        _, tower, graph = self._parts
        token = self._model.vocabulary.find(tower.placeholder) or 0  # some of Gemma 3's files leave it out
        pieces: list[str | MediaSpan] = []
        tiles = 0
        for piece in tower.layout(picture.size):
            if isinstance(piece, str):
                pieces.append(piece)
                continue
            columns, rows = (side // tower.token_side for side in piece.size)
            pieces.append(MediaSpan(picture.digest, tiles, rows * columns, token, LOOKAHEAD in graph.inputs, columns))
            tiles += 1
        return pieces

    def inputs(self, runner: ModelRunner, tokens: list[int], pictures: Iterable[Picture], salt: Salt) -> MediaInputs:
        """The first call compiles the tower, and gives the language model its inputs for media."""
        if self._program is None:
            self._compile(runner)
        by_digest = {picture.digest: picture for picture in pictures}
        inputs = MediaInputs(tokens, lambda span: self._features(by_digest[span.digest], span, salt))
        if (length := inputs.longest_two_way) > (most := runner.driver.limits.tokens):
            problem = f"a picture's {length} tokens must be computed in one step, which holds {most}"
            raise OptionError(f"{problem}; raise chunk_size or cache_memory", field="chunk_size")
        return inputs

    def _compile(self, runner: ModelRunner) -> None:
        file, tower, graph = self._parts
        with DeferredSignals(), self._compiling.taken():
            if self._program is None:
                file.check_unchanged()
                runner.switch_graph(graph)
                self._program = runner.compile_encoder(tower.graph, _for_any_size(self._options), tower.max_patches)

    def _features(self, picture: Picture, span: MediaSpan, salt: Salt) -> np.ndarray:
        with self._encoding.taken():
            tiles = [piece for piece in self._parts.tower.layout(picture.size) if not isinstance(piece, str)]
            features = self._kept.pop((salt, span), None)
            if features is None:
                if salt != self._canvas_salt:
                    self._canvas = None
                    self._canvas_salt = salt
                features = self._encode(picture, tiles[span.part])
            self._kept[salt, span] = features
            while sum(kept.nbytes for kept in self._kept.values()) > MAX_KEPT_BYTES:
                del self._kept[next(iter(self._kept))]
            return features

    def _encode(self, picture: Picture, tile: "Tile") -> np.ndarray:
        assert self._program
        file, tower, _ = self._parts
        box = (tile.left, tile.top, tile.left + tile.size.width, tile.top + tile.size.height)
        pixels = np.asarray(self._resized(picture, tile.resizes).crop(box), np.float32)  # [height, width, 3]
        normalised = (pixels / 255 - tower.mean) / tower.deviation
        patches = tile.size.width * tile.size.height // tower.patch**2
        batch = Batch([Span([0] * patches, 0, (), patches // tower.merge**2)])
        file.check_unchanged()
        return self._program.run(batch, tower.inputs(normalised))["features"].copy()

    def _resized(self, picture: Picture, resizes: tuple[Size, ...]) -> "Image":
        from PIL.Image import Resampling

        digest, done, image = self._canvas or ("", (), None)
        filter = self._parts.tower.filter
        if image is None or digest != picture.digest or resizes[: len(done)] != done:
            done = resizes[:1]
            image = picture.decode(resizes[0], filter)
        for size in resizes[len(done) :]:
            image = image.resize(size, Resampling[filter.upper()])
        self._canvas = (picture.digest, resizes, image)
        return image

    @cached_property
    def _parts(self) -> _Parts:
        model = self._model
        model.check_sees()
        assert model.projector and model.file
        file = open_projector(model.projector, model.name, self._options)
        tower = open_tower(file, model, self._options.image_tokens)
        return _Parts(file, tower, build_model(model.file, model.context_length, tower.deep_layers).graph)


def _for_any_size(options: Options) -> Options:
    """A picture may have any number of patches, which only OpenVINO's dynamic mode allows, and an NPU has not."""
    if options.device.upper().startswith("OPENVINO:NPU"):
        log.warning("the vision tower runs on cpu, since %s takes fixed shapes only", options.device)
        return Options(threads=options.threads, cache_dir=options.cache_dir)
    return replace(options, mode=None, offload_layers=None, requantize=None)
