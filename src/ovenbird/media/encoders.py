"""A model's encoders of pictures and of sound. Nothing is read or compiled before the first medium of each kind."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ovenbird.base.cancellation import Turns
from ovenbird.base.errors import InputError, ModelError, OptionError
from ovenbird.base.options import Options
from ovenbird.base.signals import DeferredSignals
from ovenbird.base.tokens import MediaSpan
from ovenbird.formats.medium import Medium, Modality, modality_of
from ovenbird.formats.model_file import ModelFile
from ovenbird.graph import Graph
from ovenbird.loading.model import Model
from ovenbird.loading.projector import open_projector, open_towers
from ovenbird.media.encoder import Encoder, RecentArrays, Salt
from ovenbird.media.inputs import MediaInputs
from ovenbird.models import build_model
from ovenbird.models.media import LOOKAHEAD
from ovenbird.runner.model_runner import ModelRunner

_INABILITIES = {"vision": ("see pictures", "docs/images.md"), "audio": ("hear sound", "docs/sound.md")}


class _Parts(NamedTuple):
    """What is read and built at the first medium."""

    file: ModelFile
    encoders: dict[Modality, Encoder[Any]]
    graph: Graph  # the language model's, with inputs for media


class MediaEncoders:
    """The encoders that a model has, by modality, behind one interface for any medium.

    The latest features are kept, for a medium that comes again after other text, or whose pages were evicted.
    """

    def __init__(self, model: Model, options: Options) -> None:
        self._model = model
        self._options = options
        self._compiling = Turns(1)
        self._encoding = Turns(1)
        self._compiled: set[Modality] = set()
        self._recent = RecentArrays()
        self._problems = dict(model.media_problems)
        self.modalities = model.modalities
        if options.mmproj:  # a projector that the user named is refused at once if it is another model's
            self.modalities = frozenset(self._parts.encoders)

    @property
    def projector(self) -> ModelFile:
        return self._parts.file

    def check_takes(self, modality: Modality) -> None:
        if modality not in self.modalities:
            act, page = _INABILITIES[modality]
            advice = self._problems.get(modality) or f"use one that can, or give its projector as mmproj ({page})"
            raise InputError(f"{self._model.name} cannot {act}; {advice}", field="messages")

    def mark(self, modality: Modality) -> str:
        """What a chat template writes for such a medium."""
        return self._encoder(modality).mark

    def pieces(self, medium: Medium) -> list[str | MediaSpan]:
        """What takes the place of the `mark` in a prompt."""
        return self._encoder(modality_of(medium)).pieces(medium)

    def inputs(self, runner: ModelRunner, tokens: list[int], media: Iterable[Medium], salt: Salt) -> MediaInputs:
        """The first call for a modality compiles its tower."""
        by_digest = {medium.digest: medium for medium in media}
        for modality in sorted(set(map(modality_of, by_digest.values())) - self._compiled):
            self._compile(runner, modality)
        inputs = MediaInputs(tokens, lambda span: self._features(by_digest[span.digest], span, salt))
        if (length := inputs.longest_two_way) > (most := runner.driver.limits.tokens):
            problem = f"a picture's {length} tokens must be computed in one step, which holds {most}"
            raise OptionError(f"{problem}; raise chunk_size or cache_memory", field="chunk_size")
        return inputs

    def _encoder(self, modality: Modality) -> Encoder[Any]:
        self.check_takes(modality)
        if modality in self._model.encoders:
            return self._model.encoders[modality]
        if modality not in self._parts.encoders:  # the file has been replaced since the model was opened
            raise ModelError(self._problems[modality])
        return self._parts.encoders[modality]

    def _compile(self, runner: ModelRunner, modality: Modality) -> None:
        with DeferredSignals(), self._compiling.taken():
            if modality not in self._compiled:
                self._check_unchanged()
                if not (self._compiled or self._model.encoders):  # a bundle's program takes media from the start
                    runner.take_media(self._parts.graph, self.projector.digest)
                self._encoder(modality).compile(runner)
                self._compiled.add(modality)

    def _features(self, medium: Medium, span: MediaSpan, salt: Salt) -> np.ndarray:
        def encode() -> np.ndarray:
            self._check_unchanged()
            return self._encoder(modality_of(medium)).encode(medium, span, salt)

        with self._encoding.taken():
            return self._recent.obtain(salt, span, encode)

    def _check_unchanged(self) -> None:
        (self._model if self._model.encoders else self.projector).check_unchanged()

    @cached_property
    def _parts(self) -> _Parts:
        from ovenbird.media.audio import AudioEncoder
        from ovenbird.media.vision import VisionEncoder

        model = self._model
        options = self._options
        assert model.projector and model.file
        file = open_projector(model.projector, model.name, options)
        vision, audio, problems = open_towers(file, model.file, model.vocabulary, options.image_tokens)
        if not (vision or audio):
            raise ModelError(next(iter(problems.values())))
        self._problems |= problems
        graph = build_model(model.file, model.context_length, vision.deep_layers if vision else 0).graph
        encoders: dict[Modality, Encoder[Any]] = {}
        if vision:
            encoders["vision"] = VisionEncoder(vision, model.vocabulary, options, two_way=LOOKAHEAD in graph.inputs)
        if audio:
            encoders["audio"] = AudioEncoder(audio, model.vocabulary, options)
        return _Parts(file, encoders, graph)
