"""Backends compile a graph to a `Program`. Each is imported on first use."""

import importlib

from ovenbird.backends.cache import CacheLayout
from ovenbird.backends.program import Backend, Limits, Program
from ovenbird.base.errors import DeviceError, OptionError
from ovenbird.base.memory import BUDGET
from ovenbird.base.options import Options
from ovenbird.formats.quants import loaded_bytes
from ovenbird.graph import Graph, ops

_BACKENDS = {
    "cpu": "ovenbird.backends.cpu.program",
    "gpu": "ovenbird.backends.gpu.backend",
    "reference": "ovenbird.backends.reference.program",
    "openvino": "ovenbird.backends.openvino.program",
}
_ROLLING_BACK = ("cpu", "gpu", "reference")
DEFAULT_CHUNK = 512
_MAX_SEQUENCES = 256
_KV_SHARES = {"f16": 1.0, "q8_0": 34 / 64}


def compile_graph(graph: Graph, options: Options, context: int, *, chunk: int | None = None) -> Program:
    """A program on `options.device` for sequences of up to `context` tokens. `chunk` overrides the option."""
    backend = find_backend(options)
    if options.cache_type not in backend.cache_types:
        raise OptionError(f"cache_type={options.cache_type!r} needs device='cpu' or 'gpu'", field="cache_type")
    chunk = chunk or options.chunk_size or DEFAULT_CHUNK
    memory = options.cache_memory or BUDGET.cache_share(resident_bytes(graph))
    kv_share = _KV_SHARES[options.cache_type]
    rolls_back = options.backend in _ROLLING_BACK and not options.splits_graph
    layout = CacheLayout.plan(
        graph.slots, context=context, chunk=chunk, memory=memory, kv_share=kv_share, rolls_back=rolls_back
    )
    return backend.compile(graph, options, layout, Limits(chunk, min(chunk, _MAX_SEQUENCES), context))


def find_backend(options: Options) -> Backend:
    if module := _BACKENDS.get(options.backend):
        backend: Backend = importlib.import_module(module).BACKEND
        if backend.has_devices or options.device == options.backend:
            return backend
    message = f"there is no device {options.device!r}; use cpu, gpu, gpu:NAME, reference, openvino or openvino:NAME"
    raise DeviceError(message, field="device")


def resident_bytes(graph: Graph) -> int:
    """The memory that the weights take. A table that is only looked up by row stays in its file, and is left out."""
    return sum(
        loaded_bytes(node.op.tensor)
        for node in graph.nodes
        if isinstance(node.op, ops.Weight)
        if not all(isinstance(reader.op, ops.GetRows) for reader in graph.readers[node])
    )
