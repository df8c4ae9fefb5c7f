"""Choosing how matrices are multiplied, by a short trial on the user's GPU."""

import json
import logging
import math
from collections.abc import Callable, Iterable
from typing import TypeVar

from ovenbird.backends.gpu.device import Device
from ovenbird.backends.gpu.kernels.matmul import MatVec, Product
from ovenbird.backends.gpu.kernels.rounding import ROUNDINGS, Arithmetic
from ovenbird.backends.gpu.kernels.tiles import RoundedMatmul, Tile, TiledMatmul
from ovenbird.backends.gpu.lowering.context import Tuning
from ovenbird.backends.gpu.timing import seconds_of
from ovenbird.backends.gpu.weights import STRIP, Layout, Part
from ovenbird.backends.gpu.wgsl.shader import FLOAT16
from ovenbird.backends.shared.buffers import ITEM, Buffer, dense_strides
from ovenbird.backends.shared.weights.blocks import RUN
from ovenbird.backends.shared.weights.quants import ENCODINGS
from ovenbird.base.disk_cache import DiskCache, cache_key

log = logging.getLogger(__name__)

T = TypeVar("T")

TILES = (Tile(64, 32), Tile(64, 64), Tile(128, 64))
_PROMPT_TOKENS = 256
_PROMPT_MATRIX = (4096, 1024)
_DECODING_MATRIX = (49152, 4096)  # 113 MB, so that little of it stays in a GPU's caches
_MARGINS = {"float32": 1.0, "float16": 1.1, "int8": 1.2}  # what rounds the activations must be clearly faster


def tune(device: Device, disk: DiskCache) -> Tuning:
    """The fastest, remembered for each adapter and driver. A software driver's times would mean nothing."""
    if device.adapter.kind == "software":
        return Tuning()
    key = cache_key(device.adapter.identity, "tuning")
    tile, prompts, decoding = json.loads(disk.remember("kernels", key, lambda: json.dumps(_trial(device)).encode()))
    return Tuning(Tile(*tile), prompts, decoding)


def arithmetics(device: Device) -> list[Arithmetic]:
    """wgpu imitates packed dot products where the hardware lacks them, and then they lose the trial."""
    return ["float32", "float16", "int8"] if FLOAT16 in device.features else ["float32", "int8"]


def _trial(device: Device) -> Tuning:
    choices = [(tile, arithmetic) for arithmetic in arithmetics(device) for tile in TILES]
    tile, prompts = _fastest(choices, lambda choice: _prompt_seconds(device, *choice) * _MARGINS[choice[1]])
    decoding = _fastest(arithmetics(device), lambda choice: _decoding_seconds(device, choice) * _MARGINS[choice])
    return Tuning(tile, prompts, decoding)


def _fastest(choices: Iterable[T], seconds: Callable[[T], float]) -> T:
    times = {choice: seconds(choice) for choice in choices}
    log.info("a trial on the GPU took, with margins: %s", times)
    return min(times, key=times.__getitem__)


def _prompt_seconds(device: Device, tile: Tile, arithmetic: Arithmetic) -> float:
    rows, columns = _PROMPT_MATRIX
    product = _product(device, _PROMPT_TOKENS, rows, columns)
    counts = range(_PROMPT_TOKENS + 1)
    if rounding := ROUNDINGS.get(arithmetic):
        vectors = _zeros(device, _PROMPT_TOKENS, columns // RUN * rounding.vectors * 4)
        factors = _zeros(device, _PROMPT_TOKENS, columns // RUN * 4)
        return seconds_of(device, RoundedMatmul(vectors, counts, product, tile, rounding=rounding, factors=factors))
    return seconds_of(device, TiledMatmul(_zeros(device, _PROMPT_TOKENS, columns), counts, product, tile))


def _decoding_seconds(device: Device, arithmetic: Arithmetic) -> float:
    rows, columns = _DECODING_MATRIX
    product = _product(device, 1, rows, columns)
    return seconds_of(device, MatVec(_zeros(device, 1, columns), range(2), (product,), arithmetic))


def _product(device: Device, tokens: int, rows: int, columns: int) -> Product:
    """With a Q4_K matrix. Its values do not matter, so all are zero."""
    layout = Layout(ENCODINGS["Q4_K"], columns)
    part = Part(layout, _zeros(device, 1, rows // STRIP, *layout.strip_shape), range(1), range(rows))
    return Product(part, _zeros(device, tokens, rows))


def _zeros(device: Device, *shape: int) -> Buffer:
    return Buffer(device.resident(ITEM * math.prod(shape)), shape, dense_strides(shape))
