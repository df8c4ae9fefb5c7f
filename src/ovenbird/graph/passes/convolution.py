"""`im2col`, `mul_mat` and a bias, as ggml's models write a convolution, become one `conv`.

The fused op never builds the whole patch matrix. The pass takes 1-D and 2-D convolutions with any stride, padding,
dilation and batch, and the operands of `mul_mat` in either order. It looks through reshapes and float16 casts, and
keeps their rounding. The chain stays if its weights are not constant or its patches have another reader. Only the
addition stays if it is not one constant per channel, or if the product has another reader or is cast first.
"""

import math
from collections.abc import Callable
from dataclasses import replace

from ovenbird.formats.tensor import Tensor, TensorType
from ovenbird.graph import Node, conv, ops, permute, reshape, unary, weight
from ovenbird.graph.rewrite import Pass

_CAST = ops.Unary("round_f16")
_ADD = ops.Binary("add")

HasOneReader = Callable[[Node], bool]


def _fuse(node: Node, has_one_reader: HasOneReader) -> Node | None:
    first, second = node.inputs
    if node.op == _ADD:
        return _with_bias(node, first, second, has_one_reader) or _with_bias(node, second, first, has_one_reader)
    if not isinstance(node.op, ops.MulMat):
        return None
    if fused := _convolution(first, second, has_one_reader):
        return fused if fused.shape == node.shape else reshape(fused, node.shape)
    # ggml_conv_1d and ggml_conv_2d give the patches as the matrix, which transposes the product.
    if fused := _convolution(second, first, has_one_reader):
        return permute(reshape(fused, node.shape[::-1]), (1, 0))
    return None


def _convolution(kernels: Node, patches: Node, has_one_reader: HasOneReader) -> Node | None:
    source = patches
    cast = False
    while (source.op == _CAST or isinstance(source.op, ops.Reshape)) and has_one_reader(source):
        cast = cast or source.op == _CAST
        source = source.inputs[0]
    if not isinstance(source.op, ops.Im2col) or not has_one_reader(source) or source.shape[-1] != patches.shape[-1]:
        return None
    if len(kernels.shape) != 2 or not (matrix := _constant(kernels)):
        return None
    [x] = source.inputs
    # A patch only repeats its input's values, so rounding the input rounds the patches.
    return conv(weight(matrix), unary("round_f16", x) if cast else x, source.op.sweep)


def _with_bias(total: Node, product: Node, addend: Node, has_one_reader: HasOneReader) -> Node | None:
    views: list[Node] = []
    source = product
    while isinstance(source.op, ops.Reshape | ops.Permute) and has_one_reader(source):
        views.insert(0, source)
        source = source.inputs[0]
    if not isinstance(source.op, ops.Conv) or len(source.inputs) > 2 or not has_one_reader(source):
        return None
    bias = _constant(addend)
    if not bias or total.shape != product.shape or not _is_per_channel(addend, source, views):
        return None
    matrix, x = source.inputs
    fused = conv(matrix, x, source.op.sweep, weight(Tensor.from_array(bias.name, bias.to_array().ravel())))
    for view in views:
        fused = replace(view, inputs=(fused,))
    return fused


def _is_per_channel(addend: Node, convolution: Node, views: list[Node]) -> bool:
    """Whether `addend` has one value for each channel, along the axis to which `views` move the channels."""
    channels = convolution.dim(-1)
    stride = 1
    for view in views:
        if isinstance(view.op, ops.Permute):
            axis = _find_axis(view.inputs[0], channels, stride)
            if axis is None:
                return False
            stride = _stride(view, view.op.axes.index(axis))
    result = views[-1] if views else convolution
    axis = _find_axis(result, channels, stride)
    if axis is None:
        return False
    aligned = (1,) * (len(result.shape) - len(addend.shape)) + addend.shape
    return aligned == tuple(channels if other == axis else 1 for other in range(len(aligned)))


def _find_axis(node: Node, length: int, stride: int) -> int | None:
    return next((axis for axis, n in enumerate(node.shape) if (n, _stride(node, axis)) == (length, stride)), None)


def _stride(node: Node, axis: int) -> int:
    return math.prod(node.dim(later) for later in range(axis + 1, len(node.shape)))


def _constant(node: Node) -> Tensor | None:
    """The float16 or float32 weight that `node` is, with the reshapes and casts between them applied."""
    if isinstance(node.op, ops.Weight):
        return node.op.tensor if node.op.tensor.type in (TensorType.F16, TensorType.F32) else None
    if not (node.op == _CAST or isinstance(node.op, ops.Reshape)) or not (tensor := _constant(node.inputs[0])):
        return None
    if node.op == _CAST:
        return Tensor.from_array(tensor.name, tensor.to_array(), TensorType.F16)
    return replace(tensor, shape=tuple(node.dim(axis) for axis in range(len(node.shape))))


CONVOLUTION = Pass("convolution", (ops.MulMat, ops.Binary), _fuse)
