"""The one node class, and the shapes and types that it is described with."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from enum import Enum, StrEnum

from ovenbird.base.errors import GraphError
from ovenbird.graph.ops import Op


class Axis(Enum):
    """A length that is known only when a batch runs. It is always a tensor's first axis."""

    TOKENS = "tokens"
    OUTPUTS = "outputs"

    def __repr__(self) -> str:
        return self.value


class DType(StrEnum):
    """The type of a node's values, by NumPy's name. A quantised weight's values are float32."""

    F32 = "float32"
    I32 = "int32"


Shape = tuple[int | Axis, ...]

_current_layer: ContextVar[int | None] = ContextVar("layer", default=None)


@contextmanager
def in_layer(index: int | None) -> Iterator[None]:
    """Mark the nodes made inside the block as part of one layer, the unit of `offload_layers`."""
    token = _current_layer.set(index)
    try:
        yield
    finally:
        _current_layer.reset(token)


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """An immutable tensor: `op` applied to `inputs`. Shapes are in NumPy's order, and `name` only labels dumps."""

    op: Op
    inputs: tuple["Node", ...]
    shape: Shape
    dtype: DType = DType.F32
    name: str = ""
    layer: int | None = field(default_factory=_current_layer.get)

    def __repr__(self) -> str:
        return f"{self.name or self.op.name}{list(self.shape)}"

    @property
    def dynamic_axis(self) -> Axis | None:
        return self.shape[0] if isinstance(self.shape[0], Axis) else None

    @property
    def row_size(self) -> int:
        """The number of values under one index of the first axis."""
        return math.prod(self.dim(axis) for axis in range(1, len(self.shape)))

    @property
    def view_origin(self) -> "Node":
        """The nearest node that computes or holds the values which this one only rearranges."""
        node = self
        while node.op.is_view:
            node = node.inputs[0]
        return node

    def dim(self, axis: int) -> int:
        """The length of an axis that is not dynamic."""
        length = self.shape[axis]
        if isinstance(length, Axis):
            raise GraphError(f"axis {axis} of {self} must have a fixed length")
        return length
