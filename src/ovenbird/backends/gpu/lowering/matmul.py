"""Matmuls and convolutions. Each gets a kernel for every size of batch, and a step dispatches the one that suits it."""

import sys
from functools import cache

from ovenbird.backends.gpu.kernels.indexing import Im2col
from ovenbird.backends.gpu.kernels.matmul import MatVec, PlainMatmul, Product
from ovenbird.backends.gpu.kernels.tiles import ROUNDED_RUN_WORDS, PackedMatmul, RoundRuns, Route, TiledMatmul
from ovenbird.backends.gpu.lowering.context import Lowering
from ovenbird.backends.shared.buffers import Buffer, extent_of, fixed_lengths
from ovenbird.backends.shared.fusion import constant_matrix
from ovenbird.backends.shared.weights.blocks import RUN, Quant
from ovenbird.formats.tensor import Tensor
from ovenbird.graph import Node, ops
from ovenbird.graph.node import Shape

_FEW_TOKENS = 4  # that share one reading of the weights in `MatVec`
_TILED_FROM = 13
_TILED_FROM_PER_EXPERT = 4
_MAX_PRODUCTS = 3  # in one dispatch, which may bind only 16 buffers
_ADD = ops.Binary("add")


def matrix_of(node: Node) -> Tensor | None:
    """The weight that a product takes packed, if it has one."""
    matrix = node.inputs[0].op if isinstance(node.op, ops.Conv) else None
    return matrix.tensor if isinstance(matrix, ops.Weight) else constant_matrix(node)


def mul_mat(lowering: Lowering, node: Node, op: ops.MulMat) -> Buffer:
    matrix, x = node.inputs
    if not matrix_of(node):
        out = lowering.allocate(node.shape)
        lowering.add(PlainMatmul(out, lowering.buffer(matrix), lowering.buffer(x)))
        return out
    _multiply(lowering, lowering.buffer(x), _sibling_products(lowering, node))
    return lowering.buffers[node]


def mul_mat_id(lowering: Lowering, node: Node, op: ops.MulMatId) -> Buffer:
    """A few tokens each read their own experts. Many are sorted by expert first, so that tiles share the weights."""
    experts, x, ids = node.inputs
    tokens = _broadcast(lowering.buffer(x), (*ids.shape, x.dim(2)))
    chosen = lowering.buffer(ids)
    many = range(_TILED_FROM_PER_EXPERT * experts.dim(0), sys.maxsize)

    def route() -> Buffer:
        routes = lowering.allocate((experts.dim(0), 1 + lowering.capacity(extent_of(ids.shape))))
        lowering.add(Route(chosen, many, routes))
        return routes

    routes = lowering.once((ids, experts.dim(0), lowering.is_steady(node)), route)
    products = _sibling_products(lowering, node)
    lowering.add(*(MatVec(tokens, range(many.start), few, ids=chosen) for few in _in_dispatches(products)))
    _add_tiled(lowering, lowering.buffer(x), ids.shape, many, products, routes)
    return lowering.buffers[node]


def conv(lowering: Lowering, node: Node, op: ops.Conv) -> Buffer:
    matrix, x, *bias = node.inputs
    patches = lowering.allocate((*node.shape[:-1], matrix.dim(1)))
    lowering.add(Im2col(patches, lowering.buffer(x), op.sweep))
    _multiply(lowering, patches, _products(lowering, node, *bias))
    return lowering.buffers[node]


def im2col(lowering: Lowering, node: Node, op: ops.Im2col) -> Buffer:
    out = lowering.allocate(node.shape)
    lowering.add(Im2col(out, lowering.buffer(*node.inputs), op.sweep))
    return out


def _multiply(lowering: Lowering, x: Buffer, products: list[Product]) -> None:
    for few in _in_dispatches(products):
        lowering.add(MatVec(x, range(2), few), MatVec(x, range(2, _TILED_FROM), few, _FEW_TOKENS))
    _add_tiled(lowering, x, x.shape[:-1], range(_TILED_FROM, sys.maxsize), products)


def _add_tiled(
    lowering: Lowering, x: Buffer, tokens: Shape, counts: range, products: list[Product], routes: Buffer | None = None
) -> None:
    """`tokens` is the shape that the rows of `x` are broadcast to."""

    @cache
    def rounded() -> Buffer:
        out = lowering.allocate((*x.shape[:-1], fixed_lengths(x.shape)[-1] // RUN * ROUNDED_RUN_WORDS))
        lowering.add(RoundRuns(x, out, extent_of(tokens), counts))
        return out

    for product in products:
        packed = lowering.tile.packed and isinstance(product.part.layout.encoding, Quant)
        rows = rounded() if packed else x
        kernel = PackedMatmul if packed else TiledMatmul
        lowering.add(kernel(_broadcast(rows, (*tokens, rows.shape[-1])), counts, product, lowering.tile, routes))


def _in_dispatches(products: list[Product]) -> list[tuple[Product, ...]]:
    return [tuple(products[first : first + _MAX_PRODUCTS]) for first in range(0, len(products), _MAX_PRODUCTS)]


def _sibling_products(lowering: Lowering, node: Node) -> list[Product]:
    """Those of all the matmuls with the same input as `node`. One that is only added to something does that too."""

    def kind(matmul: Node) -> object:
        return (matmul.op, matmul.inputs[1:], matmul.inputs[0].shape[:-2]) if matrix_of(matmul) else matmul

    siblings = [reader for reader in lowering.graph.readers[node.inputs[1]] if kind(reader) == kind(node)]
    # All are found first, so that one sibling's result cannot seem to be at hand for another.
    addends = {sibling: _addend(lowering, sibling) for sibling in siblings}
    products = []
    for sibling, addend in addends.items():
        products += _products(lowering, sibling, addend)
        if addend:
            lowering.buffers[lowering.graph.readers[sibling][0]] = lowering.buffers[sibling]
    return products


def _addend(lowering: Lowering, matmul: Node) -> Node | None:
    """What the matmul's only reader adds to it, if that is at hand already."""
    if not lowering.graph.has_one_reader(matmul):
        return None
    (total,) = lowering.graph.readers[matmul]
    if total.op != _ADD or total.shape != matmul.shape or lowering.is_steady(total) != lowering.is_steady(matmul):
        return None
    (other,) = (source for source in total.inputs if source is not matmul)
    return other if other in lowering.buffers or not other.inputs else None


def _products(lowering: Lowering, matmul: Node, addend: Node | None = None) -> list[Product]:
    tensor = matrix_of(matmul)
    assert tensor
    out = lowering.buffers[matmul] = lowering.allocate(matmul.shape)
    added = _broadcast(lowering.buffer(addend), matmul.shape) if addend else None
    return [Product(part, out, added) for part in lowering.matrices[tensor]]


def _broadcast(buffer: Buffer, shape: Shape) -> Buffer:
    return buffer.window(shape, buffer.broadcast(shape))
