"""Ops on each value, and on each row. A row is the last axis."""

import math
from itertools import zip_longest
from typing import get_args

from ovenbird.graph import ops
from ovenbird.graph.builder.checks import require, require_floats
from ovenbird.graph.node import Axis, Node


def unary(function: ops.UnaryFunction, x: Node) -> Node:
    """An activation by name. "gelu" is the tanh approximation, and "round_f16" is a cast to float16 and back."""
    require(function in get_args(ops.UnaryFunction), f"unary knows {get_args(ops.UnaryFunction)}, not {function!r}")
    require_floats(function, x)
    return Node(ops.Unary(function), (x,), x.shape)


def add(a: Node, b: Node) -> Node:
    return _binary("add", a, b)


def sub(a: Node, b: Node) -> Node:
    return _binary("sub", a, b)


def mul(a: Node, b: Node) -> Node:
    return _binary("mul", a, b)


def div(a: Node, b: Node) -> Node:
    return _binary("div", a, b)


def scale(x: Node, factor: float, bias: float = 0.0) -> Node:
    """x * factor + bias"""
    require_floats("scale", x)
    return Node(ops.Scale(float(factor), float(bias)), (x,), x.shape)


def clamp(x: Node, low: float = -math.inf, high: float = math.inf) -> Node:
    """Each value, moved to the nearer bound if it is outside them."""
    require_floats("clamp", x)
    require(low <= high, f"clamp needs bounds in order, not {low} and {high}")
    return Node(ops.Clamp(float(low), float(high)), (x,), x.shape)


def rms_norm(x: Node, epsilon: float) -> Node:
    """x / sqrt(mean(x**2) + epsilon)"""
    return Node(ops.RmsNorm(float(epsilon)), (_rows(x),), x.shape)


def norm(x: Node, epsilon: float) -> Node:
    """(x - mean(x)) / sqrt(variance(x) + epsilon)"""
    return Node(ops.Norm(float(epsilon)), (_rows(x),), x.shape)


def soft_max(x: Node) -> Node:
    return Node(ops.SoftMax(), (_rows(x),), x.shape)


def sum_rows(x: Node) -> Node:
    """Each row's sum, as a row of one value."""
    return Node(ops.SumRows(), (_rows(x),), (*x.shape[:-1], 1))


def _rows(x: Node) -> Node:
    require_floats("a row op", x)
    require(not isinstance(x.shape[-1], Axis), "a row must have a fixed length", x)
    return x


def _binary(function: ops.BinaryFunction, a: Node, b: Node) -> Node:
    """Shapes broadcast as in NumPy."""
    require_floats(function, a, b)
    pairs = list(zip_longest(reversed(a.shape), reversed(b.shape), fillvalue=1))[::-1]
    shape = tuple(m if n == 1 else n for n, m in pairs)
    fits = all(n == m or 1 in (n, m) for n, m in pairs) and not any(isinstance(n, Axis) for n in shape[1:])
    require(fits, f"{function} needs shapes that broadcast", a, b)
    return Node(ops.Binary(function), (a, b), shape)
