"""Matmuls and convolutions. Each gets a kernel for every size of batch, and a step dispatches the one that suits it."""

import sys
from collections.abc import Sequence
from functools import cache

from ovenbird.backends.gpu.adapters import MAX_BINDINGS
from ovenbird.backends.gpu.kernels.indexing import Im2col
from ovenbird.backends.gpu.kernels.matmul import MatVec, Product
from ovenbird.backends.gpu.kernels.rounding import Rounding, rounding_of
from ovenbird.backends.gpu.kernels.tiles import (
    ComputedPart,
    RoundedMatmul,
    RoundRuns,
    Route,
    StackedMatmul,
    TiledMatmul,
)
from ovenbird.backends.gpu.lowering.context import Lowering
from ovenbird.backends.gpu.weights import Part
from ovenbird.backends.shared.buffers import Buffer, extent_of, fixed_lengths
from ovenbird.backends.shared.fusion import constant_matrix
from ovenbird.backends.shared.weights.blocks import RUN
from ovenbird.backends.shared.weights.codebooks import CodebookQuant
from ovenbird.formats.tensor import Tensor
from ovenbird.graph import Node, ops
from ovenbird.graph.node import Shape

_FEW_TOKENS = 4  # that share one reading of the weights in `MatVec`
_TILED_FROM = 13
_TILED_FROM_PER_EXPERT = 4
_PRODUCT_BINDINGS = MAX_BINDINGS - 3  # `MatVec` also needs the batch, the activations and the experts' ids
_ADD = ops.Binary("add")
_MULTIPLY = ops.Binary("mul")


def matrix_of(node: Node) -> Tensor | None:
    """The weight that a product takes packed, if it has one."""
    matrix = node.inputs[0].op if isinstance(node.op, ops.Conv) else None
    return matrix.tensor if isinstance(matrix, ops.Weight) else constant_matrix(node)


def mul_mat(lowering: Lowering, node: Node, op: ops.MulMat) -> Buffer:
    matrix, x = node.inputs
    if not matrix_of(node):
        out = lowering.allocate(node.shape)
        product = Product(ComputedPart.of(lowering.buffer(matrix)), out)
        kernel = StackedMatmul if len(matrix.shape) == 3 else TiledMatmul
        lowering.add(kernel(lowering.buffer(x), range(sys.maxsize), product, lowering.tuning.tile))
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
    for few in _in_dispatches(products):
        lowering.add(MatVec(tokens, range(many.start), few, lowering.tuning.decoding, ids=chosen))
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
        lowering.add(MatVec(x, range(2), few, lowering.tuning.decoding))
        lowering.add(MatVec(x, range(2, _TILED_FROM), few, lowering.tuning.decoding, _FEW_TOKENS))
    _add_tiled(lowering, x, x.shape[:-1], range(_TILED_FROM, sys.maxsize), products)


def _add_tiled(
    lowering: Lowering, x: Buffer, tokens: Shape, counts: range, products: list[Product], routes: Buffer | None = None
) -> None:
    """`tokens` is the shape that the rows of `x` are broadcast to."""
    tile = lowering.tuning.tile

    def for_each_token(rows: Buffer) -> Buffer:
        return _broadcast(rows, (*tokens, rows.shape[-1]))

    @cache
    def rounded(rounding: Rounding) -> tuple[Buffer, Buffer]:
        runs = fixed_lengths(x.shape)[-1] // RUN
        vectors = lowering.allocate((*x.shape[:-1], runs * rounding.vectors * 4))
        factors = lowering.allocate((*x.shape[:-1], runs * 4))
        lowering.add(RoundRuns(x, rounding, vectors, factors, extent_of(tokens), counts))
        return for_each_token(vectors), for_each_token(factors)

    for product in (each for last in products for each in last.in_order):
        if rounding := rounding_of(lowering.tuning.prompts, product.part.layout):
            vectors, factors = rounded(rounding)
            lowering.add(RoundedMatmul(vectors, counts, product, tile, routes, rounding=rounding, factors=factors))
        else:
            lowering.add(TiledMatmul(for_each_token(x), counts, product, tile, routes))


def _in_dispatches(products: list[Product]) -> list[tuple[Product, ...]]:
    """As many in each as it can bind the buffers of."""

    def bindings(product: Product) -> int:
        own = 2 + bool(product.addend) + isinstance(product.part.layout.encoding, CodebookQuant)
        return own + bindings(product.gate) if product.gate else own

    dispatches: list[tuple[Product, ...]] = [()]
    for product in products:
        if sum(map(bindings, (*dispatches[-1], product))) > _PRODUCT_BINDINGS:
            dispatches.append(())
        dispatches[-1] += (product,)
    return dispatches


def _sibling_products(lowering: Lowering, node: Node) -> list[Product]:
    """Those of all the matmuls with the same input as `node`. Each also does its reader's work, if it can."""

    def kind(matmul: Node) -> object:
        return (matmul.op, matmul.inputs[1:], matmul.inputs[0].shape[:-2]) if matrix_of(matmul) else matmul

    siblings = [reader for reader in lowering.graph.readers[node.inputs[1]] if kind(reader) == kind(node)]
    # All are found first, so that one sibling's result cannot seem to be at hand for another.
    addends = {sibling: _addend(lowering, sibling) for sibling in siblings}
    activations = {sibling: found for sibling in siblings if (found := _activated_gate(lowering, sibling, siblings))}
    gates = {activation.inputs[0] for activation in activations.values()}
    products = []
    for sibling, addend in addends.items():
        if activation := activations.get(sibling):
            products += _gated_products(lowering, sibling, activation)
        elif sibling not in gates:
            products += _products(lowering, sibling, addend)
        if addend or activation:
            lowering.buffers[lowering.graph.readers[sibling][0]] = lowering.buffers[sibling]
    return products


def _other_operand(lowering: Lowering, matmul: Node, op: ops.Binary) -> Node | None:
    """What the matmul's only reader combines it with, if that reader has this op and the same shape."""
    if not lowering.graph.has_one_reader(matmul):
        return None
    (reader,) = lowering.graph.readers[matmul]
    if reader.op != op or reader.shape != matmul.shape or lowering.is_steady(reader) != lowering.is_steady(matmul):
        return None
    (other,) = (source for source in reader.inputs if source is not matmul)
    return other


def _addend(lowering: Lowering, matmul: Node) -> Node | None:
    """What is added to the matmul, if that is at hand already."""
    other = _other_operand(lowering, matmul, _ADD)
    return other if other and (other in lowering.buffers or not other.inputs) else None


def _activated_gate(lowering: Lowering, matmul: Node, siblings: list[Node]) -> Node | None:
    """What the matmul is multiplied by, if that is a function of a sibling that is cut into parts of the same rows."""

    def cuts(node: Node) -> list[tuple[range, range]]:
        return [(part.experts, part.rows) for part in _parts(lowering, node)]

    other = _other_operand(lowering, matmul, _MULTIPLY)
    if not (other and isinstance(other.op, ops.Unary) and lowering.graph.has_one_reader(other)):
        return None
    (gate,) = other.inputs
    return other if gate in siblings and lowering.graph.has_one_reader(gate) and cuts(gate) == cuts(matmul) else None


def _parts(lowering: Lowering, matmul: Node) -> Sequence[Part]:
    tensor = matrix_of(matmul)
    assert tensor
    return lowering.matrices[tensor]


def _products(lowering: Lowering, matmul: Node, addend: Node | None = None) -> list[Product]:
    out = lowering.buffers[matmul] = lowering.allocate(matmul.shape)
    added = _broadcast(lowering.buffer(addend), matmul.shape) if addend else None
    return [Product(part, out, added) for part in _parts(lowering, matmul)]


def _gated_products(lowering: Lowering, matmul: Node, activation: Node) -> list[Product]:
    assert isinstance(activation.op, ops.Unary)
    pairs = zip(_products(lowering, matmul), _products(lowering, *activation.inputs), strict=True)
    return [product._replace(gate=gate, activation=activation.op.function) for product, gate in pairs]


def _broadcast(buffer: Buffer, shape: Shape) -> Buffer:
    return buffer.window(shape, buffer.broadcast(shape))
