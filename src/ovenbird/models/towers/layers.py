"""The parts of a vision transformer. Its rows are a tile's patches in reading order, unless it has windows."""

import math
from collections.abc import Callable

import numpy as np

from ovenbird import graph as g
from ovenbird.graph import Axis, Node
from ovenbird.graph.ops import UnaryFunction
from ovenbird.models.layers.attention import project, read_heads
from ovenbird.models.layers.basic import biased, flatten, gated, layer_norm, linear, scaled, sum_heads
from ovenbird.models.layers.stack import Norm
from ovenbird.models.reader import Reader

Rotate = Callable[[Node], Node]


def embed_square(model: Reader, side: int, patch: int) -> Node:
    """The patches of a tile of fixed size, with their learned positions. The convolution pass fuses the product."""
    kernels = g.reshape(model.weight("patch_embd.weight", model.width, 3, patch, patch), (model.width, -1))
    x = g.mul_mat(kernels, g.im2col(g.input("pixels", (1, 3, side, side)), (patch, patch), patch))
    x = g.reshape(g.add(x, model.weight("patch_embd.bias", model.width)), (-1, model.width))
    return g.add(x, model.weight("position_embd.weight", x.dim(0), model.width))


def square_inputs(pixels: np.ndarray) -> dict[str, np.ndarray]:
    return {"pixels": pixels.transpose(2, 0, 1)[None]}


def embed_patches(model: Reader, kernels: np.ndarray) -> Node:
    """The patches of a tile of any size, which are cut before the graph runs."""
    matrix = g.constant(kernels.reshape(model.width, -1), name="patch_embd.weight")
    x = g.mul_mat(matrix, g.input("patches", (Axis.TOKENS, matrix.dim(1))))
    return biased(model, "patch_embd", x)


def embed_any(model: Reader, kernels: np.ndarray) -> Node:
    """The same with learned positions, which are resampled before the graph runs."""
    return g.add(embed_patches(model, kernels), g.input("places", (Axis.TOKENS, model.width)))


def patch_inputs(pixels: np.ndarray, patch: int, merge: int) -> dict[str, np.ndarray]:
    rows, columns = (length // patch for length in pixels.shape[:2])
    patches = pixels.reshape(rows, patch, columns, patch, 3).transpose(0, 2, 4, 1, 3)
    return {"patches": patches.reshape(rows * columns, -1), "groups": groups_of(rows, columns, merge)}


def any_inputs(pixels: np.ndarray, patch: int, merge: int, places: np.ndarray) -> dict[str, np.ndarray]:
    """`places` is the embedding of each patch's position, [rows, columns, width]."""
    return patch_inputs(pixels, patch, merge) | {"places": places.reshape(-1, places.shape[-1])}


def window_bounds() -> Node:
    return g.input("bounds", (Axis.TOKENS, 2), "int32")


def by_window(inputs: dict[str, np.ndarray], side: int) -> dict[str, np.ndarray]:
    """The inputs with the patches of each square window together, and with the windows' `bounds`."""
    window_rows, window_columns = (inputs["coordinates"] // side).T
    windows = window_rows * (window_columns.max() + 1) + window_columns
    order = np.argsort(windows, stable=True)
    windows = windows[order]
    bounds = np.stack([np.searchsorted(windows, windows, "left"), np.searchsorted(windows, windows, "right")], axis=1)
    reordered = {key: rows[order] for key, rows in inputs.items() if key != "groups"}
    return reordered | {"groups": np.argsort(order)[inputs["groups"]], "bounds": bounds}


def coordinates(rows: int, columns: int) -> np.ndarray:
    """Each patch's row and column."""
    return np.indices((rows, columns), np.int32).reshape(2, -1).T


def grid_rope(frequencies: np.ndarray, axes: tuple[int, int], *, interleaved: bool) -> Rotate:
    """RoPE over the "coordinates". Half of the pairs follow each of the `axes`: 0 is the row, and 1 the column."""
    places = g.input("coordinates", (Axis.TOKENS, 2), "int32")
    by_pair = np.repeat(axes, len(frequencies) // 2)
    return lambda x: g.rope(x, places, frequencies, interleaved=interleaved, axes=by_pair)


def groups_of(rows: int, columns: int, merge: int) -> np.ndarray:
    """The numbers of the patches that make each token: [tokens, merge * merge]."""
    numbers = np.arange(rows * columns, dtype=np.int32).reshape(rows // merge, merge, columns // merge, merge)
    return numbers.swapaxes(1, 2).reshape(-1, merge * merge)


def square_groups(model: Reader, side: int, merge: int) -> Node:
    if side % merge:
        raise model.damaged(f"{side} patches do not divide into groups of {merge}")
    return g.constant(groups_of(side, side, merge), "i32")


def any_groups(merge: int) -> Node:
    return g.input("groups", (Axis.OUTPUTS, merge * merge), "int32")


def side_by_side(x: Node, groups: Node) -> Node:
    """Pixel shuffle: a row for each token, which has the rows of its patches one after another."""
    return flatten(g.get_rows(x, groups))


def channel_by_channel(x: Node, groups: Node) -> Node:
    """The same, with the patches' values of each channel together."""
    return flatten(g.permute(g.get_rows(x, groups), (0, 2, 1)))


def averaged(x: Node, groups: Node) -> Node:
    return scaled(sum_heads(g.get_rows(x, groups)), 1 / groups.dim(1))


def position_grid(model: Reader) -> np.ndarray:
    """Learned positions as [side, side, width]."""
    table = model.tensor("position_embd.weight", None, model.width)
    side = math.isqrt(table.rows)
    if side * side != table.rows:
        raise model.damaged(f"the tensor {table.name} must have a square number of rows")
    return table.to_array().reshape(side, side, -1).copy()


def resampled(grid: np.ndarray, row_weights: np.ndarray, column_weights: np.ndarray) -> np.ndarray:
    """Each set of weights is [new length, side]."""
    by_rows = np.tensordot(row_weights.astype(np.float32), grid, 1)  # [rows, side, width]
    return column_weights.astype(np.float32) @ by_rows


def vit_layer(
    block: Reader,
    x: Node,
    rotate: Rotate = lambda x: x,
    *,
    norm: Norm = layer_norm,
    activation: UnaryFunction = "gelu",
    bounds: Node | None = None,
) -> Node:
    """Attention, then an MLP that may have a gate, each after a norm. With `bounds`, a patch sees only its window."""
    q, k, v = project(block, norm(block, "ln1", x), read_heads(block))
    mixed = g.attention(rotate(q), rotate(k), v, scale=q.dim(-1) ** -0.5, bounds=bounds)
    x = g.add(x, linear(block, "attn_out", flatten(mixed), block.width))
    up, down = _mlp_names(block)
    normed = norm(block, "ln2", x)
    inner = linear(block, up, normed, rows_of(block, up))
    if block.has("ffn_gate.weight"):
        inner = gated(activation, linear(block, "ffn_gate", normed, inner.dim(1)), inner)
    else:
        inner = g.unary(activation, inner)
    return g.add(x, linear(block, down, inner, block.width))


def rows_of(model: Reader, name: str) -> int:
    return model.tensor(f"{name}.weight", None, None).rows


def clamped_linear(block: Reader, name: str, x: Node, size: int) -> Node:
    """Gemma 4's small models were trained with bounds on what goes into each matrix and on what comes out."""

    def clamped(side: str, x: Node) -> Node:
        if not block.has(f"{name}.{side}_min"):
            return x
        low, high = (block.array(f"{name}.{side}_{end}", 1).item() for end in ("min", "max"))
        return g.clamp(x, low, high)

    return clamped("output", linear(block, name, clamped("input", x), size))


def perceptron(model: Reader, x: Node, first: str, second: str) -> Node:
    """Two matrices with the exact GELU between them, from a tower's width to the language model's."""
    x = g.unary("gelu_erf", linear(model, first, x, rows_of(model, first)))
    return linear(model, second, x, model.count("projection_dim"))


def _mlp_names(block: Reader) -> tuple[str, str]:
    """Files from before May 2025 have the two names the wrong way round."""
    is_swapped = rows_of(block, "ffn_down") != block.width
    return ("ffn_down", "ffn_up") if is_swapped else ("ffn_up", "ffn_down")
