"""Ops that pick or rearrange values. Views cost nothing unless a reader needs its values dense."""

import math

import numpy as np

from ovenbird.backends.cpu.buffers import ITEM, Buffer
from ovenbird.backends.cpu.kernels.packing import GetRows
from ovenbird.backends.cpu.kernels.reading import ReadRows, source_of
from ovenbird.backends.cpu.kernels.selection import Take, TopK
from ovenbird.backends.cpu.lowering.context import Lowering, extent_of
from ovenbird.backends.cpu.weight_store import encoding_of
from ovenbird.backends.cpu.weights.blocks import FLOAT32
from ovenbird.formats.open_file import FileRange
from ovenbird.formats.tensor import Tensor
from ovenbird.graph import Node, ops
from ovenbird.graph.node import Shape


def get_rows(lowering: Lowering, node: Node, op: ops.GetRows) -> Buffer:
    table, ids = node.inputs
    if (tensor := stored_table(node)) is None:
        rows = lowering.rows(table, len(table.shape) - 1)
        count = lowering.capacity(extent_of(table.shape[:1]))
        return gather(lowering, rows, count, lowering.dense(ids), node.shape, len(ids.shape))
    extent = extent_of(ids.shape)
    count = table.dim(0)
    row_bytes = tensor.nbytes // count
    chosen = lowering.dense(ids)
    if isinstance(tensor.stored, FileRange):
        most = lowering.capacity(extent)
        stored = lowering.allocate((math.ceil(most * row_bytes / ITEM),))
        read = ReadRows(extent, table.row_size)
        source = source_of(tensor.stored)
        lowering.add(read, source=source, rows=count, row_bytes=row_bytes, ids=chosen, out=(stored, row_bytes))
        count = most
        chosen = Buffer.over(np.arange(most, dtype=np.int32))
    else:
        stored = Buffer.over(tensor.stored)
    out = lowering.allocate(node.shape)
    kernel = GetRows(extent, encoding_of(tensor), table.row_size)
    lowering.add(kernel, table=(stored, row_bytes), rows=count, ids=chosen, out=out)
    return out


def stored_table(node: Node) -> Tensor | None:
    """The weight that a look-up reads where it is stored, so that only the rows in use take memory.

    A table with a row for each expert is small and all in use, so it is loaded like a norm's weight.
    """
    if not isinstance(node.op, ops.GetRows):
        return None
    table, ids = node.inputs
    by_expert = isinstance(ids.view_origin.op, ops.TopK)
    return table.op.tensor if isinstance(table.op, ops.Weight) and not by_expert else None


def gather(lowering: Lowering, rows: tuple[Buffer, int], count: int, ids: Buffer, shape: Shape, id_axes: int) -> Buffer:
    """The rows with the given ids, out of `count`. The first `id_axes` axes of the result's shape are the ids'."""
    out = lowering.allocate(shape)
    kernel = GetRows(extent_of(shape[:id_axes]), FLOAT32, out.strides[id_axes - 1])
    lowering.add(kernel, table=(rows[0], ITEM * rows[1]), rows=count, ids=ids, out=out)
    return out


def top_k(lowering: Lowering, node: Node, op: ops.TopK) -> Buffer:
    (x,) = node.inputs
    out = lowering.allocate(node.shape)
    lowering.add(TopK(extent_of(x.shape[:-1]), x.dim(-1), node.dim(-1)), x=lowering.rows(x), out=out)
    return out


def take(lowering: Lowering, node: Node, op: ops.Take) -> Buffer:
    x, ids = node.inputs
    out = lowering.allocate(node.shape)
    kernel = Take(extent_of(x.shape[:-1]), x.dim(-1), node.dim(-1))
    lowering.add(kernel, x=lowering.rows(x), ids=lowering.rows(ids), out=out)
    return out


def head_ids(lowering: Lowering, node: Node, op: ops.HeadIds) -> Buffer:
    rows = lowering.capacity(extent_of(node.shape[:1]))
    ids = Buffer.over(np.tile(np.arange(node.dim(1), dtype=np.int32), (rows, 1)))
    return ids.window(node.shape, ids.strides)


def reshape(lowering: Lowering, node: Node, op: ops.Reshape) -> Buffer:
    (x,) = node.inputs
    result = lowering.buffer(x).reshaped(node.shape) or lowering.dense(x).reshaped(node.shape)
    assert result
    return result


def permute(lowering: Lowering, node: Node, op: ops.Permute) -> Buffer:
    x = lowering.buffer(node.inputs[0])
    return x.window(node.shape, tuple(x.strides[axis] for axis in op.axes))


def narrow(lowering: Lowering, node: Node, op: ops.Slice) -> Buffer:
    x = lowering.buffer(node.inputs[0])
    return x.window(node.shape, x.strides, op.start * x.strides[op.axis])


def view(lowering: Lowering, node: Node, op: ops.View) -> Buffer:
    return lowering.dense(node.inputs[0]).window(node.shape, op.strides, op.offset)


def concat(lowering: Lowering, node: Node, op: ops.Concat) -> Buffer:
    out = lowering.allocate(node.shape)
    start = 0
    for part in node.inputs:
        lowering.evaluate(part, out.window(part.shape, out.strides, start * out.strides[op.axis]))
        start += part.dim(op.axis)
    return out


def write(lowering: Lowering, node: Node, op: ops.Write) -> Buffer:
    x, values = node.inputs
    out = lowering.evaluate(x, lowering.allocate(node.shape))
    lowering.evaluate(values, out.window(values.shape, op.strides, op.offset))
    return out


def sum_rows(lowering: Lowering, node: Node, op: ops.SumRows) -> Buffer:
    return lowering.evaluate(node.inputs[0], lowering.allocate(node.shape), "summed")
