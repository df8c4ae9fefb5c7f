"""Sound as input."""

import itertools

import numpy as np

from ovenbird.backends.batch import Batch, Span
from ovenbird.base.options import Options
from ovenbird.base.tokens import MediaSpan
from ovenbird.formats.sound.clip import Clip
from ovenbird.media.encoder import RecentArrays, Salt, for_any_length
from ovenbird.models.hearing.tower import Arrays, AudioTower
from ovenbird.runner.model_runner import ModelRunner
from ovenbird.vocabulary.vocabulary import Vocabulary


class AudioEncoder:
    """An audio tower at work: it lays a clip out as windows, and computes each window's features."""

    def __init__(self, tower: AudioTower, vocabulary: Vocabulary, options: Options) -> None:
        self.mark = tower.mark
        self._tower = tower
        self._token = vocabulary.find(tower.placeholder) or 0
        self._options = options
        self._prepared = RecentArrays()  # a clip's next window is cut from the same

    def pieces(self, clip: Clip) -> list[str | MediaSpan]:
        parts = itertools.count()
        return [
            piece if isinstance(piece, str) else MediaSpan(clip.digest, next(parts), piece.tokens, self._token)
            for piece in self._tower.layout(clip.length)
        ]

    def compile(self, runner: ModelRunner) -> None:
        tower = self._tower
        options = for_any_length(self._options, "audio")
        if tower.stem:
            self._stem = runner.compile_encoder(tower.stem, options, 1)
        self._program = runner.compile_encoder(tower.graph, options, tower.max_tokens)

    def encode(self, clip: Clip, span: MediaSpan, salt: Salt) -> np.ndarray:
        tower = self._tower
        prepared = self._prepared.obtain(salt, clip.digest, lambda: tower.prepare(clip.decode()))
        window = [piece for piece in tower.layout(clip.length) if not isinstance(piece, str)][span.part]
        inputs = tower.inputs(prepared[window.start : window.stop], self._subsample)
        return self._program.run(Batch([Span([0] * window.tokens, 0, ())]), inputs)["features"].copy()

    def _subsample(self, inputs: Arrays) -> np.ndarray:
        return self._stem.run(Batch([Span([0], 0, ())]), inputs)["rows"].copy()
