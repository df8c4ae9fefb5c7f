import numpy as np
import pytest

from ovenbird import GraphError, run_graph
from ovenbird import graph as g
from ovenbird.graph.rewrite import Pass, rewrite

T = g.Axis.TOKENS
X, HEADS, FIXED = g.input("x", (T, 8)), g.input("heads", (T, 3, 8)), g.input("fixed", (4, 6))


def layer(weights, name="out", epsilon=1e-5):
    return g.Graph({"y": g.named(g.mul_mat(g.constant(weights), g.rms_norm(X, epsilon)), name)})


def test_identity_follows_ops_and_weights_but_not_names():
    ones = np.ones((2, 8))
    assert layer(ones).digest == layer(ones, name="other").digest
    assert len({layer(ones).digest, layer(2 * ones).digest, layer(ones, epsilon=1e-6).digest}) == 3


def test_a_node_tells_its_axis_and_origin():
    window = g.narrow(g.reshape(X, (T, 2, -1)), -1, 1, 3)
    assert (window.shape, window.dynamic_axis, window.view_origin, window.op.name) == ((T, 2, 2), T, X, "slice")


@pytest.mark.parametrize("device", ["reference", "cpu"])
def test_a_deep_graph_needs_no_deep_stack(device):
    x = FIXED
    for _ in range(3000):
        x = g.scale(x, 1, 1)
    assert (run_graph({"y": x}, {"fixed": np.zeros((4, 6))}, device=device)["y"] == 3000).all()


@pytest.mark.parametrize(
    "build",
    [
        lambda: g.add(X, FIXED),
        lambda: g.add(HEADS, g.input("row", (T,))),
        lambda: g.mul_mat(FIXED, X),
        lambda: g.reshape(X, (8, T)),
        lambda: g.reshape(FIXED, (5, -1)),
        lambda: g.permute(X, (1, 0)),
        lambda: g.narrow(X, 0, 0, 1),
        lambda: g.narrow(X, 1, 4, 9),
        lambda: g.view(FIXED, (4, 6), (6, 1), 1),
        lambda: g.write(FIXED, g.constant(np.ones((2, 3))), (2, 1)),
        lambda: g.concat([X, HEADS], 1),
        lambda: g.get_rows(FIXED, X),
        lambda: g.top_k(X, 9),
        lambda: g.unary("swish", X),
        lambda: g.rope(HEADS, g.positions(), [1.0] * 5, interleaved=False),
        lambda: g.attention(HEADS, *[g.input("k", (T, 2, 8))] * 2, scale=1, key="layer"),
        lambda: g.attention(HEADS, HEADS, HEADS, scale=1, within=range(4)),
        lambda: g.im2col(g.input("image", (1, 1, 2)), (3,)),
        lambda: g.constant(np.ones((2, 5)), "q8_0"),
        lambda: g.input("empty", (0, 2)),
        lambda: g.Graph({"a": X, "b": g.input("x", (T, 8))}),
        lambda: g.Graph({key: g.ssm_conv(X, g.constant(np.ones((8, 2))), key="same") for key in "ab"}),
    ],
)
def test_inputs_that_do_not_fit_are_refused(build):
    with pytest.raises(GraphError):
        build()


def merge_scales(node, absorbable):
    (inner,) = node.inputs
    if isinstance(inner.op, g.ops.Scale) and absorbable(inner):
        return g.scale(inner.inputs[0], inner.op.factor * node.op.factor)
    return None


def test_a_pass_rewrites_chains_keeps_layers_and_spares_shared_nodes():
    merge = Pass("merge scales", g.ops.Scale, merge_scales)
    inner = g.scale(X, 2)
    with g.in_layer(7):
        outer = g.scale(g.scale(inner, 3), 5)
    merged = rewrite(g.Graph({"y": outer}), [merge]).outputs["y"]
    assert (merged.op.factor, merged.inputs, merged.layer) == (30, (X,), 7)
    assert rewrite(g.Graph({"y": outer, "inner": inner}), [merge]).outputs["y"].inputs == (inner,)
