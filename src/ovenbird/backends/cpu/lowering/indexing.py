"""Ops that pick values by index."""

import numpy as np

from ovenbird.backends.cpu.buffers import ITEM, Buffer
from ovenbird.backends.cpu.kernels.packing import GetRows
from ovenbird.backends.cpu.kernels.selection import Take, TopK
from ovenbird.backends.cpu.lowering.context import Lowering, extent_of
from ovenbird.backends.cpu.weights.blocks import FLOAT32
from ovenbird.backends.cpu.weights.store import encoding_of
from ovenbird.graph import Node, ops
from ovenbird.graph.node import Shape


def get_rows(lowering: Lowering, node: Node, op: ops.GetRows) -> Buffer:
    table, ids = node.inputs
    if not isinstance(table.op, ops.Weight):
        rows = lowering.rows(table, len(table.shape) - 1)
        count = lowering.capacity(extent_of(table.shape[:1]))
        return gather(lowering, rows, count, lowering.dense(ids), node.shape, len(ids.shape))
    # Straight from the mapped file, so that only the rows in use ever take memory.
    tensor, out = table.op.tensor, lowering.allocate(node.shape)
    stored = tensor.data.reshape(table.dim(0), -1)
    kernel = GetRows(extent_of(ids.shape), encoding_of(tensor), table.row_size)
    lowering.add(
        kernel, table=(Buffer.over(stored), stored.shape[1]), rows=len(stored), ids=lowering.dense(ids), out=out
    )
    return out


def gather(lowering: Lowering, rows: tuple[Buffer, int], count: int, ids: Buffer, shape: Shape, id_axes: int) -> Buffer:
    """The rows with the given ids, out of `count`. The first `id_axes` axes of the result's shape are the ids'."""
    out = lowering.allocate(shape)
    kernel = GetRows(extent_of(shape[:id_axes]), FLOAT32, out.strides[id_axes - 1])
    lowering.add(kernel, table=(rows[0], ITEM * rows[1]), rows=count, ids=ids, out=out)
    return out


def top_k(lowering: Lowering, node: Node, op: ops.TopK) -> Buffer:
    (x,), out = node.inputs, lowering.allocate(node.shape)
    lowering.add(TopK(extent_of(x.shape[:-1]), x.dim(-1), node.dim(-1)), x=lowering.rows(x), out=out)
    return out


def take(lowering: Lowering, node: Node, op: ops.Take) -> Buffer:
    (x, ids), out = node.inputs, lowering.allocate(node.shape)
    kernel = Take(extent_of(x.shape[:-1]), x.dim(-1), node.dim(-1))
    lowering.add(kernel, x=lowering.rows(x), ids=lowering.rows(ids), out=out)
    return out


def head_ids(lowering: Lowering, node: Node, op: ops.HeadIds) -> Buffer:
    rows = lowering.capacity(extent_of(node.shape[:1]))
    ids = Buffer.over(np.tile(np.arange(node.dim(1), dtype=np.int32), (rows, 1)))
    return ids.window(node.shape, ids.strides)
