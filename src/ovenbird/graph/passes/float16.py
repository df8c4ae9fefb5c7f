"""Passes for float16 devices, whose sums and exponentials overflow early."""

from ovenbird import graph as g
from ovenbird.graph import Node, ops
from ovenbird.graph.rewrite import Pass


def _bounded_softplus(node: Node, has_one_reader: object) -> Node | None:
    """softplus(x) = relu(x) + softplus(-|x|), since exp(12) overflows."""
    if node.op != ops.Unary("softplus"):
        return None
    (x,) = node.inputs
    positive = g.unary("relu", x)
    return g.add(positive, g.unary("softplus", g.sub(g.sub(x, positive), positive)))


def _centred_norm(node: Node, has_one_reader: object) -> Node:
    """The RMS norm of the centred row, whose lowering guards against overflow."""
    assert isinstance(node.op, ops.Norm)
    (x,) = node.inputs
    mean = g.sum_rows(g.scale(x, 1 / x.dim(-1)))  # divided first, since the sum itself may overflow
    return g.rms_norm(g.sub(x, mean), node.op.epsilon)


BOUNDED_SOFTPLUS = Pass("bounded softplus", ops.Unary, _bounded_softplus)
CENTRED_NORM = Pass("centred norm", ops.Norm, _centred_norm)
