"""Backends compile a graph to a `Program`. Each is imported on first use."""

import importlib
from types import ModuleType

from ovenbird.backends.cache import CacheLayout
from ovenbird.backends.program import Limits, Program
from ovenbird.base.errors import DeviceError, OptionError
from ovenbird.base.options import Options
from ovenbird.graph import Graph
from ovenbird.graph.rewrite import Pass

# Each has `compile_graph(graph, options, layout, limits)`, and may return a program with tighter limits.
# One that rewrites the graph first also has `passes(options)`.
_BACKENDS = {
    "cpu": "ovenbird.backends.cpu.program",
    "reference": "ovenbird.backends.reference.program",
    "openvino": "ovenbird.backends.openvino.program",
}
_DEFAULT_CHUNK = 512
_MAX_SEQUENCES = 256
_Q8_0_SHARE = 34 / 64


def compile_graph(graph: Graph, options: Options, context: int) -> Program:
    """A program on `options.device` for sequences of up to `context` tokens."""
    backend = _backend(options)
    if options.cache_type != "f16" and options.backend != "cpu":
        raise OptionError(f"cache_type={options.cache_type!r} needs device='cpu'")
    chunk = options.chunk_size or _DEFAULT_CHUNK
    kv_share = _Q8_0_SHARE if options.cache_type == "q8_0" else 1.0
    layout = CacheLayout.plan(graph.slots, context=context, chunk=chunk, memory=options.cache_memory, kv_share=kv_share)
    return backend.compile_graph(graph, options, layout, Limits(chunk, min(chunk, _MAX_SEQUENCES), context))


def passes_for(options: Options) -> tuple[Pass, ...]:
    """The passes that `options.device` applies to a graph, in order."""
    backend = _backend(options)
    return backend.passes(options) if hasattr(backend, "passes") else ()


def _backend(options: Options) -> ModuleType:
    if options.backend not in _BACKENDS or (options.backend != "openvino" and options.device != options.backend):
        raise DeviceError(f"there is no device {options.device!r}; use cpu, reference, openvino or openvino:NAME")
    return importlib.import_module(_BACKENDS[options.backend])
