"""Self-attention, whole and in the steps that unusual layers put together themselves."""

from typing import Any, NamedTuple

import numpy as np

from ovenbird import graph as g
from ovenbird.graph import Node
from ovenbird.models.layers.basic import flatten, gated, heads, linear, rms_norm, split
from ovenbird.models.layers.rope import Rope
from ovenbird.models.reader import MAX_HEAD_SIZE, Reader


class Heads(NamedTuple):
    """The numbers of a layer's query heads and key heads, and their sizes."""

    queries: int
    keys: int
    key_size: int
    value_size: int


def read_heads(block: Reader, suffix: str = "") -> Heads:
    queries = block.count("attention.head_count")
    keys = block.divisor("attention.head_count_kv", queries, queries)
    key_size = block.count(f"attention.key_length{suffix}", block.width // queries, most=MAX_HEAD_SIZE)
    return Heads(queries, keys, key_size, block.count(f"attention.value_length{suffix}", key_size, most=MAX_HEAD_SIZE))


def project(block: Reader, x: Node, sizes: Heads, *, keys_as_values: bool = False) -> tuple[Node, Node, Node]:
    """Queries, keys and values as [tokens, heads, size], from three matrices or a fused one."""
    widths = sizes.queries * sizes.key_size, sizes.keys * sizes.key_size, sizes.keys * sizes.value_size
    if block.has("attn_qkv.weight"):
        q, k, v = split(linear(block, "attn_qkv", x, sum(widths)), *widths)
    else:
        q = linear(block, "attn_q", x, widths[0])
        k = linear(block, "attn_k", x, widths[1])
        v = k if keys_as_values else linear(block, "attn_v", x, widths[2])
    return heads(q, sizes.key_size), heads(k, sizes.key_size), heads(v, sizes.value_size)


def attend(
    block: Reader,
    q: Node,
    k: Node,
    v: Node | int,
    *,
    scale: float | None = None,
    window: int | None = None,
    chunked: bool = False,
    **variant: Any,
) -> Node:
    """The heads' results side by side. The keys and values are cached under the name of `block`.

    An encoder's window is centred on the token. `variant` has further arguments of `graph.attention`.
    """
    causal = block.flag("attention.causal", True)
    longest = max(block.context_length, block.trained_context)
    if window and causal and window < longest:
        variant |= {"window": window, "chunked": chunked}
    if window and not causal and window // 2 < longest:
        variant["radius"] = window // 2
    scale = scale or q.dim(-1) ** -0.5
    return flatten(g.attention(q, k, v, scale=scale, key=block.name("attn"), causal=causal, **variant))


def project_out(block: Reader, x: Node, name: str = "attn_output") -> Node:
    """The end of any layer that mixes tokens. In the last layer it has the wanted rows only."""
    return linear(block, name, block.wanted(x), block.width)


def self_attention(block: Reader, x: Node, rope: Rope | None, *, head_norms: bool = False, **variant: Any) -> Node:
    """Attention from its projections to its output. `variant` has the arguments of `attend`, such as `window`."""
    q, k, v = project(block, x, read_heads(block))
    if head_norms:
        q = rms_norm(block, "attn_q_norm", q)
        k = rms_norm(block, "attn_k_norm", k)
    if rope:
        q, k = rope.apply(block, q, k)
    return project_out(block, attend(block, q, k, v, **variant))


def gated_attention(block: Reader, x: Node, rope: Rope | None, *, window: int | None, gate_per_head: bool) -> Node:
    """Attention with normalised heads, whose result passes a sigmoid gate computed from `x`."""
    sizes = read_heads(block)
    q, k, v = project(block, x, sizes)
    q = rms_norm(block, "attn_q_norm", q)
    k = rms_norm(block, "attn_k_norm", k)
    if rope:
        q, k = rope.apply(block, q, k)
    gate_size = 1 if gate_per_head else sizes.value_size
    gate = heads(linear(block, "attn_gate", x, sizes.queries * gate_size), gate_size)
    y = heads(attend(block, q, k, v, window=window), sizes.value_size)
    return project_out(block, flatten(gated("sigmoid", gate, y)))


def query_growth(model: Reader, strength: float, period: int, first: int = 0) -> Node | None:
    """Llama 4's factor for each token's queries: 1 + strength * log(1 + periods so far), counted from `first`."""
    stop = first + model.context_length
    if not strength or stop <= period:
        return None
    table = 1 + strength * np.log1p(np.arange(first, stop, dtype=np.float32)[:, None] // period)
    return g.reshape(g.get_rows(g.constant(table, name="query_growth"), model.positions), (g.Axis.TOKENS, 1, 1))


def sliding_window(block: Reader, period: int = 0) -> int | None:
    """This layer's window. The pattern is a flag per layer, or a period whose last layer sees everything."""
    key = "attention.sliding_window_pattern"
    if block.is_list(key):
        slides = block.flag(key)
    else:
        period = block.count(key, period, least=0)
        slides = not period or not block.ends_period(period)
    return (slides and block.count("attention.sliding_window", 0, least=0)) or None
