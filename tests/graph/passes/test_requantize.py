import numpy as np
import pytest

from ovenbird import graph as g
from ovenbird import run_graph
from ovenbird.base.options import REQUANTIZE_SCHEMES
from ovenbird.formats.quants import split_blocks
from ovenbird.graph.passes.requantize import requantize
from ovenbird.graph.rewrite import rewrite
from tests.support import relative_error

VALUES = np.random.default_rng(0).standard_normal((300, 384), np.float32)
VALUES[7] = 0


@pytest.mark.parametrize(
    ("scheme", "columns", "group", "error"),
    [("q4_128", 384, 128, 0.12), ("q4_128", 96, 96, 0.12), ("q4_row", 384, 384, 0.14), ("q8_row", 384, 384, 0.01)],
)
def test_after_is_near_before_with_one_scale_to_a_group(scheme, columns, group, error):
    table = g.constant(VALUES[:, :columns], "q8_0")
    rows = g.get_rows(table, g.tokens())
    before = g.Graph({"rows": rows, "logits": g.mul_mat(table, rows)})
    after = rewrite(before, [requantize(scheme)])
    new, old = (run_graph(graph, tokens=range(20), device="reference") for graph in (after, before))
    assert (new["rows"] == old["rows"]).all() and 0 < relative_error(new["logits"], old["logits"]) < error
    scales = split_blocks(after.outputs["logits"].inputs[0].op.tensor).scales.reshape(-1, group // 32)
    assert (scales == scales[:, :1]).all()


def test_each_scheme_has_a_digest_of_its_own():
    graph = g.Graph({"y": g.mul_mat(g.constant(VALUES, "f16"), g.input("x", (384,)))})
    assert len({graph.digest, *(rewrite(graph, [requantize(scheme)]).digest for scheme in REQUANTIZE_SCHEMES)}) == 4


@pytest.mark.parametrize(
    "matrix", [g.constant(VALUES, "f32"), g.constant(VALUES[:, :40], "f16"), g.input("matrix", (3, 128))], ids=repr
)
def test_routers_odd_widths_and_inputs_are_left_alone(matrix):
    graph = g.Graph({"y": g.mul_mat(matrix, g.input("x", matrix.shape[1:]))})
    assert rewrite(graph, [requantize("q4_128")]) is graph
