"""The ops that keep nothing between steps, in OpenVINO's ops."""

from collections.abc import Callable

import numpy as np

from ovenbird.backends.openvino import ports
from ovenbird.backends.openvino.api import (
    Value,
    floats,
    gather,
    integers,
    length,
    matmul,
    narrow,
    opset,
    ov,
    reshape,
    transpose,
)
from ovenbird.backends.openvino.translation import Translation
from ovenbird.backends.openvino.weights import Shifted
from ovenbird.backends.reference.stateless import window_indices
from ovenbird.graph import Axis, DType, Node, ops


def _round_f16(x: Value) -> Value:
    """The plugins drop a pair of casts, so round by hand: to a multiple of the spacing at the value's exponent."""
    size = opset.absolute(x)
    exponent = opset.floor(opset.log(opset.clamp(size, 1.5 * 2.0**-14, 1.5 * 2.0**15)) * floats(np.log2(np.e)))
    spacing = gather(floats(2.0 ** np.arange(-24, 6)), opset.convert(exponent + floats(14), "i32"))
    rounded = opset.round(x / spacing, "half_to_even") * spacing
    return opset.select(opset.less(size, floats(65520)), rounded, x * floats(np.inf))


_UNARY: dict[str, Callable[[Value], Value]] = {
    "silu": opset.swish,
    "gelu": lambda x: opset.gelu(x, "tanh"),
    "gelu_erf": lambda x: opset.gelu(x, "erf"),
    "relu": opset.relu,
    "sigmoid": opset.sigmoid,
    "tanh": opset.tanh,
    "softplus": opset.softplus,
    "exp": opset.exp,
    "abs": opset.absolute,
    "sqrt": opset.sqrt,
    "round_f16": _round_f16,
}
_BINARY = {"add": opset.add, "sub": opset.subtract, "mul": opset.multiply, "div": opset.divide}


def given(t: Translation, node: Node, op: ops.Input) -> Value:
    return t.parameter(ports.input_port(op.key), node.shape, "i32" if node.dtype == DType.I32 else "f32")


def batch_field(t: Translation, node: Node, op: ops.BatchInput) -> Value:
    return t.parameter(op.field, node.shape, "i32")


def unary(t: Translation, node: Node, op: ops.Unary, x: Value) -> Value:
    if t.device.half and op.function == "round_f16":
        return opset.convert(opset.convert(x, "f16"), "f32")
    return _UNARY[op.function](x)


def binary(t: Translation, node: Node, op: ops.Binary, a: Value, b: Value) -> Value:
    return _BINARY[op.function](a, b)


def scale(t: Translation, node: Node, op: ops.Scale, x: Value) -> Value:
    return x * floats(op.factor) + floats(op.bias) if op.bias else x * floats(op.factor)


def clamp(t: Translation, node: Node, op: ops.Clamp, x: Value) -> Value:
    largest = float(np.finfo(np.float32).max)
    return opset.clamp(x, max(op.low, -largest), min(op.high, largest))


def rms_norm(t: Translation, node: Node, op: ops.RmsNorm, x: Value) -> Value:
    """Spelt as the plugins' pattern for their fused kernel."""
    epsilon = floats(op.epsilon)
    if t.device.half and not t.device.fuses_norms:
        # The square of 256 overflows, so first shrink a row that has values above 1.
        shrink = floats(1) / opset.maximum(opset.reduce_max(opset.absolute(x), integers([-1]), True), floats(1))
        x = x * shrink
        epsilon = epsilon * shrink * shrink
    mean_square = opset.reduce_mean(opset.power(x, floats(2)), integers([-1]), True)
    return x * opset.power(opset.sqrt(mean_square + epsilon), floats(-1))


def norm(t: Translation, node: Node, op: ops.Norm, x: Value) -> Value:
    return opset.mvn(x, integers([-1]), True, op.epsilon, "inside_sqrt")


def soft_max(t: Translation, node: Node, op: ops.SoftMax, x: Value) -> Value:
    return opset.softmax(x, -1)


def sum_rows(t: Translation, node: Node, op: ops.SumRows, x: Value) -> Value:
    return opset.reduce_sum(x, integers([-1]), True)


def mul_mat(t: Translation, node: Node, op: ops.MulMat, matrix: Value | Shifted, x: Value) -> Value:
    shifts = None
    if isinstance(matrix, Shifted):
        matrix, shifts, group = matrix
    product = matmul(x, matrix, flip_b=True)
    if shifts is not None:  # a second product, far smaller, with the sum of each group of activations
        source = node.inputs[1]
        grouped = (*[0] * (len(source.shape) - 1), source.dim(-1) // group, group)
        sums = t.once((source, group), lambda: opset.reduce_sum(reshape(x, *grouped), integers([-1])))
        product += matmul(sums, shifts, flip_b=True)
    spare_rows = matrix.get_output_shape(0)[-2] - node.dim(-1)
    return narrow(product, -1, 0, node.dim(-1)) if spare_rows else product


def mul_mat_id(t: Translation, node: Node, op: ops.MulMatId, experts: Value, x: Value, ids: Value) -> Value:
    """The rows are sorted by expert for one grouped product, which reads only the experts that have rows."""
    count = node.inputs[0].dim(0)
    chosen = node.dim(1)

    def sort(keys: Value) -> Value:
        return opset.topk(keys, reshape(length(keys)), 0, "min", "value", "i32").output(1)

    def route() -> tuple[Value, Value, Value]:
        flat = reshape(ids, -1)
        earlier = opset.convert(opset.less_equal(flat, integers(np.arange(count)[:, None])), "i32")
        order = sort(flat)
        return order, sort(order), opset.reduce_sum(earlier, integers([1]))

    order, back, ends = t.once((node.inputs[2], count), route)
    sources = order if node.inputs[1].dim(1) == chosen else opset.divide(order, integers(chosen))
    rows = gather(reshape(x, -1, node.inputs[1].dim(2)), sources)
    return reshape(gather(ov.opset17.grouped_matmul(rows, experts, ends), back), -1, chosen, node.dim(2))


def im2col(t: Translation, node: Node, op: ops.Im2col, x: Value) -> Value:
    sweep = op.sweep
    rank = len(op.sweep.kernel)
    padding = integers([0, 0, *sweep.padding])
    x = opset.pad(x, padding, padding, "constant")
    for axis in reversed(range(rank)):  # each axis becomes two: the position, and the place in the kernel
        starts = np.arange(node.dim(1 + axis)) * sweep.stride[axis]
        x = gather(x, integers(starts[:, None] + np.arange(sweep.kernel[axis]) * sweep.dilation[axis]), 2 + axis)
    x = transpose(x, 0, *range(2, 2 + 2 * rank, 2), 1, *range(3, 2 + 2 * rank, 2))
    return reshape(x, *_lengths(node))


def conv(t: Translation, node: Node, op: ops.Conv, matrix: Value, x: Value, *bias: Value) -> Value:
    sweep = op.sweep
    rank = len(op.sweep.kernel)
    kernels = reshape(matrix, 0, -1, *sweep.kernel)
    out = opset.convolution(x, kernels, *map(list, (sweep.stride, sweep.padding, sweep.padding, sweep.dilation)))
    if bias:
        out += reshape(bias[0], 1, -1, *[1] * rank)
    return transpose(out, 0, *range(2, 2 + rank), 1)


def get_rows(t: Translation, node: Node, op: ops.GetRows, table: Value | Shifted, ids: Value) -> Value:
    if isinstance(table, Shifted):
        shifts = gather(gather(table.shifts, ids), integers(np.arange(node.dim(-1)) // table.group), -1)
        return gather(table.centred, ids) + shifts
    return gather(table, ids)


def top_k(t: Translation, node: Node, op: ops.TopK, x: Value) -> Value:
    best = opset.topk(x, integers(node.dim(-1)), len(node.shape) - 1, "max", "value", "i32", stable=True)
    return opset.convert(best.output(1), "i32")  # a node of one output, which the plugins drop


def take(t: Translation, node: Node, op: ops.Take, x: Value, ids: Value) -> Value:
    if len(node.inputs[1].shape) == 1:
        return gather(x, ids, -1)
    return opset.gather_elements(x, ids, len(node.shape) - 1)


def head_ids(t: Translation, node: Node, op: ops.HeadIds, x: Value) -> Value:
    return opset.broadcast(integers(range(node.dim(1))), opset.concat([length(x), integers([node.dim(1)])], 0))


def rope(t: Translation, node: Node, op: ops.Rope, x: Value, positions: Value) -> Value:
    rotation = t.rotations[node]
    if rotation.source:
        cos, sin = (t.parameter(port, (Axis.TOKENS, 1, node.dim(2))) for port in rotation.ports)
    else:
        by_value = gather(reshape(positions, 0, 1, -1), integers(rotation.axes), 2)
        angles = opset.convert(by_value, "f32") * floats(rotation.frequencies)
        cos = opset.cos(angles) * floats(rotation.cos_gain)
        sin = opset.sin(angles) * floats(rotation.sin_gain)
    return x * cos + gather(x, integers(rotation.partners), 2) * sin


def reshaped(t: Translation, node: Node, op: ops.Reshape, x: Value) -> Value:
    return reshape(x, *_lengths(node))


def permuted(t: Translation, node: Node, op: ops.Permute, x: Value) -> Value:
    return transpose(x, *op.axes)


def sliced(t: Translation, node: Node, op: ops.Slice, x: Value) -> Value:
    stop = op.start + node.dim(op.axis)
    if op.start and t.device.folds:  # bounds that differ between layers would become inputs, and the shape dynamic
        return gather(x, integers(range(op.start, stop)), op.axis)
    return narrow(x, op.axis, op.start, stop)


def view(t: Translation, node: Node, op: ops.View, x: Value) -> Value:
    return gather(reshape(x, -1), integers(window_indices(node, op.strides, op.offset)))


def concat(t: Translation, node: Node, op: ops.Concat, *parts: Value) -> Value:
    return opset.concat(list(parts), op.axis)


def write(t: Translation, node: Node, op: ops.Write, x: Value, values: Value) -> Value:
    places = integers(window_indices(node.inputs[1], op.strides, op.offset).ravel())
    return reshape(opset.scatter_update(reshape(x, -1), places, reshape(values, -1), integers(0)), *_lengths(node))


def _lengths(node: Node) -> list[int]:
    return [0 if isinstance(n, Axis) else n for n in node.shape]
