"""On first use with each adapter and driver, kernels are checked against the reference backend."""

import logging
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from functools import partial

import numpy as np

from ovenbird import graph as g
from ovenbird.backends.batch import Batch, Span
from ovenbird.backends.cache import CacheLayout
from ovenbird.backends.cpu.self_check import random_tensor
from ovenbird.backends.gpu.device import Adapter, Device, identity, open_device, subgroup_choices
from ovenbird.backends.gpu.lowering.matmul import matrix_of
from ovenbird.backends.gpu.program import GpuProgram
from ovenbird.backends.program import Limits
from ovenbird.backends.reference.program import ReferenceProgram
from ovenbird.backends.standalone import lone_tables
from ovenbird.base.code import code_digest
from ovenbird.base.disk_cache import DiskCache, cache_key
from ovenbird.base.errors import DeviceError
from ovenbird.formats.tensor import TensorType

log = logging.getLogger(__name__)

_COLUMNS = 512
_MATMUL_STEPS = (1, 5, 37)  # tokens: one for each form of the kernel
_ATTENTION_STEPS = (1, 260, 1)
_TOLERANCE = 0.002
_SMALL_WEIGHT = 0.1  # a K type's scales are then subnormal, as in real models, and a driver must not flush them


def sound_device(adapter: Adapter, graph: g.Graph, disk: DiskCache) -> Device:
    """The adapter, opened with the most features with which the graph's kinds of kernel are right."""
    kinds = {tensor.type for tensor in map(matrix_of, graph.nodes) if tensor}
    for subgroups in subgroup_choices(adapter):
        try:
            device = open_device(adapter, subgroups=subgroups)
            for kind in sorted(kinds):
                _check(device, f"{kind.name} products", partial(_products, kind), _MATMUL_STEPS, disk)
            _check(device, "norms and attention", _attention, _ATTENTION_STEPS, disk)
            return device
        except DeviceError as error:
            if not subgroups:
                raise
            log.warning("trying %s without subgroups, because with them: %s", adapter.label, error)
    raise AssertionError("the last choice is to go without")


def _check(device: Device, name: str, build: Callable[[], g.Graph], steps: Sequence[int], disk: DiskCache) -> None:
    """Only a success is remembered, as a failure may have a passing cause."""

    def passed() -> bytes:
        if not all(error <= _TOLERANCE for error in _errors(device, build(), steps)):
            advice = "update its driver, or use device='cpu'"
            raise DeviceError(f"{device.adapter.label} computes {name} wrongly; {advice}", field="device")
        return b"\1"

    code = code_digest("ovenbird.backends.gpu", "ovenbird.backends.cpu.weights")
    disk.remember("kernels", cache_key(identity(device.adapter), device.subgroups, code, name), passed)


def _errors(device: Device, graph: g.Graph, steps: Sequence[int]) -> Iterable[float]:
    random = np.random.default_rng(0)
    limits = Limits(max(steps), 1, sum(steps))
    layout = CacheLayout.plan(graph.slots, context=limits.context, chunk=limits.tokens, memory=1 << 20)
    reference = ReferenceProgram(graph, layout, limits)
    errors = []
    start = 0
    with closing(GpuProgram(device, graph, layout, limits, [])) as program:
        for tokens in steps:
            batch = Batch([Span([0] * tokens, start, lone_tables(layout, start + tokens))])
            inputs = {"x": random.standard_normal((tokens, _COLUMNS), np.float32)}
            actual, expected = (each.run(batch, inputs)["y"] for each in (program, reference))
            errors.append(float(np.linalg.norm(actual - expected) / np.linalg.norm(expected)))
            start += tokens
    return errors


def _products(kind: TensorType) -> g.Graph:
    weight = random_tensor(kind, (70, _COLUMNS), np.random.default_rng(0), _SMALL_WEIGHT)
    return g.Graph({"y": g.mul_mat(g.weight(weight), g.input("x", (g.Axis.TOKENS, _COLUMNS)))})


def _attention() -> g.Graph:
    x = g.reshape(g.rms_norm(g.input("x", (g.Axis.TOKENS, _COLUMNS)), 1e-5), (g.Axis.TOKENS, -1, 32))
    frequencies = 1e4 ** -(np.arange(16) / 16)
    q, k = (g.rope(g.narrow(x, 1, *heads), g.positions(), frequencies, interleaved=False) for heads in ((0, 2), (2, 3)))
    return g.Graph({"y": g.attention(q, k, g.narrow(x, 1, 3, 4), scale=0.2, key="layer", causal=True)})
