"""Where values enter a graph."""

from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from ovenbird.base.errors import GraphError
from ovenbird.formats.tensor import Tensor, TensorType
from ovenbird.graph import ops
from ovenbird.graph.builder.checks import require
from ovenbird.graph.node import Axis, DType, Node, Shape


def weight(tensor: Tensor) -> Node:
    """A constant that keeps the encoding which it has in its file."""
    require(min(tensor.shape) > 0, f"{tensor.name} is empty")
    dtype = DType.I32 if tensor.type == TensorType.I32 else DType.F32
    return Node(ops.Weight(tensor), (), tensor.shape, dtype, tensor.name)


def constant(values: ArrayLike, encoding: str = "f32", name: str = "") -> Node:
    """A constant from an array, stored as `encoding`: "f32", "f16", "q8_0", "q4_0" and so on, or "i32" for indices."""
    try:
        return weight(Tensor.from_array(name, np.array(values), TensorType[encoding.upper()]))
    except (KeyError, ValueError) as error:
        raise GraphError(f"cannot store an array of shape {np.shape(values)} as {encoding!r}") from error


def input(key: str, shape: Shape, dtype: str = DType.F32, *, held: bool = False) -> Node:
    """An array given to each run under `key`. A `held` one keeps its value until a run gives another."""
    fixed = shape[1:] if shape and isinstance(shape[0], Axis) else shape
    require(shape and all(isinstance(n, int) and n > 0 for n in fixed), f"input {key!r} cannot have the shape {shape}")
    require(dtype in list(DType), f"input {key!r} must be float32 or int32, not {dtype}")
    return Node(ops.Input(key, held), (), tuple(shape), DType(dtype), key)


def tokens() -> Node:
    """The batch's token ids."""
    return Node(ops.BatchInput("tokens"), (), (Axis.TOKENS,), DType.I32, "tokens")


def positions() -> Node:
    """Each token's position in its own sequence."""
    return Node(ops.BatchInput("positions"), (), (Axis.TOKENS,), DType.I32, "positions")


def output_rows() -> Node:
    """The places on the token axis whose results are wanted."""
    return Node(ops.BatchInput("output_rows"), (), (Axis.OUTPUTS,), DType.I32, "output_rows")


def named(node: Node, name: str) -> Node:
    """`node` with a label for dumps. Use the result in its place."""
    return replace(node, name=name)
