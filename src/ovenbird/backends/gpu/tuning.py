"""Choosing the tile of prompts' matrix products, by a short trial on the user's GPU."""

import json
import logging
import math

from ovenbird.backends.gpu.device import Device, identity
from ovenbird.backends.gpu.kernels.matmul import Product
from ovenbird.backends.gpu.kernels.tiles import ROUNDED_RUN_WORDS, PackedMatmul, Tile, TiledMatmul
from ovenbird.backends.gpu.timing import seconds_of
from ovenbird.backends.gpu.weights import STRIP, Layout, Part
from ovenbird.backends.shared.buffers import ITEM, Buffer, dense_strides
from ovenbird.backends.shared.weights.blocks import RUN
from ovenbird.backends.shared.weights.quants import ENCODINGS
from ovenbird.base.disk_cache import DiskCache, cache_key

log = logging.getLogger(__name__)

TILES = tuple(Tile(*size, packed) for packed in (False, True) for size in ((64, 32), (64, 64), (128, 64)))
_TOKENS = 256
_ROWS = 4096
_COLUMNS = 1024
_PACKED_MARGIN = 1.2  # packed products round the activations, so they must be clearly faster


def choose_tile(device: Device, disk: DiskCache) -> Tile:
    """The fastest, remembered for each adapter and driver. A software driver's times would mean nothing."""
    if device.adapter.kind == "software":
        return Tile()

    def trial() -> bytes:
        with device.errors():
            times = {tile: _seconds(device, tile) for tile in TILES}
        log.info("the trial of tiles on %s took %s", device.adapter.label, times)
        return json.dumps(min(times, key=lambda tile: times[tile] * (_PACKED_MARGIN if tile.packed else 1))).encode()

    return Tile(*json.loads(disk.remember("kernels", cache_key(identity(device.adapter), "tile"), trial)))


def _seconds(device: Device, tile: Tile) -> float:
    """Those of a product with a Q4_K matrix. Its values do not matter, so all are zero."""

    def zeros(*shape: int) -> Buffer:
        return Buffer(device.resident(ITEM * math.prod(shape)), shape, dense_strides(shape))

    layout = Layout(ENCODINGS["Q4_K"], _COLUMNS)
    part = Part(layout, zeros(1, _ROWS // STRIP, *layout.strip_shape), range(1), range(_ROWS))
    x = zeros(_TOKENS, _COLUMNS // RUN * ROUNDED_RUN_WORDS if tile.packed else _COLUMNS)
    kernel = PackedMatmul if tile.packed else TiledMatmul
    return seconds_of(device, kernel(x, range(_TOKENS + 1), Product(part, zeros(_TOKENS, _ROWS), None), tile))
