"""Whisper on the runtime. A window of sound is the start of a sequence, as a picture is part of one.

    [ the window's cross-attention keys and values ][ prompt ][ text ... ]

The encoder's results are written to those first pages once. Every try, beam and alignment is then an ordinary job that
shares them through the prefix cache, so the decoding of several recordings shares steps.
"""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial

import numpy as np

from ovenbird.backends import compile_graph
from ovenbird.backends.batch import Batch, Span
from ovenbird.backends.cache import PAGE_TOKENS, group_slots
from ovenbird.backends.program import Arrays, Program
from ovenbird.base.cancellation import Turns
from ovenbird.base.options import Options
from ovenbird.base.tokens import MediaSpan
from ovenbird.formats.open_file import FileStamp, OpenFile
from ovenbird.models.mel import log_mel
from ovenbird.models.whisper import FRAMES_PER_POSITION, Whisper
from ovenbird.runner.model_runner import ModelRunner
from ovenbird.runner.network import Network
from ovenbird.runner.transfer import Block
from ovenbird.runtime.driver import Driver
from ovenbird.runtime.job import Readout
from ovenbird.runtime.sequence import Sequence as CachedSequence

MAX_BEAMS = 16
MAX_WINDOWS = 8  # that are decoded at once; more recordings take turns, a window each
_CHUNK = 128
_GLANCED_FRAMES = 768  # which fill whole pages
_LEAST_PADDING = 50


class Window:
    """Sound that the decoder can attend to. `aligning_keys` are those of the alignment heads, [positions, size]."""

    def __init__(self, model: Whisper, driver: Driver, sound: list[int], aligning_keys: list[np.ndarray]) -> None:
        self.model = model
        self.driver = driver
        self.aligning_keys = aligning_keys
        self._sound = sound

    def sequence(self, tokens: Sequence[int]) -> CachedSequence:
        return self.driver.new_sequence(tokens=[*self._sound, *tokens])

    def read_out(self, output: str, tokens: Sequence[int], rows: int) -> np.ndarray:
        """The decoder's output for the last `rows` of `tokens`."""
        sequence = self.sequence(tokens)
        end = len(sequence.tokens)
        job = Readout(sequence, output, self.model.decoder.outputs[output].dim(1), range(end - rows, end))
        self.driver.complete([job])
        return job.result


class Runner:
    """Whisper's decoder on a model runner, with the encoder that fills its cache."""

    def __init__(
        self, model: Whisper, files: tuple[OpenFile, ...], stamps: tuple[FileStamp, ...], options: Options
    ) -> None:
        self.model = model
        [group] = group_slots(model.decoder.slots)
        context = model.text_start + model.context
        pages = model.text_start // PAGE_TOKENS + (MAX_BEAMS + 1) * (model.context // PAGE_TOKENS + 2)
        memory = group.page_bytes * pages * MAX_WINDOWS  # taken only as it is used
        decoder = Network(
            compile=partial(compile_graph, model.decoder, context=context),
            graph=model.decoder,
            files=files,
            stamps=stamps,
            vocabulary_size=model.vocabulary_size,
            width=model.encoder.outputs["hidden"].dim(1),
        )
        self._runner = ModelRunner(decoder, replace(options, chunk_size=_CHUNK, cache_memory=memory))
        with self._runner.closed_on_error():
            self._encoder = self._runner.compile_encoder(model.encoder, options, 1)
        self._options = options
        self._short: tuple[Program, Arrays] | None = None  # the short encoder, and the padding that follows its rows
        self._arrays = list(group.arrays)
        self._windows = Turns(MAX_WINDOWS)
        self._encoding = Turns(1)

    def hear(self, mel: np.ndarray) -> AbstractContextManager[Window]:
        return self._window(mel, self._encode)

    def glance(self, mel: np.ndarray, frames: int) -> AbstractContextManager[Window]:
        """As `hear`, but cheaper and less exact if the sound takes only the first few `frames`.

        A short encoder hears those. The decoder was trained on whole windows, and repeats itself without the padding,
        so the rest is filled with what the whole encoder once made of silence.
        """
        fits = frames + _LEAST_PADDING <= _GLANCED_FRAMES < self.model.frames
        return self._window(mel[:, :_GLANCED_FRAMES], self._encode_briefly) if fits else self.hear(mel)

    def files_changed(self) -> bool:
        return self._runner.files_changed()

    def close(self) -> None:
        self._runner.close()

    @contextmanager
    def _window(self, mel: np.ndarray, encode: Callable[[np.ndarray], list[tuple[Block, Arrays]]]) -> Iterator[Window]:
        """Other recordings go on while the encoder's results are written to the window's pages."""
        model = self.model
        driver = self._runner.driver
        sound = MediaSpan(hashlib.sha256(mel.tobytes()).hexdigest(), 0, model.text_start).placeholders()
        sequence = driver.new_sequence(tokens=sound)
        with self._windows.taken():
            try:
                with self._encoding.taken():
                    blocks = encode(mel)
                    self._runner.import_cache(sequence, sequence.pending, blocks)
                    aligning_keys = [blocks[0][1][name][:, head].copy() for name, head in model.aligning_keys]
                yield Window(model, driver, sound, aligning_keys)
            finally:
                driver.unpin(sequence, keep=False)

    def _encode(self, mel: np.ndarray) -> list[tuple[Block, Arrays]]:
        return [(Block(0, range(self.model.text_start)), self._run(self._encoder, mel))]

    def _encode_briefly(self, mel: np.ndarray) -> list[tuple[Block, Arrays]]:
        model = self.model
        rows = _GLANCED_FRAMES // FRAMES_PER_POSITION
        if self._short is None:
            silence = self._run(self._encoder, log_mel(np.zeros((model.mel_bins, model.frames), np.float32)))
            padding: Arrays = {name: array[rows:].copy() for name, array in silence.items()}
            self._short = self._runner.compile_encoder(model.encoder_of(_GLANCED_FRAMES), self._options, 1), padding
        encoder, rest = self._short
        heard = self._run(encoder, np.ascontiguousarray(mel))
        return [(Block(0, range(rows)), heard), (Block(0, range(rows, model.text_start)), rest)]

    def _run(self, encoder: Program, mel: np.ndarray) -> Arrays:
        with self._runner.driver.errand():
            return encoder.run(Batch([Span([0], 0, [])]), {"mel": mel[None]}, self._arrays)
