"""A weight's factor and its order of columns as ordinary ops, so that kernels see only its blocks."""

from dataclasses import replace

import numpy as np

from ovenbird import graph as g
from ovenbird.formats.adjusted import Adjusted
from ovenbird.graph import Node, ops
from ovenbird.graph.rewrite import Pass


def _rule(node: Node, has_one_reader: object) -> Node | None:
    weight, operand, *experts = node.inputs
    if not isinstance(weight.op, ops.Weight) or not isinstance(tensor := weight.op.tensor, Adjusted):
        return None
    looks_up = isinstance(node.op, ops.GetRows)
    if tensor.orders is not None and not looks_up:
        operand = _shuffled(operand, tensor.orders, *experts)
    result = replace(node, inputs=(replace(weight, op=ops.Weight(tensor.plain)), operand, *experts))
    if tensor.orders is not None and looks_up:
        result = _shuffled(result, tensor.orders.argsort())
    if tensor.factors is None:
        return result
    if len(tensor.factors) == 1:
        return g.scale(result, float(tensor.factors[0]))
    return g.mul(result, g.get_rows(g.constant(tensor.factors[:, None]), *experts))


def _shuffled(x: Node, orders: np.ndarray, experts: Node | None = None) -> Node:
    """Each row of `x` in the one order, or in that of each of its token's `experts`."""
    if experts is None or len(orders) == 1:
        return g.take(x, g.constant(orders[0], "i32"))
    columns = g.get_rows(g.constant(orders, "i32"), experts)  # [tokens, chosen, in]
    if x.shape == columns.shape:
        return g.take(x, columns)
    return g.reshape(g.take(x, g.reshape(columns, (x.shape[0], 1, -1))), columns.shape)


ADJUSTMENTS = Pass("adjustments", (ops.MulMat, ops.MulMatId, ops.GetRows), _rule)
