"""For float16 devices: a norm becomes the RMS norm of the centred row, whose lowering guards against overflow."""

from ovenbird import graph as g
from ovenbird.graph import Node, ops
from ovenbird.graph.rewrite import Pass


def _rule(node: Node, has_one_reader: object) -> Node:
    assert isinstance(node.op, ops.Norm)
    (x,) = node.inputs
    mean = g.sum_rows(g.scale(x, 1 / x.dim(-1)))  # divided first, since the sum itself may overflow
    return g.rms_norm(g.sub(x, mean), node.op.epsilon)


CENTRED_NORM = Pass("centred norm", ops.Norm, _rule)
