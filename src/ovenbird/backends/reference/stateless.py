"""The ops that keep nothing between runs."""

import math
from collections.abc import Callable

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ovenbird.graph import Node, ops

_erf = np.vectorize(math.erf, otypes=[np.float32])

_FUNCTIONS: dict[str, Callable[..., np.ndarray]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "silu": lambda x: x / (1 + np.exp(-x)),
    "gelu": lambda x: 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))),
    "gelu_erf": lambda x: 0.5 * x * (1 + _erf(x / math.sqrt(2))),
    "relu": lambda x: np.maximum(x, 0),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "tanh": np.tanh,
    "softplus": lambda x: np.logaddexp(x, 0),
    "exp": np.exp,
    "abs": np.abs,
    "sqrt": np.sqrt,
    "round_f16": lambda x: x.astype(np.float16),
}


def evaluate(node: Node, arguments: list[np.ndarray]) -> np.ndarray:
    match node.op, arguments:
        case ops.Unary(function) | ops.Binary(function), _:
            return _FUNCTIONS[function](*arguments)
        case ops.Scale(factor, bias), [x]:
            return x * factor + bias
        case ops.Clamp(low, high), [x]:
            return x.clip(low, high)
        case ops.RmsNorm(epsilon), [x]:
            return x / np.sqrt(np.mean(x * x, -1, keepdims=True) + epsilon)
        case ops.Norm(epsilon), [x]:
            return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + epsilon) if x.size else x
        case ops.SoftMax(), [x]:
            return soft_max(x)
        case ops.SumRows(), [x]:
            return x.sum(-1, keepdims=True)
        case ops.MulMat(), [matrix, x]:
            return x @ matrix.mT
        case ops.MulMatId(), [experts, x, ids]:
            return _mul_mat_id(experts, x, ids)
        case ops.Im2col(sweep), [x]:
            return _im2col(x, sweep)
        case ops.Conv(sweep), [matrix, x, *bias]:
            return _im2col(x, sweep) @ matrix.T + sum(bias)
        case ops.GetRows(), [table, ids]:
            return table[ids]
        case ops.TopK(), [x]:
            return np.argsort(-x, stable=True)[..., : node.dim(-1)]
        case ops.Take(), [x, ids]:
            return np.take_along_axis(x, np.array(ids, ndmin=x.ndim), -1)
        case ops.HeadIds(), [x]:
            return np.indices(x.shape[:2])[1]
        case ops.Rope() as rope, [x, positions]:
            return _rope(rope, x, positions)
        case ops.Attention() as attention, [q, k, v]:
            return attend(attention, q, k.astype(np.float16), v.astype(np.float16), np.True_)
        case ops.Attention() as attention, [q, k, v, bounds]:
            visible = (bounds[:, :1] <= np.arange(len(k))) & (np.arange(len(k)) < bounds[:, 1:])
            return attend(attention, q, k.astype(np.float16), v.astype(np.float16), visible)
        case ops.Reshape(), [x]:
            return x.reshape(len(x) if node.dynamic_axis else node.dim(0), *node.shape[1:])
        case ops.Permute(axes), [x]:
            return x.transpose(axes)
        case ops.Slice(axis, start), [x]:
            return x.take(range(start, start + node.dim(axis)), axis)
        case ops.View(strides, offset), [x]:
            return x.ravel()[window_indices(node, strides, offset)]
        case ops.Concat(axis), parts:
            return np.concatenate(parts, axis)
        case ops.Write(strides, offset), [x, values]:
            written = x.flatten()
            written[window_indices(node.inputs[1], strides, offset)] = values
            return written.reshape(x.shape)
    raise AssertionError(f"{node} has no reference")


def soft_max(x: np.ndarray) -> np.ndarray:
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def attend(
    op: ops.Attention,
    q: np.ndarray,
    k: np.ndarray,
    v: np.ndarray,
    visible: np.ndarray | np.bool,
    bias: np.ndarray | None = None,
    sinks: np.ndarray | None = None,
) -> np.ndarray:
    """`visible` is [queries, keys], `bias` [queries, heads, keys], and `sinks` [queries, heads]."""
    k, v = (np.repeat(x, q.shape[1] // x.shape[1], axis=1).astype(np.float32).swapaxes(0, 1) for x in (k, v))
    scores = q.swapaxes(0, 1) @ k.mT * op.scale
    if op.soft_cap:
        scores = op.soft_cap * np.tanh(scores / op.soft_cap)
    if bias is not None:
        scores += bias.swapaxes(0, 1)
    scores = np.where(visible, scores, -np.inf)  # [heads, queries, keys]
    if sinks is None:
        weights = soft_max(scores)
    else:
        weights = soft_max(np.concatenate([scores, sinks.T[..., None]], axis=-1))[..., :-1]
    return (weights @ v).swapaxes(0, 1)


def window_indices(window: Node, strides: tuple[int, ...], offset: int) -> np.ndarray:
    """The flat index of each value of a strided window that has the shape of `window`."""
    return offset + np.tensordot(strides, np.indices([window.dim(axis) for axis in range(len(strides))]), 1)


def _mul_mat_id(experts: np.ndarray, x: np.ndarray, ids: np.ndarray) -> np.ndarray:
    x = np.broadcast_to(x, (*ids.shape, x.shape[-1]))
    out = np.empty((*ids.shape, experts.shape[1]), np.float32)
    for expert in np.unique(ids):
        out[ids == expert] = x[ids == expert] @ experts[expert].T
    return out


def _im2col(x: np.ndarray, sweep: ops.Sweep) -> np.ndarray:
    space = tuple(range(2, x.ndim))
    padded = np.pad(x, [(0, 0), (0, 0), *((pad, pad) for pad in sweep.padding)])
    reach = tuple(step * (size - 1) + 1 for size, step in zip(sweep.kernel, sweep.dilation, strict=True))
    steps = (slice(None, None, step) for step in (1, 1, *sweep.stride, *sweep.dilation))
    patches = np.moveaxis(sliding_window_view(padded, reach, space)[tuple(steps)], 1, x.ndim - 1)
    return patches.reshape(*patches.shape[: x.ndim - 1], -1)


def _rope(op: ops.Rope, x: np.ndarray, positions: np.ndarray) -> np.ndarray:
    pairs = len(op.frequencies)
    first = np.arange(pairs) * (2 if op.interleaved else 1)
    second = first + (1 if op.interleaved else pairs)
    by_pair = positions[:, op.axes] if op.axes else positions[:, None]
    angles = by_pair[:, None] * np.array(op.frequencies)
    cos = np.cos(angles) * op.magnitude
    sin = np.sin(angles) * op.magnitude
    out = x.copy()
    out[..., first] = x[..., first] * cos - x[..., second] * sin
    out[..., second] = x[..., first] * sin + x[..., second] * cos
    return out
