"""The encoder and decoder, compiled for a device."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace

import numpy as np

from ovenbird.backends import compile_graph
from ovenbird.backends.batch import Batch, Span
from ovenbird.backends.cache import group_slots
from ovenbird.backends.program import Arrays
from ovenbird.backends.standalone import lone_tables
from ovenbird.base.options import Options
from ovenbird.models.whisper import Whisper

_CHUNK = 64


class WhisperPrograms:
    """One window of audio and one sequence of tokens at a time."""

    def __init__(self, model: Whisper, options: Options) -> None:
        self.model = model
        [group] = group_slots(model.decoder.slots)
        one_sequence = group.page_bytes * (group.pages_needed(model.context, _CHUNK) + 2)
        decoder_options = replace(options, chunk_size=_CHUNK, cache_memory=one_sequence)
        with ExitStack() as stack:
            self.encoder = stack.enter_context(closing(compile_graph(model.encoder, options, 1)))
            self.decoder = stack.enter_context(closing(compile_graph(model.decoder, decoder_options, model.context)))
            self.close = stack.pop_all().close
        self._tables = lone_tables(self.decoder.cache.layout, model.context)
        self._unsent: Arrays | None = None

    def run_encoder(self, mel: np.ndarray, outputs: Sequence[str]) -> Arrays:
        return self.encoder.run(Batch([Span([0], 0, [])]), {"mel": mel[None]}, outputs)

    def encode(self, mel: np.ndarray) -> None:
        """Make this the window that the decoder attends to. It holds the keys and values until the next one."""
        self._unsent = self.run_encoder(mel, list(self.model.decoder.inputs))

    def logits(self, tokens: Sequence[int], start: int) -> np.ndarray:
        """The logits after `tokens`, which replace whatever the sequence had from position `start` on."""
        step = self.decoder.limits.tokens
        for first in range(0, len(tokens), step):
            span = Span(tokens[first : first + step], start + first, self._tables)
            results = self.decoder.run(Batch([span]), self._unsent)
            self._unsent = None
        return results["logits"][0].copy()
