"""A lossy pass: round matrices again, to the wide symmetric groups that an NPU's kernels are built for."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ovenbird.formats.tensor import Tensor, TensorType, row_bytes
from ovenbird.graph import Node, ops
from ovenbird.graph.rewrite import Pass

_BLOCK = 32
_PIECE_ROWS = 256
# The block type that holds the result, and the values in a group; None is a whole row.
_SCHEMES = {"q4_128": (TensorType.Q4_0, 128), "q4_row": (TensorType.Q4_0, None), "q8_row": (TensorType.Q8_0, None)}


@dataclass(frozen=True, eq=False)
class Regrouped(Tensor):
    """A tensor whose blocks repeat one scale over each `group` values. Any backend can read it as its plain type."""

    group: int = _BLOCK


def requantize(scheme: str) -> Pass:
    """Only the matrices of products change: norms, embeddings and routers' float32 weights stay exact."""
    return Pass(f"requantize to {scheme}", ops.MulMat, partial(_rule, *_SCHEMES[scheme]))


def _rule(kind: TensorType, group: int | None, node: Node, has_one_reader: object) -> Node | None:
    matrix, x = node.inputs
    if not isinstance(matrix.op, ops.Weight) or matrix.op.tensor.type == TensorType.F32 or matrix.dim(-1) % _BLOCK:
        return None
    tensor = matrix.op.tensor
    columns = matrix.dim(-1)
    group = group if group and columns % group == 0 else columns
    pieces = (tensor.slice_rows(row, row + _PIECE_ROWS).to_array() for row in range(0, tensor.rows, _PIECE_ROWS))
    data = np.concatenate([_encode(piece.reshape(-1, group), kind) for piece in pieces], axis=None)
    assert len(data) == tensor.rows * row_bytes(kind, columns)
    rounded = Regrouped(tensor.name, kind, tensor.shape, data, lambda: f"{tensor.digest} by {group}", group)
    return replace(node, inputs=(replace(matrix, op=ops.Weight(rounded)), x))


def _encode(groups: np.ndarray, kind: TensorType) -> np.ndarray:
    """Blocks of a float16 scale and 32 integers. The value of the greatest size takes the most negative integer."""
    low = -8 if kind == TensorType.Q4_0 else -128
    scales = (np.take_along_axis(groups, np.abs(groups).argmax(1, keepdims=True), 1) / low).astype("<f2")
    integers = np.rint(groups / np.where(scales, scales, np.inf)).clip(low, -low - 1).astype(np.int8)
    blocks = integers.reshape(-1, _BLOCK).view(np.uint8)
    if kind == TensorType.Q4_0:
        blocks = (blocks[:, :16] + 8) | (blocks[:, 16:] + 8) << 4
    return np.hstack([scales.repeat(groups.shape[1] // _BLOCK, axis=0).view(np.uint8), blocks])
