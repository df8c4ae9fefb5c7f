"""Lowering: from a graph, which says what to compute, to a list of kernel calls, which says how.

This file holds the state of one graph's lowering: where each node's values are, and the steps so far. It also does
operator fusion. An element-wise node is deferred, and computed inside the kernel that reads it, so that a norm, its
weight and the quantisation after them are one pass over memory.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal, TypeVar

from ovenbird.backends.cpu.buffers import ITEM, Buffer, Storage, dense_strides, fixed_lengths
from ovenbird.backends.cpu.cache import CpuCache
from ovenbird.backends.cpu.isa.portable import Isa
from ovenbird.backends.cpu.kernels.activations import Rounding
from ovenbird.backends.cpu.kernels.fused_rows import FUSABLE, Apply, Expression, FusedRows, Operand
from ovenbird.backends.cpu.kernels.kernel import Extent, Kernel
from ovenbird.backends.cpu.plan import Step
from ovenbird.backends.cpu.weight_store import PackedMatrix, encoding_of
from ovenbird.backends.cpu.weights.blocks import Quant
from ovenbird.backends.program import Limits
from ovenbird.base.host import reserve
from ovenbird.formats.tensor import Tensor
from ovenbird.graph import Axis, Graph, Node, ops
from ovenbird.graph.node import Shape

T = TypeVar("T")
_MAX_CHAIN_DEPTH = 8


def extent_of(shape: Shape) -> Extent:
    """The number of rows that the given leading axes span."""
    return Extent(shape[0] if shape and isinstance(shape[0], Axis) else None, math.prod(fixed_lengths(shape)))


def constant_matrix(node: Node) -> Tensor | None:
    """The weight that a matmul takes packed, if it has one."""
    if not isinstance(node.op, ops.MulMat | ops.MulMatId | ops.Conv):
        return None
    matrix = node.inputs[0]
    if not isinstance(matrix.op, ops.Weight) or (isinstance(node.op, ops.MulMat) and len(matrix.shape) != 2):
        return None
    return None if isinstance(node.op, ops.Conv) and is_quantised(matrix.op.tensor) else matrix.op.tensor


def is_quantised(tensor: Tensor | None) -> bool:
    return tensor is not None and isinstance(encoding_of(tensor), Quant)


class Fusion(ABC):
    """The part of a graph's lowering that cpu and gpu share: each node's buffer, and which nodes are fused.

    What depends only on weights and held inputs is steady: `setup` computes it when they change, not every run.
    """

    def __init__(self, graph: Graph, limits: Limits, leaf: Callable[[Node], Buffer]) -> None:
        self.graph = graph
        self.limits = limits
        self.buffers: dict[Node, Buffer] = {}
        self._leaf = leaf
        self._shared: dict[Hashable, Any] = {}
        self._chain_depths: dict[Node, int] = {}
        self._steady: set[Node] = set()
        for node in graph.nodes:
            fixed = isinstance(node.op, ops.Weight) or getattr(node.op, "held", bool(node.inputs))
            if fixed and not node.dynamic_axis and self._steady.issuperset(node.inputs):
                self._steady.add(node)
        self._label = ""
        self._making_steady = False

    @contextmanager
    def making(self, *nodes: Node, label: str = "") -> Iterator[None]:
        """Steps and buffers made inside the block serve to compute values from `nodes`, and are steady if they are."""
        before = self._label, self._making_steady
        self._label = label or nodes[0].op.name
        self._making_steady = self._steady.issuperset(nodes)
        yield
        self._label, self._making_steady = before

    def is_steady(self, node: Node) -> bool:
        return node in self._steady

    @abstractmethod
    def add_fused(self, rows: FusedRows, out: Buffer, operands: list[Buffer]) -> None: ...

    @abstractmethod
    def allocate(self, shape: Shape) -> Buffer: ...

    def capacity(self, extent: Extent) -> int:
        return extent.rows * (self.limits.tokens if extent.axis else 1)

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """Work that several nodes need, such as a quantised input."""
        if key not in self._shared:
            self._shared[key] = make()
        return self._shared[key]

    def defer(self, node: Node) -> bool:
        """Leave a node to be computed inside the kernel that reads it, if there is just one."""
        if not isinstance(node.op, FUSABLE) or node in self._steady or node in self.graph.outputs.values():
            return False
        readers = self.graph.readers[node]
        quantised_only = all(isinstance(r.op, ops.MulMat) and is_quantised(constant_matrix(r)) for r in readers)
        depth = 1 + max(self._chain_depths.get(source, 0) for source in node.inputs)
        if depth < _MAX_CHAIN_DEPTH and (len(readers) == 1 or quantised_only):
            self._chain_depths[node] = depth
        return node in self._chain_depths

    def buffer(self, node: Node) -> Buffer:
        """Where the node's values are, computing them now if that was deferred."""
        if node not in self.buffers:
            if node.inputs:
                with self.making(node):
                    self.buffers[node] = self.evaluate(node, self.allocate(node.shape))
            else:
                self.buffers[node] = self._leaf(node)
        return self.buffers[node]

    def rows(self, node: Node, inner_axes: int = 1) -> tuple[Buffer, int]:
        """The node as evenly spaced rows of its last `inner_axes` axes, and their stride."""
        if (stride := self.buffer(node).row_stride(inner_axes)) is not None:
            return self.buffer(node), stride
        return self.dense(node), math.prod(fixed_lengths(node.shape[len(node.shape) - inner_axes :]))

    def dense(self, node: Node) -> Buffer:
        if self.buffer(node).row_stride(len(node.shape)) is not None:
            return self.buffer(node)
        with self.making(node, label="copy"):
            return self.once(("dense", node), lambda: self.evaluate(node, self.allocate(node.shape)))

    def evaluate(
        self, source: Node | Buffer, target: Buffer, into: Rounding | Literal["summed", None] = None
    ) -> Buffer:
        """Add the step that writes a node's values, or a buffer's, to `target`."""
        # The kernel takes rows: a dynamic vector is many rows of one value, and a fixed tensor gets a first axis.
        before, after = (0, len(source.shape) == 1) if isinstance(source.shape[0], Axis) else (1, 0)
        shape = (1,) * before + source.shape + (1,) * after
        operands: list[Buffer] = []

        def operand(buffer: Buffer) -> Operand:
            return Operand((0,) * before + buffer.broadcast(source.shape) + (0,) * after)

        def expression(part: Node | Buffer) -> Expression:
            if isinstance(part, Node) and part.inputs and part not in self.buffers and part.shape == source.shape:
                return Apply(part.op, tuple(map(expression, part.inputs)))
            operands.append(self.buffer(part) if isinstance(part, Node) else part)
            return operand(operands[-1])

        kernel = FusedRows(extent_of(shape[:-1]), fixed_lengths(shape[1:]), expression(source), into or operand(target))
        self.add_fused(kernel, target, operands)
        return target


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

    def add_fused(self, rows: FusedRows, out: Buffer, operands: list[Buffer]) -> None:
        self.add(rows, out=out, operands=operands)
