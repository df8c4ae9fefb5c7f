"""Whisper on the runtime. A window of sound is the start of a sequence, as a picture is part of one.

    [ the window's cross-attention keys and values ][ prompt ][ text ... ]

The encoder's results are written to those first pages once. Every try, beam and alignment is then an ordinary job that
shares them through the prefix cache, so the decoding of several recordings shares steps.
"""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import numpy as np

from ovenbird.backends import compile_graph
from ovenbird.backends.batch import Batch, Span
from ovenbird.backends.cache import PAGE_TOKENS, group_slots
from ovenbird.base.cancellation import Turns
from ovenbird.base.options import Options
from ovenbird.base.tokens import MediaSpan
from ovenbird.formats.open_file import FileStamp, OpenFile
from ovenbird.models.whisper import Whisper
from ovenbird.runner.model_runner import ModelRunner
from ovenbird.runner.network import Network
from ovenbird.runner.transfer import Block
from ovenbird.runtime.driver import Driver
from ovenbird.runtime.job import Readout
from ovenbird.runtime.sequence import Sequence as CachedSequence

MAX_BEAMS = 16
MAX_WINDOWS = 8  # that are decoded at once; more recordings take turns, a window each
_CHUNK = 128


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
        self._arrays = list(group.arrays)
        self._windows = Turns(MAX_WINDOWS)
        self._encoding = Turns(1)

    @contextmanager
    def hear(self, mel: np.ndarray) -> Iterator[Window]:
        model = self.model
        driver = self._runner.driver
        sound = MediaSpan(hashlib.sha256(mel.tobytes()).hexdigest(), 0, model.text_start).placeholders()
        sequence = driver.new_sequence(tokens=sound)
        with self._windows.taken():
            try:
                yield Window(model, driver, sound, self._encode(mel, sequence))
            finally:
                driver.unpin(sequence, keep=False)

    def files_changed(self) -> bool:
        return self._runner.files_changed()

    def close(self) -> None:
        self._runner.close()

    def _encode(self, mel: np.ndarray, sequence: CachedSequence) -> list[np.ndarray]:
        """Fill the sequence's pages, and return the keys of the alignment heads. Other recordings go on meanwhile."""
        with self._encoding.taken():
            with self._runner.driver.errand():
                crossed = self._encoder.run(Batch([Span([0], 0, [])]), {"mel": mel[None]}, self._arrays)
            self._runner.import_cache(sequence, sequence.pending, [(Block(0, range(sequence.pending)), crossed)])
            return [crossed[name][:, head].copy() for name, head in self.model.aligning_keys]
