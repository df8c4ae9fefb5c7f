"""A bundle's decoder as a program: one sequence at a time, over a cache that LiteRT updates in place."""

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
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
from ovenbird.litert.backend.decoder import Decoder
from ovenbird.litert.backend.stages import Stage, load_stages, plan

# Longer prefills are no faster on a CPU, take more memory and delay a cancel.
_MAX_PREFILL_TOKENS = 512
_SMALLEST_CHUNK = 32


@dataclass(frozen=True)
class _ExactGroup(Group):
    """Pages of the graph's own type rather than float16, so that rows come back from them bit for bit."""

    stored: np.dtype

    @property
    def dtype(self) -> np.dtype:
        return self.stored


def compile_decoder(decoder: Decoder, options: Options, context: int) -> Program:
    longest = options.chunk_size or _MAX_PREFILL_TOKENS
    prefills = [step for step in decoder.prefills if step.length <= longest] or decoder.prefills[:1]
    chunk = options.chunk_size or max([_SMALLEST_CHUNK, *(step.length for step in prefills)])
    share = decoder.cache_dtype.itemsize / 2
    layout = CacheLayout.plan(
        _slots(decoder), context=context, chunk=chunk, memory=options.cache_memory, kv_share=share
    )
    layout = replace(layout, groups=(_ExactGroup(layout.groups[0].slots, decoder.cache_dtype),))
    stages = load_stages(decoder, [*prefills, decoder.decode], options)
    return ContiguousProgram(_StagedDecoder(decoder, stages, Limits(chunk, 1, context)), layout)


def _slots(decoder: Decoder) -> list[KVSlot]:
    tensors = list(decoder.caches.values())
    return [
        KVSlot(keys.array.removesuffix(".keys"), keys.row[0], keys.row[1], values.row[1])
        for keys, values in zip(tensors[::2], tensors[1::2], strict=True)
    ]


class _StagedDecoder:
    def __init__(self, decoder: Decoder, stages: Sequence[Stage], limits: Limits) -> None:
        self.limits = limits
        self._decoder = decoder
        self._stages = {stage.length: stage for stage in stages}  # decode comes last, and has length 1
        # The cache in the canonical layout, [position, heads, size], as views.
        self._rows = {
            tensor.array: np.moveaxis(stages[0].call.inputs[name], tensor.time_axis, 1)[0]
            for name, tensor in decoder.caches.items()
        }
        self._seconds: dict[str, float] = defaultdict(float)

    def check(self, batch: Batch, inputs: Arrays | None) -> Arrays:
        limits = self.limits
        size = self._decoder.vocabulary_size
        if inputs or len(batch.spans) != 1 or len(batch.tokens) > limits.tokens:
            raise InputError(f"a batch must be one span within {limits}, with no other inputs")
        [span] = batch.spans
        if not (0 <= span.start < span.stop <= limits.context and 0 <= span.outputs <= len(span.tokens)):
            raise InputError(f"positions {span.start} to {span.stop} with {span.outputs} outputs do not fit {limits}")
        if not 0 <= min(span.tokens) <= max(span.tokens) < size:
            raise InputError(f"tokens must be from 0 to {size - 1}, not {min(span.tokens)} to {max(span.tokens)}")
        return {}

    def run(self, batch: Batch, inputs: Arrays, outputs: Sequence[str] | None) -> Arrays:
        """Only `decode` returns logits, so the tokens that need them go through it one by one."""
        if set(outputs or ()) - {"logits"}:
            raise self._sealed("gives only logits, so it cannot make embeddings")
        [(tokens, position, _, wanted)] = batch.spans
        silent = len(tokens) - wanted
        done = 0
        for length in plan(silent, self._decoder.capacity - position, sorted(self._stages)):
            self._advance(self._stages[length], tokens[done : min(done + length, silent)], position + done)
            done += length
        logits = np.empty((wanted, self._decoder.vocabulary_size), np.float32)
        for row, index in enumerate(range(silent, len(tokens))):
            self._advance(self._stages[1], tokens[index : index + 1], position + index)
            logits[row] = self._stages[1].call.outputs["logits"][0, 0]
        return {"logits": logits}

    def _advance(self, stage: Stage, tokens: Sequence[int], position: int) -> None:
        started = time.perf_counter()
        try:
            stage.run(tokens, position)
        except RuntimeError as error:
            path = self._decoder.graphs.decoder.section.file.path
            raise ModelError(f"{path}: LiteRT failed in {stage.key} ({error}); the file may be damaged") from error
        self._seconds[stage.key] += time.perf_counter() - started

    def read(self, group: int, start: int, stop: int) -> Arrays:
        return {name: rows[start:stop] for name, rows in self._rows.items()}

    def write(self, group: int, start: int, arrays: Arrays) -> None:
        for name, rows in self._rows.items():
            rows[start : start + len(arrays[name])] = arrays[name]

    def recompile(self, graph: Graph) -> None:
        raise self._sealed("cannot be changed, so it takes no adapter")

    def profile(self, enabled: bool) -> Mapping[str, float]:
        seconds = dict(self._seconds)
        self._seconds.clear()
        return seconds

    def close(self) -> None:
        self._rows.clear()
        self._stages.clear()

    def _sealed(self, consequence: str) -> ModelError:
        path = self._decoder.graphs.decoder.section.file.path
        return ModelError(f"the graph in {path} {consequence}; use a GGUF or the checkpoint of the model")
