"""On first use with each adapter and driver, kernels are checked against the reference backend."""

import logging
import os
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial

import numpy as np

from ovenbird import graph as g
from ovenbird.backends.batch import Batch, Span
from ovenbird.backends.cache import CacheLayout
from ovenbird.backends.gpu.device import Adapter, Device, identity, open_device
from ovenbird.backends.gpu.kernels.tiles import Tile
from ovenbird.backends.gpu.lowering.matmul import matrix_of
from ovenbird.backends.gpu.program import GpuProgram
from ovenbird.backends.gpu.tuning import choose_tile
from ovenbird.backends.program import Limits
from ovenbird.backends.reference.program import ReferenceProgram
from ovenbird.backends.shared.weights.samples import random_tensor
from ovenbird.backends.standalone import lone_tables
from ovenbird.base.disk_cache import DiskCache, cache_key
from ovenbird.base.errors import DeviceError
from ovenbird.formats.tensor import TensorType

log = logging.getLogger(__name__)

_COLUMNS = 512
_MATMUL_STEPS = (1, 5, 37)  # tokens: one for each form of the kernel
_ATTENTION_STEPS = (1, 260, 1)
_TOLERANCE = 0.002
_PACKED_TOLERANCE = 0.02
_SMALL_WEIGHT = 0.1  # a K type's scales are then subnormal, as in real models, and a driver must not flush them


def is_portable() -> bool:
    """Whether the user asks for the plainest kernels."""
    return os.environ.get("OVENBIRD_ISA") == "portable"


def sound_device(adapter: Adapter, graph: g.Graph, disk: DiskCache) -> tuple[Device, Tile]:
    """The open adapter and its tile: the fastest if the graph's kinds of kernel are right so, and else the plainest."""
    if not is_portable():
        try:
            device = open_device(adapter, subgroups=adapter.has_subgroups)
            return _checked(device, choose_tile(device, disk), graph, disk)
        except DeviceError as error:
            log.warning("trying plainer kernels, because with the fastest: %s", error)
    return _checked(open_device(adapter, subgroups=False), Tile(), graph, disk)


def _checked(device: Device, tile: Tile, graph: g.Graph, disk: DiskCache) -> tuple[Device, Tile]:
    """Only a success is remembered, as a failure may have a passing cause."""

    def check(name: str, build: Callable[[], g.Graph], steps: Sequence[int], tolerance: float) -> None:
        def passed() -> bytes:
            if not all(error <= tolerance for error in _errors(device, tile, build(), steps)):
                advice = "update its driver, or use device='cpu'"
                raise DeviceError(f"{device.adapter.label} computes {name} wrongly; {advice}", field="device")
            return b"\1"

        disk.remember("kernels", cache_key(identity(device.adapter), device.subgroups, tile, name), passed)

    for kind in sorted({tensor.type for tensor in map(matrix_of, graph.nodes) if tensor}):
        tolerance = _PACKED_TOLERANCE if tile.packed else _TOLERANCE
        check(f"{kind.name} products", partial(_products, kind), _MATMUL_STEPS, tolerance)
    check("norms and attention", _attention, _ATTENTION_STEPS, _TOLERANCE)
    return device, tile


def _errors(device: Device, tile: Tile, graph: g.Graph, steps: Sequence[int]) -> list[float]:
    random = np.random.default_rng(0)
    limits = Limits(max(steps), 1, sum(steps))
    layout = CacheLayout.plan(graph.slots, context=limits.context, chunk=limits.tokens, memory=1 << 20)
    reference = ReferenceProgram(graph, layout, limits)
    errors = []
    start = 0
    with closing(GpuProgram(device, tile, graph, layout, limits, [])) as program:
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
