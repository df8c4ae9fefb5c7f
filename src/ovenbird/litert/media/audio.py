"""The audio encoder of a Gemma 4 bundle, driven as LiteRT-LM drives it.

samples -> log-mel frames -> encoder, a window of about 8 s at a time -> adapter -> a row for every four frames
"""

import itertools
import math

import numpy as np

from ovenbird.base.options import Options
from ovenbird.base.tokens import MediaSpan
from ovenbird.formats.sound.clip import Clip
from ovenbird.litert.backend.decoder import Decoder
from ovenbird.litert.formats.bundle import Bundle
from ovenbird.litert.media.parts import RunningParts, parts_of
from ovenbird.models.hearing.gemma4a import MAX_SAMPLES, count_frames, log_mel
from ovenbird.models.hearing.tower import even_parts
from ovenbird.runner.model_runner import ModelRunner
from ovenbird.vocabulary.vocabulary import Vocabulary

_FRAMES = "src_inputs"
_MASK = "mask"  # which frames are not padding
_BINS = 128


class BundledAudio:
    """The encoder of sound for a bundle's decoder. Making one raises `ModelError` if its sections cannot be run."""

    SECTION = "tf_lite_audio_encoder_hw"
    mark = "<|audio|>"
    two_way_tokens = 0

    def __init__(self, bundle: Bundle, decoder: Decoder, vocabulary: Vocabulary, options: Options) -> None:
        self._token = vocabulary.find(self.mark) or 0
        self._options = options
        self._encoder = encoder = parts_of(decoder, self.SECTION)[-1]
        if not bundle.text.media or bundle.text.media.family != "gemma4":
            raise encoder.model.unsupported("a family other than Gemma 4")
        if encoder.inputs.keys() != {_FRAMES, _MASK}:  # a streaming encoder has more, for its state
            raise encoder.unknown_inputs()
        self._window = math.prod(encoder.inputs[_MASK].shape)
        if encoder.inputs[_FRAMES].shape[-2:] != (self._window, _BINS) or self._window % encoder.rows:
            raise encoder.unknown_inputs()

        self._adapter = adapter = next(reversed(parts_of(decoder, "tf_lite_audio_adapter")), None)
        made = {name: math.prod(port.shape) for name, port in encoder.outputs.items()}
        if adapter and any(made.get(name) != math.prod(port.shape) for name, port in adapter.inputs.items()):
            raise adapter.unknown_inputs()
        if adapter and adapter.rows != encoder.rows:
            raise adapter.model.unsupported(f"{adapter.rows} rows for the encoder's {encoder.rows}")
        self._end = next(iter(parts_of(decoder, "tf_lite_end_of_audio")), None)
        for part in filter(None, (adapter or encoder, self._end)):
            part.check_feeds(decoder)

    def pieces(self, clip: Clip) -> list[str | MediaSpan]:
        """A clip that is longer than the model was trained on becomes several, each with its markup."""
        pieces: list[str | MediaSpan] = []
        numbers = itertools.count()
        for samples in even_parts(clip.length, MAX_SAMPLES):
            span = MediaSpan(clip.digest, next(numbers), self._count_rows(count_frames(len(samples))), self._token)
            end = MediaSpan(clip.digest, next(numbers), 1, self._token) if self._end else "<audio|>"
            pieces += ["<|audio>", span, end]
        return pieces

    def compile(self, runner: ModelRunner) -> None:
        self._running = runner.adopt(RunningParts([self._encoder, self._adapter, self._end], self._options))

    def encode(self, clip: Clip, span: MediaSpan, salt: str | None) -> np.ndarray:
        if self._end and span.part % 2:
            return self._running.run(self._end)[:1]
        samples = even_parts(clip.length, MAX_SAMPLES)[span.part // 2 if self._end else span.part]
        frames = log_mel(clip.decode()[samples.start : samples.stop])
        starts = range(0, len(frames), self._window)
        return np.concatenate([self._encode(frames[start : start + self._window]) for start in starts])

    def _encode(self, frames: np.ndarray) -> np.ndarray:
        call = self._running[self._encoder]
        padded = call.inputs[_FRAMES].reshape(-1, _BINS)
        padded[:] = 0
        padded[: len(frames)] = frames
        call.inputs[_MASK].flat[:] = np.arange(self._window) < len(frames)
        rows = self._running.run(self._encoder)
        if self._adapter:
            for name, array in self._running[self._adapter].inputs.items():
                array[:] = call.outputs[name].reshape(array.shape)
            rows = self._running.run(self._adapter)
        return rows[: self._count_rows(len(frames))]

    def _count_rows(self, frames: int) -> int:
        return math.ceil(frames * self._encoder.rows / self._window)
