"""A bundle's decoder as a program: one sequence at a time, over a cache that LiteRT holds."""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ovenbird.backends.batch import Batch
from ovenbird.backends.cache import CacheLayout, Group
from ovenbird.backends.compose.contiguous import ContiguousProgram
from ovenbird.backends.program import Arrays, Limits, Program
from ovenbird.base.errors import InputError, ModelError
from ovenbird.base.options import Options
from ovenbird.graph import Graph
from ovenbird.graph.ops import KVSlot
from ovenbird.litert.backend.caches import Caches
from ovenbird.litert.backend.decoder import Decoder
from ovenbird.litert.backend.native import Call
from ovenbird.litert.backend.stages import Rows, Stage, load_stages, plan
from ovenbird.models.media import FEATURES, IS_TEXT, LOOKAHEAD

# Longer prefills are no faster on a CPU, take more memory and delay a cancel.
_MAX_PREFILL_TOKENS = 512
_SMALLEST_CHUNK = 32
_FEWEST_CALLS = 1 << 20  # as the cost of one


@dataclass(frozen=True)
class _ExactGroup(Group):
    """Pages of the graph's own type rather than float16, so that rows come back from them bit for bit."""

    stored: np.dtype

    @property
    def dtype(self) -> np.dtype:
        return self.stored


def compile_decoder(decoder: Decoder, options: Options, two_way_tokens: int = 0) -> Program:
    """`two_way_tokens` is the size of a picture whose tokens see each other. It needs a step, and if it can a call."""
    caches = decoder.caches
    prefills = [step for step in decoder.prefills if step.length <= caches.capacity]
    enough = min((step.length for step in prefills if step.length >= two_way_tokens), default=two_way_tokens)
    longest = max(options.chunk_size or _MAX_PREFILL_TOKENS, enough)
    prefills = [step for step in prefills if step.length <= longest]
    chunk = options.chunk_size or max([_SMALLEST_CHUNK, *(step.length for step in prefills)])
    limits = Limits(max(chunk, two_way_tokens), 1, decoder.context)
    layout = CacheLayout.plan(
        _slots(caches),
        context=limits.context,
        chunk=limits.tokens,
        memory=options.cache_memory,
        kv_share=caches.dtype.itemsize / 2,
    )
    layout = replace(layout, groups=tuple(_ExactGroup(group.slots, caches.dtype) for group in layout.groups))
    stages = load_stages(decoder, [*prefills, decoder.decode], options)
    return ContiguousProgram(_StagedDecoder(decoder, stages, layout, limits), layout, has_rings=True)


def _slots(caches: Caches) -> Iterator[KVSlot]:
    for keys, values in caches.layers:
        heads, size = keys.row
        window = caches.window if keys.is_ring else None
        yield KVSlot(keys.array.removesuffix(".keys"), heads, size, values.row[1], window)


class _Line:
    """A cache tensor with a row for every position, which the graph updates in place."""

    def __init__(self, rows: np.ndarray) -> None:
        self._rows = rows

    def read(self, start: int, stop: int) -> np.ndarray:
        return self._rows[start:stop]

    def write(self, start: int, rows: np.ndarray) -> None:
        self._rows[start : start + len(rows)] = rows


class _Ring:
    """A ring buffer. The graph writes an `updated` copy, from which only the rows of real tokens are taken.

    A step may go round it more than once, so the rows of the last `most` positions are kept for `read`.
    """

    def __init__(self, rows: np.ndarray, updated: np.ndarray, most: int) -> None:
        self._rows = rows
        self._updated = updated
        self._latest = np.zeros((most, *rows.shape[1:]), rows.dtype)

    def take(self, start: int, stop: int) -> None:
        positions = np.arange(start, stop)
        rows = self._updated[positions % len(self._updated)]
        self._latest[positions % len(self._latest)] = rows
        self.write(start, rows)

    def read(self, start: int, stop: int) -> np.ndarray:
        return self._latest[np.arange(start, stop) % len(self._latest)]

    def write(self, start: int, rows: np.ndarray) -> None:
        self._rows[np.arange(start, start + len(rows)) % len(self._rows)] = rows


def _views(caches: Caches, call: Call, chunk: int) -> dict[str, _Line | _Ring]:
    """The cache in the canonical layout, [position, heads, size]. All signatures have the same buffers."""
    views: dict[str, _Line | _Ring] = {}
    for name, tensor in caches.tensors.items():
        rows, updated = (np.moveaxis(arrays[name], tensor.time_axis, 1)[0] for arrays in (call.inputs, call.outputs))
        views[tensor.array] = _Ring(rows, updated, chunk) if tensor.is_ring else _Line(rows)
    return views


class _StagedDecoder:
    def __init__(self, decoder: Decoder, stages: Sequence[Stage], layout: CacheLayout, limits: Limits) -> None:
        self.limits = limits
        self._decoder = decoder
        self._groups = layout.groups
        self._stages = {stage.length: stage for stage in stages}  # decode comes last, and has length 1
        self._views = _views(decoder.caches, stages[0].call, limits.tokens)
        self._rings = [view for view in self._views.values() if isinstance(view, _Ring)]
        self._seconds: dict[str, float] = defaultdict(float)

    def check(self, batch: Batch, inputs: Arrays | None) -> Arrays:
        limits = self.limits
        size = self._decoder.vocabulary_size
        if len(batch.spans) != 1 or len(batch.tokens) > limits.tokens:
            raise InputError(f"a batch must be one span within {limits}")
        [span] = batch.spans
        if not (0 <= span.start < span.stop <= limits.context and 0 <= span.outputs <= len(span.tokens)):
            raise InputError(f"positions {span.start} to {span.stop} with {span.outputs} outputs do not fit {limits}")
        if not 0 <= min(span.tokens) <= max(span.tokens) < size:
            raise InputError(f"tokens must be from 0 to {size - 1}, not {min(span.tokens)} to {max(span.tokens)}")
        count = len(span.tokens)
        return inputs or {IS_TEXT: np.ones((count, 1)), FEATURES: np.empty((count, 0)), LOOKAHEAD: np.zeros(count, int)}

    def run(self, batch: Batch, inputs: Arrays, outputs: Sequence[str] | None) -> Arrays:
        """Only `decode` returns logits, so the tokens that need them go through it one by one.

        That cannot show a token those after it. So inside a two-way picture, where nothing is predicted, logits are 0.
        """
        if set(outputs or ()) - {"logits"}:
            raise self._sealed("gives only logits, so it cannot make embeddings")
        [(tokens, position, _, wanted)] = batch.spans
        rows = Rows(position, tokens, inputs[IS_TEXT][:, 0] == 0, inputs[FEATURES])
        silent = len(tokens) - wanted
        logits = np.zeros((wanted, self._decoder.vocabulary_size), np.float32)
        for start, stop, two_way in _stretches(inputs[LOOKAHEAD]):
            self._prefill(rows.part(start, stop if two_way else min(stop, silent), two_way=two_way))
            for index in range(max(silent, stop - 1 if two_way else start), stop):
                self._advance(self._stages[1], rows.part(index, index + 1))
                logits[index - silent] = self._stages[1].call.outputs["logits"][0, 0]
        return {"logits": logits}

    def _prefill(self, rows: Rows) -> None:
        arguments = (len(rows.tokens), self._decoder.caches.capacity - rows.position, sorted(self._stages))
        done = 0
        for length in plan(*arguments, _FEWEST_CALLS) if rows.two_way else plan(*arguments):
            self._advance(self._stages[length], rows.part(done, done + length, two_way=rows.two_way))
            done += length

    def _advance(self, stage: Stage, rows: Rows) -> None:
        started = time.perf_counter()
        try:
            stage.run(rows)
        except RuntimeError as error:
            path = self._decoder.graphs.decoder.section.file.path
            raise ModelError(f"{path}: LiteRT failed in {stage.key} ({error}); the file may be damaged") from error
        for ring in self._rings:
            ring.take(rows.position, rows.position + len(rows.tokens))
        self._seconds[stage.key] += time.perf_counter() - started

    def read(self, group: int, start: int, stop: int) -> Arrays:
        return {name: self._views[name].read(start, stop) for name in self._groups[group].arrays}

    def write(self, group: int, start: int, arrays: Arrays) -> None:
        for name in self._groups[group].arrays:
            self._views[name].write(start, arrays[name])

    def recompile(self, graph: Graph) -> None:
        raise self._sealed("cannot be changed, so it takes no adapter")

    def profile(self, enabled: bool) -> Mapping[str, float]:
        seconds = dict(self._seconds)
        self._seconds.clear()
        return seconds

    def close(self) -> None:
        self._views.clear()
        self._rings.clear()
        self._stages.clear()

    def _sealed(self, consequence: str) -> ModelError:
        path = self._decoder.graphs.decoder.section.file.path
        return ModelError(f"the graph in {path} {consequence}; use a GGUF or the checkpoint of the model")


def _stretches(lookahead: np.ndarray) -> Iterator[tuple[int, int, bool]]:
    """The start and stop of each run of tokens, and whether it is a picture whose tokens see each other."""
    start = 0
    for first in np.flatnonzero(lookahead).tolist():
        if first >= start:
            yield start, first, False
            start = first + int(lookahead[first]) + 1
            yield first, start, True
    yield start, len(lookahead), False
