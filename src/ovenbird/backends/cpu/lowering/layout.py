"""Ops that rearrange values. Views cost nothing unless a reader needs its values dense."""

from ovenbird.backends.cpu.buffers import Buffer
from ovenbird.backends.cpu.lowering.context import Lowering
from ovenbird.graph import Node, ops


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
    out, start = lowering.allocate(node.shape), 0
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
