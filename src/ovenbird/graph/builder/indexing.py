"""Ops that pick values by index."""

from ovenbird.graph import ops
from ovenbird.graph.builder.checks import require, require_floats, require_ids
from ovenbird.graph.node import DType, Node


def get_rows(table: Node, ids: Node) -> Node:
    """table[ids]"""
    require_floats("get_rows", table)
    require_ids("get_rows", ids)
    require(len(table.shape) > 1, "get_rows needs a table of rows", table, ids)
    return Node(ops.GetRows(), (table, ids), (*ids.shape, *table.shape[1:]))


def top_k(x: Node, count: int) -> Node:
    """The indices of each row's `count` largest values, largest first. Of equal values the first wins."""
    require_floats("top_k", x)
    require(0 < count <= x.dim(-1), f"top_k cannot take {count} values", x)
    return Node(ops.TopK(), (x,), (*x.shape[:-1], count), DType.I32)


def take(x: Node, ids: Node) -> Node:
    """From each row of `x`, the values at the indices in the same row of `ids`."""
    require_floats("take", x)
    require_ids("take", ids)
    require(x.shape[:-1] == ids.shape[:-1] and x.dim(-1) and ids.dim(-1), "take needs a row of ids per row", x, ids)
    return Node(ops.Take(), (x, ids), ids.shape)
