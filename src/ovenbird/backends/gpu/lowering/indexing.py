"""Ops that pick values."""

from ovenbird.backends.gpu.kernels.indexing import DecodeRows, GetRows, Take, TopK
from ovenbird.backends.gpu.lowering.context import LookUp, Lowering
from ovenbird.backends.gpu.weights import Layout
from ovenbird.backends.shared.buffers import Buffer, dense_strides
from ovenbird.backends.shared.fusion import is_quantised, stored_table
from ovenbird.backends.shared.weights.quants import encoding_of
from ovenbird.formats.tensor import Tensor
from ovenbird.graph import Node, ops


def get_rows(lowering: Lowering, node: Node, op: ops.GetRows) -> Buffer:
    table, ids = node.inputs
    if tensor := stored_table(node):
        return _look_up(lowering, node, tensor)
    out = lowering.allocate(node.shape)
    lowering.add(GetRows(out, lowering.buffer(table), lowering.buffer(ids)))
    return out


def _look_up(lowering: Lowering, node: Node, table: Tensor) -> Buffer:
    """The host's writes come before a whole submission, so no other step may use the memory that they go to."""
    ids = node.inputs[1]
    if not is_quantised(table):
        out = lowering.allocate(node.shape, alone=True)
        lowering.add(LookUp(table, lowering.buffer(ids), out))
        return out
    layout = Layout(encoding_of(table), node.inputs[0].row_size)
    units = lowering.allocate((*ids.shape, layout.units, layout.vectors, layout.lanes), alone=True)
    rows = lowering.allocate((*ids.shape, layout.columns))
    lowering.add(LookUp(table, lowering.buffer(ids), units, layout), DecodeRows(layout, units, rows))
    return rows.window(node.shape, dense_strides(node.shape))


def top_k(lowering: Lowering, node: Node, op: ops.TopK) -> Buffer:
    out = lowering.allocate(node.shape)
    lowering.add(TopK(out, lowering.buffer(*node.inputs)))
    return out


def take(lowering: Lowering, node: Node, op: ops.Take) -> Buffer:
    out = lowering.allocate(node.shape)
    lowering.add(Take(out, *map(lowering.buffer, node.inputs)))
    return out
