"""Operator fusion: which nodes of a graph get a buffer, and which are computed inside the kernel that reads them.

An element-wise node or a row op with one reader is deferred. So a norm, its weight and the rounding after them become
one `Chain`, which is one pass over memory.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

from ovenbird.backends.program import Limits
from ovenbird.backends.shared.buffers import Buffer, Extent, extent_of, fixed_lengths
from ovenbird.backends.shared.weights.blocks import Quant
from ovenbird.backends.shared.weights.quants import encoding_of
from ovenbird.formats.tensor import Tensor
from ovenbird.graph import Axis, Graph, Node, ops
from ovenbird.graph.node import Shape

T = TypeVar("T")
FUSABLE = (ops.Unary, ops.Binary, ops.Scale, ops.Clamp, ops.RmsNorm, ops.Norm, ops.SoftMax)
_MAX_CHAIN_DEPTH = 8


@dataclass(frozen=True)
class Operand:
    """A leaf of an expression: the next of the kernel's operands. A stride of 0 broadcasts."""

    strides: tuple[int, ...]


@dataclass(frozen=True)
class Apply:
    """A node of an expression: an op and its inputs."""

    op: ops.Op
    inputs: tuple["Apply | Operand", ...]


Expression = Apply | Operand


@dataclass(frozen=True)
class Chain:
    """An expression to evaluate row by row, on operands that are given from left to right.

    `lengths` are those of every axis but the first, whose length `extent` counts in. The `target` is an `Operand` to
    store the result in, "summed" for the sum of each row, or a backend's own way to round it.
    """

    extent: Extent
    lengths: tuple[int, ...]
    expression: Expression
    target: Hashable

    @property
    def columns(self) -> int:
        return self.lengths[-1]


def constant_matrix(node: Node) -> Tensor | None:
    """The weight that a matmul takes packed, if it has one."""
    if not isinstance(node.op, ops.MulMat | ops.MulMatId | ops.Conv):
        return None
    matrix = node.inputs[0]
    if not isinstance(matrix.op, ops.Weight) or (isinstance(node.op, ops.MulMat) and len(matrix.shape) != 2):
        return None
    return None if isinstance(node.op, ops.Conv) and is_quantised(matrix.op.tensor) else matrix.op.tensor


def stored_table(node: Node) -> Tensor | None:
    """The weight that a look-up reads where it is stored, so that only the rows in use take memory.

    A table with a row for each expert is small and all in use, so it is loaded like a norm's weight.
    """
    if not isinstance(node.op, ops.GetRows):
        return None
    table, ids = node.inputs
    by_expert = isinstance(ids.view_origin.op, ops.TopK | ops.HeadIds)
    return table.op.tensor if isinstance(table.op, ops.Weight) and not by_expert else None


def is_quantised(tensor: Tensor | None) -> bool:
    return tensor is not None and isinstance(encoding_of(tensor), Quant)


class Fusion(ABC):
    """The state of one graph's lowering: each node's buffer, and which nodes are fused. A backend adds the steps.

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
    def add_fused(self, chain: Chain, out: Buffer, operands: list[Buffer]) -> None: ...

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

    def evaluate(self, source: Node | Buffer, target: Buffer, into: Hashable = None) -> Buffer:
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

        chain = Chain(extent_of(shape[:-1]), fixed_lengths(shape[1:]), expression(source), into or operand(target))
        self.add_fused(chain, target, operands)
        return target
