"""The state of one graph's lowering to a GPU."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ovenbird.backends.gpu.cache import GpuCache
from ovenbird.backends.gpu.device import Resident
from ovenbird.backends.gpu.kernels.kernel import Kernel
from ovenbird.backends.gpu.kernels.rounding import Arithmetic
from ovenbird.backends.gpu.kernels.rows import Rows
from ovenbird.backends.gpu.kernels.tiles import Tile
from ovenbird.backends.gpu.weights import Layout, Part
from ovenbird.backends.program import Limits
from ovenbird.backends.shared.buffers import ITEM, Buffer, Extent, Storage, dense_strides, extent_of
from ovenbird.backends.shared.fusion import Chain, Fusion
from ovenbird.formats.tensor import Tensor
from ovenbird.graph import Axis, Graph, Node
from ovenbird.graph.node import Shape


class Tuning(NamedTuple):
    """How matrices are multiplied: the `tile` for many tokens, and the arithmetic for many and for few."""

    tile: Tile = Tile()
    prompts: Arithmetic = "float32"
    decoding: Arithmetic = "float32"


class LookUp(NamedTuple):
    """Rows of a table that stays in its file, such as the embeddings: the host reads them, and writes them to `out`.

    They go as floats, or if they have a `layout` as its units, for the device to decode.
    """

    table: Tensor
    ids: Buffer
    out: Buffer
    layout: Layout | None = None

    def read(self, ids: np.ndarray) -> np.ndarray:
        rows = self.table.take(ids.clip(0, self.table.shape[0] - 1))
        return self.layout.units_of(rows.data.reshape(ids.size, -1)) if self.layout else rows.to_array()


class Step(NamedTuple):
    """One thing for a plan to do. A profile shows its time under `label`."""

    label: str
    action: Kernel | LookUp


class Lowering(Fusion):
    """The steps so far, for batches with up to `output_rows` results."""

    def __init__(
        self,
        graph: Graph,
        limits: Limits,
        output_rows: int,
        tuning: Tuning,
        cache: GpuCache,
        matrices: Mapping[Tensor, Sequence[Part]],
        leaf: Callable[[Node], Buffer],
    ) -> None:
        super().__init__(graph, limits, leaf)
        self.output_rows = output_rows
        self.tuning = tuning
        self.cache = cache
        self.matrices = matrices
        self.setup: list[Step] = []
        self.steps: list[Step] = []

    def add(self, *actions: Kernel | LookUp) -> None:
        (self.setup if self._making_steady else self.steps).extend(Step(self._label, each) for each in actions)

    def add_fused(self, chain: Chain, out: Buffer, operands: list[Buffer]) -> None:
        self.add(Rows(chain, out, tuple(operands)))

    def allocate(self, shape: Shape, *, alone: bool = False) -> Buffer:
        """Unless it is `alone` or steady, the buffer shares its memory with others whose lives it does not overlap."""
        size = ITEM * self.capacity(extent_of(shape))
        return Buffer(Resident(size) if alone or self._making_steady else Storage(size), shape, dense_strides(shape))

    def capacity(self, extent: Extent) -> int:
        return extent.rows * self.output_rows if extent.axis is Axis.OUTPUTS else super().capacity(extent)
