"""An engine's ability to see. Nothing is read or compiled before the first picture."""

import threading
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ovenbird.backends.program import Arrays, Program
from ovenbird.base.errors import InputError, ModelError, OptionError
from ovenbird.base.media import MediaSpan
from ovenbird.base.options import Options
from ovenbird.base.signals import DeferredSignals
from ovenbird.formats.mapped import reading
from ovenbird.formats.model_file import ModelFile
from ovenbird.formats.picture import Picture
from ovenbird.graph import Graph
from ovenbird.loading.model import Model
from ovenbird.loading.projector import open_projector
from ovenbird.models import build_model
from ovenbird.models.layers.images import LOOKAHEAD
from ovenbird.runtime.driver import Driver
from ovenbird.runtime.scheduler import Work
from ovenbird.vision.inputs import PromptInputs, text_inputs

if TYPE_CHECKING:
    from ovenbird.models.towers.tower import Tile, Tower
    from ovenbird.vision.encoder import Encoder


class _Parts(NamedTuple):
    file: ModelFile
    tower: "Tower"
    graph: Graph  # the language model's, with inputs for pictures


class Sight:
    """`use_graph` makes the engine's program run another graph of the language model."""

    def __init__(self, model: Model, options: Options, use_graph: Callable[[Graph, Program], None]) -> None:
        self._model = model
        self._options = options
        self._use_graph = use_graph
        self._resources = ExitStack()
        self._compiling = threading.Lock()
        self._encoder: Encoder | None = None
        self._is_ready = False

    @property
    def mark(self) -> str:
        return self._parts.tower.mark

    @property
    def projector(self) -> ModelFile:
        return self._parts.file

    def check(self) -> None:
        """Raise now if the projector cannot be read, or is another model's."""
        self._parts  # noqa: B018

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
            pieces.append(MediaSpan(picture.digest, tiles, rows, columns, token, LOOKAHEAD in graph.inputs))
            tiles += 1
        return pieces

    def prompt_inputs(self, tokens: list[int], pictures: Iterable[Picture], driver: Driver) -> PromptInputs:
        """The first call compiles the tower, and gives the language model its inputs for pictures."""
        self._get_ready(driver)
        by_digest = {picture.digest: picture for picture in pictures}

        def encode(span: MediaSpan) -> np.ndarray:
            assert self._encoder
            picture = by_digest[span.digest]
            return self._encoder.features(picture, self._tiles(picture)[span.tile])

        inputs = PromptInputs(self._parts.graph.inputs, tokens, encode)
        if (length := inputs.longest_two_way) > driver.limits.tokens:
            problem = f"a picture's {length} tokens must be computed in one step, which holds {driver.limits.tokens}"
            raise OptionError(f"{problem}; raise chunk_size or cache_memory", field="chunk_size")
        return inputs

    def text_inputs(self, work: Work) -> Arrays:
        """The inputs of a step as if it had only text. Jobs with pictures then fill in their own rows."""
        return text_inputs(self._parts.graph.inputs, (span for _, span in work)) if self._is_ready else {}

    def close(self) -> None:
        self._resources.close()

    def _tiles(self, picture: Picture) -> list["Tile"]:
        return [piece for piece in self._parts.tower.layout(picture.size) if not isinstance(piece, str)]

    def _get_ready(self, driver: Driver) -> None:
        from ovenbird.vision.encoder import Encoder

        if self._is_ready:
            return
        file, tower, graph = self._parts
        with DeferredSignals(), self._compiling, ExitStack() as resources:
            if self._is_ready:
                return
            with reading(file.mapped):
                encoder = Encoder(tower, file, self._options, resources)  # while other sessions go on
            with driver.exclusive() as program, self._model.reading():
                self._use_graph(graph, program)
                self._resources = resources.pop_all()
                self._encoder = encoder
                self._is_ready = True

    @cached_property
    def _parts(self) -> _Parts:
        from ovenbird.models.towers import build_tower

        model = self._model
        if model.projector is None or model.file is None:
            advice = "use one that can, or give its projector as mmproj (docs/images.md)"
            raise InputError(f"{model.name} cannot see pictures; {advice}", field="messages")
        file = open_projector(model.projector, model.name, self._options)
        tower = build_tower(file, self._options.image_tokens)
        if reason := _misfit(tower, model):
            raise ModelError(f"{file.path} is the projector of another model than {model.name}: {reason}")
        return _Parts(file, tower, build_model(model.file, model.context_length, tower.deep_layers).graph)


def _misfit(tower: "Tower", model: Model) -> str | None:
    architecture = model.metadata["general.architecture"]
    width = tower.graph.outputs["features"].dim(1) // (1 + tower.deep_layers)
    # Ollama's files of Qwen3-VL do not say how many layers take features.
    usual_depth = tower.deep_layers or None if architecture.startswith("qwen3vl") else 0
    if architecture not in tower.architectures:
        return f"it serves {' and '.join(tower.architectures)}, not {architecture}"
    if width != model.width:
        return f"its features are {width} wide, not {model.width}"
    if str(model.metadata.get(f"{architecture}.n_deepstack_layers", usual_depth)) != str(tower.deep_layers):
        return f"it has features for {tower.deep_layers} of the first layers"
    if model.vocabulary.find(tower.mark[: tower.mark.index(">") + 1]) is None:
        return f"the vocabulary cannot spell {tower.mark}"
    return None
