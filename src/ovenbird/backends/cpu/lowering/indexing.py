"""Ops that pick values."""

import math

import numpy as np

from ovenbird.backends.cpu.kernels.packing import GetRows
from ovenbird.backends.cpu.kernels.reading import ReadRows, source_of
from ovenbird.backends.cpu.kernels.selection import Take, TopK
from ovenbird.backends.cpu.lowering.context import Lowering
from ovenbird.backends.shared.buffers import ITEM, Buffer, extent_of
from ovenbird.backends.shared.fusion import stored_table
from ovenbird.backends.shared.weights.blocks import FLOAT32
from ovenbird.backends.shared.weights.quants import encoding_of
from ovenbird.formats.open_file import FileRange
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
    id_rows = lowering.rows(ids) if len(ids.shape) > 1 else (lowering.dense(ids), 0)
    lowering.add(kernel, x=lowering.rows(x), ids=id_rows, out=out)
    return out
