"""Ops that pick or rearrange values. A dynamic axis stays first and whole."""

import math
from collections.abc import Sequence

from ovenbird.graph import ops
from ovenbird.graph.builder.checks import require, require_floats, require_ids
from ovenbird.graph.node import Axis, DType, Node, Shape


def reshape(x: Node, shape: Shape) -> Node:
    """One length may be -1, for whatever is left."""
    lead = x.shape[:1] if x.dynamic_axis else ()
    lengths = [n for n in shape[len(lead) :] if not isinstance(n, Axis)]
    size = _fixed_size(x)
    known = math.prod(n for n in lengths if n != -1)
    lengths = [size // max(known, 1) if n == -1 else n for n in lengths]
    fits = tuple(shape[: len(lead)]) == lead and 0 < len(shape) == len(lead) + len(lengths)
    require(fits and math.prod(lengths) == size and all(n > 0 for n in lengths), f"cannot reshape to {shape}", x)
    return Node(ops.Reshape(), (x,), (*lead, *lengths), x.dtype)


def permute(x: Node, axes: Sequence[int]) -> Node:
    fits = sorted(axes) == list(range(len(x.shape))) and (not x.dynamic_axis or axes[0] == 0)
    require(fits, f"cannot permute by {tuple(axes)}", x)
    return Node(ops.Permute(tuple(axes)), (x,), tuple(x.shape[axis] for axis in axes), x.dtype)


def narrow(x: Node, axis: int, start: int, stop: int) -> Node:
    """Indices `start` to `stop` of one axis."""
    axis = _axis(x, axis)
    require(0 <= start < stop <= x.dim(axis), f"cannot take {start}:{stop} of axis {axis}", x)
    return Node(ops.Slice(axis, start), (x,), (*x.shape[:axis], stop - start, *x.shape[axis + 1 :]), x.dtype)


def view(x: Node, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> Node:
    """Any strided window on a tensor of fixed size. Strides and offset count values, in row-major order."""
    _check_window(x, shape, strides, offset)
    return Node(ops.View(tuple(strides), offset), (x,), tuple(shape), x.dtype)


def write(x: Node, values: Node, strides: Sequence[int], offset: int = 0) -> Node:
    """`x` after `values` have been written to the window that `view` would read. Readers of `x` see it as it was."""
    require_floats("write", x, values)
    shape = [values.dim(axis) for axis in range(len(values.shape))]
    _check_window(x, shape, strides, offset)
    reach = 0
    for stride, length in sorted(zip(strides, shape, strict=True)):
        require(length == 1 or stride > reach, f"the strides {tuple(strides)} of a write overlap", values)
        reach += stride * (length - 1)
    return Node(ops.Write(tuple(strides), offset), (x, values), x.shape)


def concat(parts: Sequence[Node], axis: int) -> Node:
    require(parts, "concat needs something to join")
    require_floats("concat", *parts)
    axis = _axis(parts[0], axis)
    others = {(len(part.shape), part.shape[:axis], part.shape[axis + 1 :]) for part in parts}
    require(len(others) == 1, f"concat needs shapes that differ on axis {axis} alone", *parts)
    _, before, after = others.pop()
    return Node(ops.Concat(axis), tuple(parts), (*before, sum(part.dim(axis) for part in parts), *after))


def _fixed_size(x: Node) -> int:
    return x.row_size * (1 if x.dynamic_axis else x.dim(0))


def _axis(x: Node, axis: int) -> int:
    require(-len(x.shape) <= axis < len(x.shape), f"there is no axis {axis}", x)
    return axis % len(x.shape)


def _check_window(x: Node, shape: Sequence[int], strides: Sequence[int], offset: int) -> None:
    require(not x.dynamic_axis, "a strided window needs a tensor of fixed size", x)
    fits = 0 < len(shape) == len(strides) and min(shape) > 0 <= min(*strides, offset)
    last = fits and offset + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))
    require(fits and last < _fixed_size(x), f"the window {tuple(shape)} by {tuple(strides)} at {offset} is outside", x)


def get_rows(table: Node, ids: Node) -> Node:
    """table[ids]"""
    require_ids("get_rows", ids)
    require(len(table.shape) > 1, "get_rows needs a table of rows", table, ids)
    return Node(ops.GetRows(), (table, ids), (*ids.shape, *table.shape[1:]), table.dtype)


def top_k(x: Node, count: int) -> Node:
    """The indices of each row's `count` largest values, largest first. Of equal values the first wins."""
    require_floats("top_k", x)
    require(0 < count <= x.dim(-1), f"top_k cannot take {count} values", x)
    return Node(ops.TopK(), (x,), (*x.shape[:-1], count), DType.I32)


def take(x: Node, ids: Node) -> Node:
    """From each row of `x`, the values at the indices in the same row of `ids`, or in its only one."""
    require_floats("take", x)
    require_ids("take", ids)
    fits = ids.shape[:-1] in (x.shape[:-1], ()) and x.dim(-1) and ids.dim(-1)
    require(fits, "take needs a row of ids per row, or one for all", x, ids)
    return Node(ops.Take(), (x, ids), (*x.shape[:-1], ids.dim(-1)))
