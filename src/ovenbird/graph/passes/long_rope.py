"""LongRoPE as ordinary ops: a short text and a long one, in the same batch, each get their own frequencies."""

from collections.abc import Sequence
from typing import NamedTuple

from ovenbird import graph as g
from ovenbird.graph import Axis, Graph, Node, ops
from ovenbird.graph.rewrite import Pass, rewrite

# The graph's input [tokens, 2]. A token's position is in column 0 if its text is short and else in column 1.
POSITIONS_BY_LENGTH = "rope.positions"


class LongRope(NamedTuple):
    """A model's graph for texts of any length. One of more than `short_length` tokens is long from its start."""

    graph: Graph
    short_length: int


def with_short_frequencies(graph: Graph, ratios: Sequence[float]) -> Graph:
    """Each RoPE becomes two, of which one rotates by nothing. The short frequencies are `ratios` times the long."""
    positions = g.input(POSITIONS_BY_LENGTH, (Axis.TOKENS, 2), "int32")

    def rule(node: Node, has_one_reader: object) -> Node:
        op = node.op
        assert isinstance(op, ops.Rope)
        short = [frequency * ratio for frequency, ratio in zip(op.frequencies, ratios, strict=True)]
        x = g.rope(node.inputs[0], positions, short, interleaved=op.interleaved, axes=[0] * len(short))
        axes = [1] * len(short)
        return g.rope(x, positions, op.frequencies, interleaved=op.interleaved, magnitude=op.magnitude, axes=axes)

    return rewrite(graph, [Pass("short frequencies", ops.Rope, rule)])
