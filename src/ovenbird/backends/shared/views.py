"""Ops that need only strides and fused chains. A view costs nothing unless a reader needs its values dense."""

from collections.abc import Callable

import numpy as np

from ovenbird.backends.shared.buffers import Buffer, extent_of
from ovenbird.backends.shared.fusion import Fusion
from ovenbird.graph import Node, ops


def head_ids(lowering: Fusion, node: Node, op: ops.HeadIds) -> Buffer:
    rows = lowering.capacity(extent_of(node.shape[:1]))
    ids = Buffer.over(np.tile(np.arange(node.dim(1), dtype=np.int32), (rows, 1)))
    return ids.window(node.shape, ids.strides)


def reshape(lowering: Fusion, node: Node, op: ops.Reshape) -> Buffer:
    (x,) = node.inputs
    result = lowering.buffer(x).reshaped(node.shape) or lowering.dense(x).reshaped(node.shape)
    assert result
    return result


def permute(lowering: Fusion, node: Node, op: ops.Permute) -> Buffer:
    x = lowering.buffer(node.inputs[0])
    return x.window(node.shape, tuple(x.strides[axis] for axis in op.axes))


def narrow(lowering: Fusion, node: Node, op: ops.Slice) -> Buffer:
    x = lowering.buffer(node.inputs[0])
    return x.window(node.shape, x.strides, op.start * x.strides[op.axis])


def view(lowering: Fusion, node: Node, op: ops.View) -> Buffer:
    return lowering.dense(node.inputs[0]).window(node.shape, op.strides, op.offset)


def concat(lowering: Fusion, node: Node, op: ops.Concat) -> Buffer:
    out = lowering.allocate(node.shape)
    start = 0
    for part in node.inputs:
        lowering.evaluate(part, out.window(part.shape, out.strides, start * out.strides[op.axis]))
        start += part.dim(op.axis)
    return out


def write(lowering: Fusion, node: Node, op: ops.Write) -> Buffer:
    x, values = node.inputs
    out = lowering.evaluate(x, lowering.allocate(node.shape))
    lowering.evaluate(values, out.window(values.shape, op.strides, op.offset))
    return out


def sum_rows(lowering: Fusion, node: Node, op: ops.SumRows) -> Buffer:
    return lowering.evaluate(node.inputs[0], lowering.allocate(node.shape), "summed")


LOWERINGS: dict[type[ops.Op], Callable[..., Buffer]] = {
    ops.HeadIds: head_ids,
    ops.Reshape: reshape,
    ops.Permute: permute,
    ops.Slice: narrow,
    ops.View: view,
    ops.Concat: concat,
    ops.Write: write,
    ops.SumRows: sum_rows,
}
