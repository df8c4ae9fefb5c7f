"""Projections, norms and MLPs."""

import functools
from collections.abc import Callable

from ovenbird import graph as g
from ovenbird.graph import Node
from ovenbird.graph.ops import UnaryFunction
from ovenbird.models.reader import Reader

Gating = Callable[[Node, Node], Node]  # from an MLP's gate and up projections to what its down projection takes


def linear(block: Reader, name: str, x: Node, size: int) -> Node:
    """`x` by the matrix `name`, plus its bias if the file has one."""
    return biased(block, name, g.mul_mat(block.weight(f"{name}.weight", size, x.dim(-1)), x))


def linears(block: Reader, x: Node, fused: str, **sizes: int) -> list[Node]:
    """Several projections of `x` by name, which some files keep in the one matrix `fused`."""
    if block.has(f"{fused}.weight"):
        return split(linear(block, fused, x, sum(sizes.values())), *sizes.values())
    return [linear(block, name, x, size) for name, size in sizes.items()]


def rms_norm(block: Reader, name: str | None, x: Node, epsilon: float | None = None) -> Node:
    """Without a name, the norm has no learned scale."""
    x = g.rms_norm(x, epsilon or block.number("attention.layer_norm_rms_epsilon"))
    return g.mul(x, block.weight(f"{name}.weight", x.dim(-1))) if name else x


def layer_norm(block: Reader, name: str, x: Node, epsilon: float | None = None) -> Node:
    """With its bias, if the file has one."""
    x = g.norm(x, epsilon or block.number("attention.layer_norm_epsilon"))
    return biased(block, name, g.mul(x, block.weight(f"{name}.weight", x.dim(-1))))


def split(x: Node, *sizes: int) -> list[Node]:
    """Consecutive parts of each row."""
    return [g.narrow(x, -1, sum(sizes[:index]), sum(sizes[: index + 1])) for index in range(len(sizes))]


def heads(x: Node, size: int) -> Node:
    return g.reshape(x, (x.shape[0], -1, size))


def flatten(x: Node) -> Node:
    return g.reshape(x, (x.shape[0], -1))


def sum_heads(x: Node) -> Node:
    """[tokens, heads, size] summed to [tokens, size]."""
    return functools.reduce(g.add, split(flatten(x), *[x.dim(2)] * x.dim(1)))


def soft_capped(x: Node, cap: float) -> Node:
    return g.scale(g.unary("tanh", g.scale(x, 1 / cap)), cap)


def scaled(x: Node, factor: float) -> Node:
    return x if factor == 1 else g.scale(x, factor)


def gated(activation: UnaryFunction | Gating, gate: Node, x: Node) -> Node:
    return g.mul(g.unary(activation, gate), x) if isinstance(activation, str) else activation(gate, x)


def feed_forward(block: Reader, x: Node, activation: UnaryFunction) -> Node:
    """An MLP with no gate."""
    inner = linear(block, "ffn_up", x, block.count("feed_forward_length"))
    return linear(block, "ffn_down", g.unary(activation, inner), block.width)


def gated_feed_forward(
    block: Reader, x: Node, activation: UnaryFunction | Gating = "silu", *, size: int | None = None, suffix: str = ""
) -> Node:
    """A gated MLP, by default SwiGLU. Some files keep the gate in the first half of `ffn_up`."""
    size = size or block.count("feed_forward_length")
    if block.has(f"ffn_gate{suffix}.weight"):
        gate = linear(block, f"ffn_gate{suffix}", x, size)
        up = linear(block, f"ffn_up{suffix}", x, size)
    else:
        gate, up = split(linear(block, f"ffn_up{suffix}", x, 2 * size), size, size)
    return linear(block, f"ffn_down{suffix}", gated(activation, gate, up), block.width)


def convolve(block: Reader, name: str, x: Node, taps: int) -> Node:
    """A causal convolution of each channel along the sequence."""
    return biased(block, name, g.ssm_conv(x, block.weight(f"{name}.weight", x.dim(1), taps), key=block.name("conv")))


def biased(block: Reader, name: str, x: Node) -> Node:
    return g.add(x, block.weight(f"{name}.bias", x.dim(-1))) if block.has(f"{name}.bias") else x
