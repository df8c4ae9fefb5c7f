"""Lowering: from a graph, which says what to compute, to a list of kernel calls, which says how.

This file holds the steps so far. Where each node's values are, and which nodes are fused, is in `shared/fusion.py`.
"""

from collections.abc import Callable, Mapping

from ovenbird.backends.cpu.cache import CpuCache
from ovenbird.backends.cpu.isa.portable import Isa
from ovenbird.backends.cpu.kernels.fused_rows import FusedRows
from ovenbird.backends.cpu.kernels.kernel import Kernel
from ovenbird.backends.cpu.plan import Step
from ovenbird.backends.cpu.weight_store import PackedMatrix
from ovenbird.backends.program import Limits
from ovenbird.backends.shared.buffers import ITEM, Buffer, Storage, dense_strides, extent_of
from ovenbird.backends.shared.fusion import Chain, Fusion
from ovenbird.base.host import reserve
from ovenbird.formats.tensor import Tensor
from ovenbird.graph import Graph, Node
from ovenbird.graph.node import Shape


class Lowering(Fusion):
    """The state of one graph's lowering to cpu's kernels: the steps so far."""

    def __init__(
        self,
        graph: Graph,
        limits: Limits,
        cache: CpuCache,
        matrices: Mapping[Tensor, PackedMatrix],
        leaf: Callable[[Node], Buffer],
        isa: Isa,
    ) -> None:
        super().__init__(graph, limits, leaf)
        self.cache = cache
        self.matrices = matrices
        self.isa = isa
        self.setup: list[Step] = []
        self.steps: list[Step] = []

    def add(self, kernel: Kernel, /, **arguments: object) -> None:
        (self.setup if self._making_steady else self.steps).append(Step(self._label, kernel, **arguments))

    def allocate(self, shape: Shape) -> Buffer:
        size = ITEM * self.capacity(extent_of(shape))
        return Buffer(Storage(size, reserve(size) if self._making_steady else None), shape, dense_strides(shape))

    def add_fused(self, chain: Chain, out: Buffer, operands: list[Buffer]) -> None:
        self.add(FusedRows(**vars(chain)), out=out, operands=operands)
