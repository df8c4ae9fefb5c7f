"""Matmuls and convolutions. Matmuls that share their input, such as Q, K and V, become one step."""

import math

from ovenbird.backends.cpu.kernels import convolution
from ovenbird.backends.cpu.kernels.activations import Rounding
from ovenbird.backends.cpu.kernels.fused_rows import FusedRows
from ovenbird.backends.cpu.kernels.matrices import GatherQuantised, MulMat, MulMatByExpert, Route
from ovenbird.backends.cpu.kernels.packing import Pack
from ovenbird.backends.cpu.kernels.quant_matmul import rounding_for
from ovenbird.backends.cpu.lowering.context import Lowering
from ovenbird.backends.cpu.lowering.indexing import gather
from ovenbird.backends.cpu.weight_store import PackedMatrix, Packing
from ovenbird.backends.shared.buffers import ITEM, Buffer, extent_of, fixed_lengths
from ovenbird.backends.shared.fusion import Apply, Operand, constant_matrix
from ovenbird.backends.shared.weights.blocks import FLOAT32, Quant
from ovenbird.backends.shared.weights.quants import encoding_of
from ovenbird.graph import Node, ops
from ovenbird.graph.node import Shape


def mul_mat(lowering: Lowering, node: Node, op: ops.MulMat) -> Buffer:
    matrix, x = node.inputs
    if len(matrix.shape) == 3:
        return _mul_stack(lowering, node)
    rounding = _rounding(lowering, node)
    rows = (_quantise(lowering, x, rounding), 0) if rounding else lowering.rows(x)
    matrices = _sibling_matrices(lowering, node)
    lowering.add(MulMat(extent_of(x.shape[:-1]), rounding, len(matrices)), x=rows, matrices=matrices)
    return lowering.buffers[node]


def mul_mat_id(lowering: Lowering, node: Node, op: ops.MulMatId) -> Buffer:
    """Sort the rows by expert, multiply each group by its matrix, and put the results back in order."""
    experts, x, ids = node.inputs
    extent = extent_of(ids.shape)
    rounding = _rounding(lowering, node)
    pairs = lowering.capacity(extent)

    def route() -> dict[str, Buffer]:
        tables = {name: lowering.allocate(ids.shape) for name in ("pair_at", "token_at")}
        tables["groups"] = lowering.allocate((1 + 3 * pairs,))
        with lowering.making(node, label="route"):
            lowering.add(Route(extent, experts.dim(0)), ids=lowering.dense(ids), chosen=ids.dim(1), **tables)
        return tables

    pair_at, token_at, groups = lowering.once((ids, experts.dim(0), lowering.is_steady(node)), route).values()
    order = pair_at if x.dim(1) > 1 else token_at
    with lowering.making(node, label="route"):
        if rounding:
            sorted_x = _room_for_quantised(lowering, (*ids.shape, x.dim(2)), rounding)
            kernel = GatherQuantised(extent, extent_of(x.shape[:-1]), rounding, x.dim(2))
            lowering.add(kernel, x=_quantise(lowering, x, rounding), ids=order, out=sorted_x)
        else:
            sorted_x = gather(lowering, lowering.rows(x), pairs, order, (*ids.shape, x.dim(2)), 2)
    matrices = _sibling_matrices(lowering, node)
    rows = (sorted_x, x.dim(2))
    lowering.add(
        MulMatByExpert(extent, rounding, len(matrices)), x=rows, groups=groups, pair_at=pair_at, matrices=matrices
    )
    return lowering.buffers[node]


def conv(lowering: Lowering, node: Node, op: ops.Conv) -> Buffer:
    _, x, *bias = node.inputs
    packed = _packed(lowering, node)
    out = _result(lowering, node, packed[0])
    kernel = convolution.Convolve(_patches(lowering, x, op.sweep))
    lowering.add(kernel, x=lowering.buffer(x), matrix=_matrix(packed, out))
    if bias:
        rows = Operand((out.strides[-2], 1))
        total = Apply(ops.Binary("add"), (rows, Operand((0, 1))))
        add_bias = FusedRows(extent_of(node.shape[:-1]), (node.dim(-1),), total, rows)
        lowering.add(add_bias, out=out, operands=[out, lowering.dense(*bias)])
    return out


def im2col(lowering: Lowering, node: Node, op: ops.Im2col) -> Buffer:
    (x,) = node.inputs
    out = lowering.allocate(node.shape)
    lowering.add(convolution.Im2col(_patches(lowering, x, op.sweep)), x=lowering.buffer(x), out=out)
    return out


def _patches(lowering: Lowering, x: Node, sweep: ops.Sweep) -> convolution.Patches:
    return convolution.Patches(sweep, fixed_lengths(x.shape), lowering.buffer(x).strides)


def _mul_stack(lowering: Lowering, node: Node) -> Buffer:
    stack, x = node.inputs
    packing = Packing(FLOAT32, stack.dim(1), stack.dim(2), lowering.isa.lanes)
    (rows, stride) = lowering.rows(x)
    out = _result(lowering, node, packing)
    for index in range(stack.dim(0)):
        packed = _pack_values(lowering, stack, packing, index)
        x_part, out_part = (part.window(part.shape, part.strides, index * part.strides[0]) for part in (rows, out))
        lowering.add(MulMat(extent_of(x.shape[1:2]), None, 1), x=(x_part, stride), matrices=[_matrix(packed, out_part)])
    return out


def _siblings(lowering: Lowering, node: Node) -> list[Node]:
    """The matmuls that can run in the same step as `node`, itself included."""

    def kind(matmul: Node) -> object:
        tensor = constant_matrix(matmul)
        return (matmul.op, matmul.inputs[1:], tensor.shape[:-2], _rounding(lowering, matmul)) if tensor else matmul

    return [reader for reader in dict.fromkeys(lowering.graph.readers[node.inputs[1]]) if kind(reader) == kind(node)]


def _sibling_matrices(lowering: Lowering, node: Node) -> list[dict[str, object]]:
    """The `Matrix` arguments of a step. Each sibling gets the buffer for its result."""
    matrices = []
    for sibling in _siblings(lowering, node):
        packed = _packed(lowering, sibling)
        lowering.buffers[sibling] = _result(lowering, sibling, packed[0])
        matrices.append(_matrix(packed, lowering.buffers[sibling]))
    return matrices


def _rounding(lowering: Lowering, matmul: Node) -> Rounding | None:
    """How a matmul wants its activations quantised, if it does."""
    tensor = constant_matrix(matmul)
    encoding = encoding_of(tensor) if tensor else None
    return rounding_for(encoding, lowering.isa) if isinstance(encoding, Quant) else None


def _quantise(lowering: Lowering, x: Node, rounding: Rounding) -> Buffer:
    with lowering.making(x, label=f"{x.op.name}, quantised"):
        return lowering.evaluate(x, _room_for_quantised(lowering, x.shape, rounding), rounding)


def _room_for_quantised(lowering: Lowering, shape: Shape, rounding: Rounding) -> Buffer:
    size = rounding.size(lowering.capacity(extent_of(shape[:-1])), fixed_lengths(shape)[-1])
    return lowering.allocate((size // ITEM,))


def _packed(lowering: Lowering, matmul: Node) -> PackedMatrix:
    if tensor := constant_matrix(matmul):
        return lowering.matrices[tensor]
    matrix = matmul.inputs[0]
    return _pack_values(lowering, matrix, Packing(FLOAT32, matrix.dim(0), matrix.dim(1), lowering.isa.lanes), 0)


def _pack_values(lowering: Lowering, source: Node, packing: Packing, index: int) -> PackedMatrix:
    """A matrix that the graph computes, or one of a stack of them, is packed by a step of its own."""
    rows, stride = lowering.rows(source)
    with lowering.making(source, label="pack"):
        target = lowering.allocate((math.ceil(packing.size / ITEM),))
        first = rows.window(rows.shape, rows.strides, index * packing.rows * stride)
        lowering.add(
            Pack(FLOAT32),
            source=(first, ITEM * stride),
            rows=packing.rows,
            blocks=packing.blocks,
            planes=(target, packing.plane_stride),
        )
    return packing, target


def _result(lowering: Lowering, matmul: Node, packing: Packing) -> Buffer:
    """Rows have room for whole strips."""
    padded = lowering.allocate((*matmul.shape[:-1], packing.strips * packing.strip_rows))
    return padded.window(matmul.shape, padded.strides)


def _matrix(packed: PackedMatrix, out: Buffer) -> dict[str, object]:
    """A `kernels.matrices.Matrix` argument."""
    packing, memory = packed
    return {
        "routine": packing.routine,
        "planes": (memory, packing.plane_stride),
        "panel_bytes": packing.panel_bytes,
        "blocks": packing.blocks,
        "strips": packing.strips,
        "out": (out, packing.strips * packing.strip_rows),
    }
