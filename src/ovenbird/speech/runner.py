"""Whisper on the runtime. A window of sound is the start of a sequence, as a picture is part of one.

    [ the window's cross-attention keys and values ][ prompt ][ text ... ]

The encoder's results are written to those first pages once. Every try, beam and alignment is then an ordinary job that
shares them through the prefix cache, so the decoding of several recordings shares steps.
"""

import threading
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace

import numpy as np

from ovenbird.backends import compile_graph, resident_bytes
from ovenbird.backends.batch import Batch, Span
from ovenbird.backends.cache import PAGE_TOKENS, group_slots
from ovenbird.base.media import MediaSpan
from ovenbird.base.memory import BUDGET
from ovenbird.base.options import Options
from ovenbird.models.whisper import Whisper
from ovenbird.runtime.driver import Driver
from ovenbird.runtime.forward import forward_pass
from ovenbird.runtime.job import Readout
from ovenbird.runtime.sequence import Sequence as CachedSequence

MAX_BEAMS = 16
MAX_WINDOWS = 8  # that are decoded at once; further recordings wait for their turn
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
    def __init__(self, model: Whisper, options: Options) -> None:
        self.model = model
        [group] = group_slots(model.decoder.slots)
        context = model.text_start + model.context
        pages = model.text_start // PAGE_TOKENS + (MAX_BEAMS + 1) * (model.context // PAGE_TOKENS + 2)
        memory = group.page_bytes * pages * MAX_WINDOWS  # taken only as it is used
        own = replace(options, chunk_size=_CHUNK, cache_memory=memory, context_length=context)
        with ExitStack() as resources:
            weights = resident_bytes(model.encoder) + resident_bytes(model.decoder)
            account = resources.enter_context(closing(BUDGET.open(weights)))
            self._encoder = resources.enter_context(closing(compile_graph(model.encoder, options, 1)))
            decoder = resources.enter_context(closing(compile_graph(model.decoder, own, context)))
            account.reserve(group.page_bytes * group.pages_needed(context, _CHUNK))
            self._driver = Driver(decoder, forward_pass(decoder, model.decoder), account, resources.pop_all().close)
        self._arrays = list(group.arrays)
        self._listeners: set[threading.Thread] = set()

    @contextmanager
    def hear(self, mel: np.ndarray) -> Iterator[Window]:
        model = self.model
        driver = self._driver
        sound = MediaSpan(uuid.uuid4().hex, 0, 1, model.text_start, 0, False).placeholders()
        sequence = driver.new_sequence(tokens=sound)
        try:
            driver.wait(self._take_turn)
            driver.allocate(sequence, len(sound))
            with driver.exclusive() as decoder:
                crossed = self._encoder.run(Batch([Span([0], 0, [])]), {"mel": mel[None]}, self._arrays)
                decoder.cache.write(0, sequence.pages.tables[0], 0, crossed)
                sequence.advance(len(sound))
                keys = [crossed[name][:, head].copy() for name, head in model.aligning_keys]
            yield Window(model, driver, sound, keys)
        finally:
            driver.unpin(sequence, keep=False)
            self._listeners.discard(threading.current_thread())

    def close(self) -> None:
        self._driver.close()

    def _take_turn(self) -> bool:
        """Called under the driver's lock. After a fork, the threads that had a turn are gone."""
        self._listeners -= {thread for thread in self._listeners.copy() if not thread.is_alive()}
        if len(self._listeners) < MAX_WINDOWS:
            self._listeners.add(threading.current_thread())
        return threading.current_thread() in self._listeners
