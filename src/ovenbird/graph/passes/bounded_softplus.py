"""For float16 devices, where exp(12) overflows: softplus(x) = relu(x) + softplus(-|x|)."""

from ovenbird import graph as g
from ovenbird.graph import Node, ops
from ovenbird.graph.rewrite import Pass


def _rule(node: Node, has_one_reader: object) -> Node | None:
    if node.op != ops.Unary("softplus"):
        return None
    (x,) = node.inputs
    positive = g.unary("relu", x)
    return g.add(positive, g.unary("softplus", g.sub(g.sub(x, positive), positive)))


BOUNDED_SOFTPLUS = Pass("bounded softplus", ops.Unary, _rule)
