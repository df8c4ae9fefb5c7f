"""The checks that stand between a batch and native code."""

import numpy as np

from ovenbird.backends.batch import Batch
from ovenbird.backends.cache import PAGE_TOKENS, CacheLayout
from ovenbird.backends.program import Arrays, Limits
from ovenbird.base.errors import InputError
from ovenbird.graph import Axis, Graph, Node, ops


class Guard:
    """A bounds check: it refuses any run that would index outside a table, a page pool or a buffer."""

    def __init__(self, graph: Graph, layout: CacheLayout, limits: Limits) -> None:
        self._graph = graph
        self._limits = limits
        self._groups = list(zip(layout.groups, layout.capacities, strict=True))
        self._held: set[str] = set()
        self._input_bounds: dict[str, int] = {}
        self._batch_bounds: dict[str, int] = {}
        for node in graph.nodes:
            match node.op:
                case ops.GetRows() | ops.MulMatId() if not node.inputs[0].dynamic_axis:
                    self._bound(node.inputs[-1].view_origin, node.inputs[0].dim(0))
                case ops.Take():
                    self._bound(node.inputs[1].view_origin, node.inputs[0].dim(-1))

    def check(self, batch: Batch, inputs: Arrays | None) -> Arrays:
        """The inputs as contiguous arrays of the graph's types."""
        limits = self._limits
        if len(batch.tokens) > limits.tokens or len(batch.spans) > limits.sequences:
            raise InputError(f"a batch of {len(batch.tokens)} tokens in {len(batch.spans)} spans exceeds {limits}")
        for field, bound in self._batch_bounds.items():
            values = getattr(batch, field)
            if values and not 0 <= min(values) <= max(values) < bound:
                raise InputError(f"{field} must be from 0 to {bound - 1}, not {min(values)} to {max(values)}")
        for tokens, start, tables, outputs in batch.spans:
            stop = start + len(tokens)
            if not (0 <= start < stop <= limits.context and 0 <= outputs <= len(tokens)):
                raise InputError(f"positions {start} to {stop} with {outputs} outputs do not fit {limits}")
            for (group, capacity), table in zip(self._groups, tables, strict=True):
                needed = 1 if group.recurrent else -(-stop // PAGE_TOKENS)
                if len(table) < needed or min(table) < 0 or max(table) >= capacity:
                    raise InputError(f"a page table must have {needed} pages from 0 to {capacity - 1}, not {table}")
                if group.recurrent and len(table) > (len(tokens) if group.rolls_back else 1):
                    raise InputError(f"a span of {len(tokens)} tokens cannot keep the states {table}")
        return self._check_inputs(batch, inputs or {}) if inputs or self._graph.inputs else {}

    def _check_inputs(self, batch: Batch, inputs: Arrays) -> Arrays:
        expected = self._graph.inputs
        if unknown := inputs.keys() - expected.keys():
            raise InputError(f"the graph has no input {min(unknown)!r}; it takes {sorted(expected)}")
        if missing := expected.keys() - inputs.keys() - self._held:
            raise InputError(f"the input {min(missing)!r} is missing")
        lengths = {Axis.TOKENS: len(batch.tokens), Axis.OUTPUTS: len(batch.output_rows)}
        checked = {}
        for key, given in inputs.items():
            node = expected[key]
            array = np.asarray(given)
            shape = tuple(lengths[n] if isinstance(n, Axis) else n for n in node.shape)
            if array.shape != shape or not np.can_cast(array.dtype, node.dtype, "same_kind"):
                raise InputError(f"the input {key!r} must be {node.dtype} {shape}, not {array.dtype} {array.shape}")
            if key in self._input_bounds:
                _check_indices(f"the input {key!r}", array, self._input_bounds[key])
            checked[key] = np.ascontiguousarray(array, node.dtype)
        self._held |= {key for key in inputs if expected[key].op == ops.Input(key, held=True)}
        return checked

    def _bound(self, ids: Node, bound: int) -> None:
        match ids.op:
            case ops.Input(key):
                self._input_bounds[key] = min(bound, self._input_bounds.get(key, bound))
            case ops.BatchInput(field):
                self._batch_bounds[field] = min(bound, self._batch_bounds.get(field, bound))
            case ops.Weight(tensor):
                _check_indices(f"the constant {ids}", tensor.to_array(), bound)


def _check_indices(label: str, indices: np.ndarray, bound: int) -> None:
    if indices.size and not 0 <= indices.min() <= indices.max() < bound:
        raise InputError(f"{label} must hold indices from 0 to {bound - 1}, not {indices.min()} to {indices.max()}")
