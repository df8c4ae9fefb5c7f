"""Ops that pick values."""

from ovenbird.backends.gpu.kernels.indexing import GetRows, Take, TopK
from ovenbird.backends.gpu.lowering.context import LookUp, Lowering
from ovenbird.backends.shared.buffers import Buffer
from ovenbird.backends.shared.fusion import stored_table
from ovenbird.graph import Node, ops


def get_rows(lowering: Lowering, node: Node, op: ops.GetRows) -> Buffer:
    table, ids = node.inputs
    if tensor := stored_table(node):
        # The host's writes come before a whole submission, so no other step may use this memory.
        out = lowering.allocate(node.shape, alone=True)
        lowering.add(LookUp(tensor, lowering.buffer(ids), out))
        return out
    out = lowering.allocate(node.shape)
    lowering.add(GetRows(out, lowering.buffer(table), lowering.buffer(ids)))
    return out


def top_k(lowering: Lowering, node: Node, op: ops.TopK) -> Buffer:
    out = lowering.allocate(node.shape)
    lowering.add(TopK(out, lowering.buffer(*node.inputs)))
    return out


def take(lowering: Lowering, node: Node, op: ops.Take) -> Buffer:
    out = lowering.allocate(node.shape)
    lowering.add(Take(out, *map(lowering.buffer, node.inputs)))
    return out
