"""On first use with each adapter and driver, kernels are checked against the reference backend."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import NamedTuple

import numpy as np

from ovenbird import graph as g
from ovenbird.backends.batch import Batch, Span
from ovenbird.backends.cache import CacheLayout
from ovenbird.backends.gpu.adapters import find_adapter
from ovenbird.backends.gpu.device import Device, open_device
from ovenbird.backends.gpu.lowering.context import Tuning
from ovenbird.backends.gpu.lowering.matmul import matrix_of
from ovenbird.backends.gpu.program import GpuProgram
from ovenbird.backends.gpu.tuning import tune
from ovenbird.backends.program import Limits
from ovenbird.backends.reference.program import ReferenceProgram
from ovenbird.backends.shared.fusion import is_quantised, stored_table
from ovenbird.backends.shared.weights.samples import random_tensor
from ovenbird.backends.standalone import lone_tables
from ovenbird.base.disk_cache import DiskCache, cache_key
from ovenbird.base.errors import DeviceError
from ovenbird.base.options import Options
from ovenbird.formats.tensor import TensorType

log = logging.getLogger(__name__)

_COLUMNS = 512
_MATMUL_STEPS = (1, 5, 37)  # tokens: one for each form of the kernel
_ATTENTION_STEPS = (1, 260, 1)
_TOLERANCE = 0.002
_ROUNDED_TOLERANCE = 0.02  # where activations or the cache are rounded
_SMALL_WEIGHT = 0.1  # a K type's scales are then subnormal, as in real models, and a driver must not flush them


class _Check(NamedTuple):
    """A small graph, and the tokens in each of the steps that it is run for."""

    name: str
    build: Callable[[], g.Graph]
    steps: Sequence[int]
    tolerance: float
    quantised_cache: bool = False


def is_portable() -> bool:
    """Whether the user asks for the plainest kernels."""
    return os.environ.get("OVENBIRD_ISA") == "portable"


def sound_device(graph: g.Graph, options: Options) -> tuple[Device, Tuning]:
    """The open adapter and its tuning: the fastest if the graph's kinds of kernel are right so, or the plainest."""
    adapter = find_adapter(options.device)
    disk = DiskCache(options.cache_folder)

    def checked(device: Device, tuning: Tuning) -> tuple[Device, Tuning]:
        for check in _checks(graph, tuning, quantised_cache=options.cache_type == "q8_0"):
            key = cache_key(adapter.identity, sorted(device.features), tuning, check.name)
            disk.remember("kernels", key, partial(_pass, check, device, tuning))
        return device, tuning

    if not is_portable():
        try:
            device = open_device(adapter)
            return checked(device, tune(device, disk))
        except DeviceError as error:
            log.warning("trying plainer kernels, because with the fastest: %s", error)
    return checked(open_device(adapter, portable=True), Tuning())


def _checks(graph: g.Graph, tuning: Tuning, *, quantised_cache: bool) -> Iterator[_Check]:
    tolerance = _TOLERANCE if tuning.prompts == tuning.decoding == "float32" else _ROUNDED_TOLERANCE
    for kind in sorted({tensor.type for tensor in map(matrix_of, graph.nodes) if tensor}):
        yield _Check(f"{kind.name} products", partial(_products, kind), _MATMUL_STEPS, tolerance)
    for kind in sorted({table.type for table in map(stored_table, graph.nodes) if table and is_quantised(table)}):
        yield _Check(f"{kind.name} rows", partial(_rows, kind), (3,), _TOLERANCE)
    yield _Check("norms and attention", _attention, _ATTENTION_STEPS, _TOLERANCE)
    if quantised_cache:
        yield _Check("a q8_0 cache", _attention, _ATTENTION_STEPS, _ROUNDED_TOLERANCE, quantised_cache=True)


def _pass(check: _Check, device: Device, tuning: Tuning) -> bytes:
    """A mark to remember. A failure is raised and so is not remembered, as it may have a passing cause."""
    graph = check.build()
    random = np.random.default_rng(0)
    limits = Limits(max(check.steps), 1, sum(check.steps))
    layout = CacheLayout.plan(graph.slots, context=limits.context, chunk=limits.tokens, memory=1 << 20)
    reference = ReferenceProgram(graph, layout, limits)
    program = GpuProgram(device, tuning, graph, layout, limits, [], quantised_cache=check.quantised_cache)
    start = 0
    with closing(program):
        for tokens in check.steps:
            batch = Batch([Span([0] * tokens, start, lone_tables(layout, start + tokens))])
            inputs = {"x": random.standard_normal((tokens, _COLUMNS), np.float32)}
            actual, expected = (each.run(batch, inputs)["y"] for each in (program, reference))
            if not np.linalg.norm(actual - expected) <= check.tolerance * np.linalg.norm(expected):
                advice = "update its driver, or use device='cpu'"
                raise DeviceError(f"{device.adapter.label} computes {check.name} wrongly; {advice}", field="device")
            start += tokens
    return b"\1"


def _products(kind: TensorType) -> g.Graph:
    weight = random_tensor(kind, (70, _COLUMNS), np.random.default_rng(0), _SMALL_WEIGHT)
    return g.Graph({"y": g.mul_mat(g.weight(weight), g.input("x", (g.Axis.TOKENS, _COLUMNS)))})


def _rows(kind: TensorType) -> g.Graph:
    table = random_tensor(kind, (3, _COLUMNS), np.random.default_rng(0), _SMALL_WEIGHT)
    rows = g.get_rows(g.weight(table), g.positions())
    return g.Graph({"y": g.mul(rows, g.input("x", rows.shape))})


def _attention() -> g.Graph:
    """The two norms, of a token and then of its heads, are merged into one dispatch."""
    x = g.rms_norm(g.input("x", (g.Axis.TOKENS, _COLUMNS)), 1e-5)
    x = g.add(x, g.reshape(g.rms_norm(g.reshape(x, (g.Axis.TOKENS, -1, 64)), 1e-5), x.shape))
    x = g.reshape(g.scale(x, 0.5), (g.Axis.TOKENS, -1, 32))
    frequencies = 1e4 ** -(np.arange(16) / 16)
    q, k = (g.rope(g.narrow(x, 1, *heads), g.positions(), frequencies, interleaved=False) for heads in ((0, 2), (2, 3)))
    return g.Graph({"y": g.attention(q, k, g.narrow(x, 1, 3, 4), scale=0.2, key="layer", causal=True)})
