"""What the three modes share: checking a batch, cutting it into steps, and the inputs that every form takes."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from ovenbird.backends.batch import Batch, Span
from ovenbird.backends.cache import CacheLayout
from ovenbird.backends.guard import Guard
from ovenbird.backends.openvino import ports, recurrence
from ovenbird.backends.openvino.compiled import obtain
from ovenbird.backends.openvino.devices import Device
from ovenbird.backends.openvino.ports import Form
from ovenbird.backends.openvino.request import InferRequest
from ovenbird.backends.program import Arrays, Limits
from ovenbird.base.disk_cache import DiskCache
from ovenbird.graph import Axis, Graph


class ContiguousMode(ABC):
    """A way to run a graph on OpenVINO. It says which forms of the model it needs, and runs a step on one of them."""

    def __init__(self, graph: Graph, device: Device, disk: DiskCache, layout: CacheLayout, limits: Limits) -> None:
        self.limits = limits
        self._device = device
        self._disk = disk
        self._layout = layout
        self._recurrent = any(group.recurrent for group in layout.groups)
        self._inputs: dict[str, np.ndarray] = {}
        self._profiling = False
        self.recompile(graph)

    @classmethod
    @abstractmethod
    def forms(cls, graph: Graph, limits: Limits, device: Device) -> list[Form]:
        """Those that are compiled at the start."""

    @abstractmethod
    def _step(self, batch: Batch, inputs: Arrays) -> list[np.ndarray]:
        """Advance the cache, and return the model's results. They may have more rows than the batch."""

    def _step_tokens(self) -> int | None:
        """The most tokens in a step of one sequence; None if a step takes any batch whole."""
        return recurrence.BLOCK if self._recurrent else self.limits.tokens

    def recompile(self, graph: Graph) -> None:
        guard = Guard(graph, self._layout, self.limits)
        self._requests = {form: self._new_request(graph, form) for form in self.forms(graph, self.limits, self._device)}
        self._graph = graph
        self._guard = guard
        self._rotations = set(ports.rotations(graph).values())
        attentions = ports.cached_attentions(graph)
        self._mask_kinds = {op.causal for op in attentions}
        self._needs_offsets = any(map(ports.needs_offsets, attentions))
        self._sparse = {(op.block_size, op.blocks_kept): op for op in attentions if op.block_size}
        self._inputs.clear()

    def check(self, batch: Batch, inputs: Arrays | None) -> Arrays:
        return self._guard.check(batch, inputs)

    def run(self, batch: Batch, inputs: Arrays, outputs: Sequence[str] | None) -> Arrays:
        self._inputs |= {key: array.copy() for key, array in inputs.items()}
        wanted = {key: self._graph.outputs[key].dynamic_axis for key in outputs or self._graph.outputs}
        steps = list(self._steps(batch))
        pieces: dict[str, list[np.ndarray]] = {key: [] for key in wanted}
        axes = {key: node.dynamic_axis for key, node in self._graph.inputs.items()}
        for step, rows in steps:
            own = {key: array[rows[axis]] if (axis := axes[key]) else array for key, array in self._inputs.items()}
            results = dict(zip(self._graph.outputs, self._step(step, own), strict=False))
            for key, axis in wanted.items():
                result = results[key][: rows[axis].stop - rows[axis].start] if axis else results[key]
                pieces[key].append(result.copy() if len(steps) > 1 else result)
        return {key: np.concatenate(p) if wanted[key] and len(p) > 1 else p[-1] for key, p in pieces.items()}

    def profile(self, enabled: bool) -> Mapping[str, float]:
        requests = self._requests.values() if self._profiling else ()
        seconds: Counter[str] = sum((request.seconds() for request in requests), Counter())
        if enabled != self._profiling:  # a plugin's counters are compiled in
            self._profiling = enabled
            self._requests = {form: self._new_request(self._graph, form) for form in self._requests}
        return dict(seconds)

    def close(self) -> None:
        self._requests.clear()

    def _new_request(self, graph: Graph, form: Form) -> InferRequest:
        counting = {"PERF_COUNT": True} if self._profiling else {}
        device = replace(self._device, properties={**self._device.properties, **counting})
        return InferRequest(obtain(graph, form, device, self._disk))

    def _steps(self, batch: Batch) -> Iterator[tuple[Batch, dict[Axis, slice]]]:
        """Each step, with its rows of the whole batch on either dynamic axis."""
        most = self._step_tokens()
        steps = [batch]
        if most and (len(batch.spans) > 1 or len(batch.tokens) > most):
            steps = [Batch([piece]) for span in batch.spans for piece in _cut(span, most)]
        tokens = outputs = slice(0, 0)
        for step in steps:
            tokens = slice(tokens.stop, tokens.stop + len(step.tokens))
            outputs = slice(outputs.stop, outputs.stop + len(step.output_rows))
            yield step, {Axis.TOKENS: tokens, Axis.OUTPUTS: outputs}

    def _feeds(self, batch: Batch, inputs: Arrays, form: Form) -> dict[str, np.ndarray]:
        """The inputs that do not depend on where the cache is, padded to the form's lengths."""
        # No model sees an empty axis: a step that wants no output computes one.
        lengths = {Axis.TOKENS: form.tokens or 1, Axis.OUTPUTS: form.outputs or 1}
        positions = _padded(batch.array("positions"), lengths[Axis.TOKENS])
        feeds = {
            "tokens": _padded(batch.array("tokens"), lengths[Axis.TOKENS]),
            "positions": positions,
            "output_rows": _padded(batch.array("output_rows"), lengths[Axis.OUTPUTS]),
            ports.REAL_TOKENS: np.array([len(batch.tokens)], np.int32),
        }
        for key, array in inputs.items():
            axis = self._graph.inputs[key].dynamic_axis
            feeds[ports.input_port(key)] = _padded(array, lengths[axis]) if axis else array
        for rotation in self._rotations:
            if rotation.source:
                feeds |= rotation.tables(feeds[rotation.source])
        return feeds

    def _masks(self, feeds: Arrays, span: Span, window: int | None, past: np.ndarray) -> Arrays:
        """The masks of one K/V group. `past` has the position of each earlier row that the model will see."""
        queries = feeds["positions"]
        new = np.arange(span.start, span.start + len(queries))
        keys = np.where(np.append(past < span.start, new < span.stop), np.append(past, new), ports.UNUSED)
        masks = ports.masks({True} if window else self._mask_kinds, window, queries, keys)
        if self._needs_offsets:
            masks |= ports.offsets(window, queries, keys)
        if not window:
            for op in self._sparse.values():
                masks |= ports.blocks(op, queries, keys)
        return masks


def _cut(span: Span, most: int) -> Iterator[Span]:
    for first in range(0, len(span.tokens), most):
        tokens = span.tokens[first : first + most]
        later = len(span.tokens) - first - len(tokens)
        yield Span(tokens, span.start + first, span.tables, min(len(tokens), max(0, span.outputs - later)))


def _padded(array: np.ndarray, rows: int) -> np.ndarray:
    """At least `rows` rows. The last is repeated, so that padding computes nothing wilder than a real row does."""
    if len(array) >= rows:
        return array
    filler = array[-1:] if len(array) else np.zeros((1, *array.shape[1:]), array.dtype)
    return np.concatenate([array, filler.repeat(rows - len(array), axis=0)])
