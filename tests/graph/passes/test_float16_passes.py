import numpy as np
import pytest

from ovenbird import graph as g
from ovenbird import run_graph
from ovenbird.graph.passes.float16 import BOUNDED_SOFTPLUS, CENTRED_NORM
from ovenbird.graph.rewrite import rewrite

X = g.input("x", (g.Axis.TOKENS, 3, 37))
INPUTS = {"x": np.random.default_rng(0).normal(5, 40, (4, 3, 37)).astype(np.float32)}


@pytest.mark.parametrize(("one", "node"), [(BOUNDED_SOFTPLUS, g.unary("softplus", X)), (CENTRED_NORM, g.norm(X, 0.5))])
def test_after_equals_before(one, node):
    before = g.Graph({"y": node})
    after = rewrite(before, [one])
    assert after.outputs["y"].op != node.op
    np.testing.assert_allclose(*(run_graph(x, INPUTS, device="reference")["y"] for x in (after, before)), atol=1e-5)


def test_softplus_sees_no_positive_value_afterwards():
    after = rewrite(g.Graph({"y": g.unary("softplus", X)}), [BOUNDED_SOFTPLUS])
    (softplus,) = (node for node in after.nodes if node.op.name == "softplus")
    assert run_graph({"argument": softplus.inputs[0]}, INPUTS, device="reference")["argument"].max() <= 0


def test_other_activations_and_norms_are_left_alone():
    graph = g.Graph({"y": g.rms_norm(g.unary("exp", g.unary("silu", X)), 1e-6)})
    assert rewrite(graph, [BOUNDED_SOFTPLUS, CENTRED_NORM]) is graph
