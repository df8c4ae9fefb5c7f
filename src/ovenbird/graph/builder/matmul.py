"""Matrix products and convolutions."""

import math
from collections.abc import Sequence

from ovenbird.graph import ops
from ovenbird.graph.builder.checks import require, require_floats, require_ids
from ovenbird.graph.node import DType, Node, Shape

PerAxis = int | Sequence[int]


def mul_mat(matrix: Node, x: Node) -> Node:
    """[out, in] by [..., in] gives [..., out]. A stack [n, out, in] by [n, rows, in] gives [n, rows, out]."""
    require_floats("mul_mat", matrix, x)
    stacked = len(matrix.shape) == len(x.shape) == 3 and matrix.shape[0] == x.shape[0]
    fits = (stacked or len(matrix.shape) == 2) and not matrix.dynamic_axis and matrix.shape[-1] == x.shape[-1]
    require(fits, "mul_mat needs [out, in] and [..., in]", matrix, x)
    return Node(ops.MulMat(), (matrix, x), (*x.shape[:-1], matrix.shape[-2]))


def mul_mat_id(experts: Node, x: Node, ids: Node) -> Node:
    """Row j of token t by the matrix `experts[ids[t, j]]`. Where `x` has one row per token, all its experts share it.

    Weights [experts, out, in], x [tokens, chosen or 1, in] and ids [tokens, chosen] give [tokens, chosen, out].
    """
    require_floats("mul_mat_id", experts, x)
    require_ids("mul_mat_id", ids)
    require(isinstance(experts.op, ops.Weight), "mul_mat_id needs constant experts", experts)
    ranks = len(experts.shape) == len(x.shape) == 3 and len(ids.shape) == 2
    fits = ranks and x.shape[0] == ids.shape[0] and x.shape[1] in (1, ids.shape[1]) and x.shape[2] == experts.shape[2]
    require(fits, "mul_mat_id needs [experts, out, in], [tokens, chosen, in] and [tokens, chosen]", experts, x, ids)
    return Node(ops.MulMatId(), (experts, x, ids), (*ids.shape, experts.shape[1]))


def mul_mat_heads(stack: Node, x: Node) -> Node:
    """Each head by a matrix of its own: weights [heads, out, in] by [tokens, heads, in] give [tokens, heads, out]."""
    require(len(x.shape) == 3 and stack.shape[0] == x.shape[1], "mul_mat_heads needs a matrix per head", stack, x)
    return mul_mat_id(stack, x, Node(ops.HeadIds(), (x,), x.shape[:2], DType.I32))


def im2col(x: Node, kernel: Sequence[int], stride: PerAxis = 1, padding: PerAxis = 0, dilation: PerAxis = 1) -> Node:
    """The patches of [batch, channels, *space], in 1-D or 2-D, as [batch, *positions, channels * kernel values]."""
    sweep, shape = _sweep(x, kernel, stride, padding, dilation)
    return Node(ops.Im2col(sweep), (x,), (*shape, x.dim(1) * math.prod(kernel)))


def conv(matrix: Node, x: Node, sweep: ops.Sweep, bias: Node | None = None) -> Node:
    """`mul_mat(matrix, im2col(x)) + bias` as one op. The convolution pass makes it."""
    patches = im2col(x, sweep.kernel, sweep.stride, sweep.padding, sweep.dilation)
    require(isinstance(matrix.op, ops.Weight) and len(matrix.shape) == 2, "conv needs a constant matrix", matrix)
    biases = () if bias is None else (bias,)
    require_floats("conv", *biases)
    require(bias is None or bias.shape == matrix.shape[:1], "conv needs one bias per channel", matrix, *biases)
    return Node(ops.Conv(sweep), (matrix, x, *biases), mul_mat(matrix, patches).shape)


def _sweep(x: Node, kernel: Sequence[int], *steps: PerAxis) -> tuple[ops.Sweep, Shape]:
    require_floats("im2col", x)
    rank = len(kernel)
    fits = rank in (1, 2) and len(x.shape) == rank + 2 and not x.dynamic_axis
    require(fits, "im2col needs [batch, channels, *space] of fixed size and a kernel of as many axes", x)
    stride, padding, dilation = ((step,) * rank if isinstance(step, int) else tuple(step) for step in steps)
    require(len(stride) == len(padding) == len(dilation) == rank, "im2col needs one value per spatial axis")
    require(min(*kernel, *stride, *dilation) > 0 <= min(padding), "im2col needs positive sizes and no negative padding")
    sweep = ops.Sweep(tuple(kernel), stride, padding, dilation)
    positions = sweep.positions(tuple(x.dim(2 + axis) for axis in range(rank)))
    require(min(positions) > 0, f"the kernel {tuple(kernel)} is larger than the padded input", x)
    return sweep, (x.shape[0], *positions)
