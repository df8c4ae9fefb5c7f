"""The tests that every backend passes, on a GPU. Those marked `peers` are only slow."""

import numpy as np
import pytest

from ovenbird import graph as g
from tests.backends import test_drafted_states as drafted
from tests.backends import test_ops as common
from tests.backends.op_cases import CASES, CONTEXT, attention, constant, per_token, run_steps
from tests.support import relative_error

QUICK = ("row_ops", "attention", "gated_delta_net", "weights-Q4_K")
slow = pytest.mark.peers


def assert_matches_reference(outputs, gpu, tolerance, *steps):
    graph = g.Graph(outputs)
    actual = run_steps(graph, gpu, *steps)
    expected = run_steps(graph, "reference", *steps)
    assert actual.keys() == expected.keys()
    for key, rows in expected.items():
        assert relative_error(actual[key], rows) < tolerance, key


@pytest.mark.parametrize("name", [pytest.param(name, marks=() if name in QUICK else slow) for name in CASES])
def test_matches_reference(name, gpu, features):
    """Unlike cpu, it does not round the activations of a quantised product."""
    assert_matches_reference(CASES[name](), gpu, 1e-3 if "attention" in name or "keys" in name else 2e-5)


@slow
@pytest.mark.parametrize("name", ["attention", "attention_with_a_bias_and_sinks_per_token", "sparse_attention"])
def test_attention_that_is_split_along_the_context(name, gpu, features, monkeypatch):
    monkeypatch.setattr("ovenbird.backends.gpu.kernels.attention._UNSPLIT_CONTEXT", 16)
    assert_matches_reference(CASES[name](), gpu, 1e-3, [(CONTEXT - 9, 3), (1, 1), (6, 2)])


@slow
def test_heads_that_are_wider_than_a_workgroup(gpu):
    assert_matches_reference(attention(3, 1, 576, 515), gpu, 1e-3, [(70,), (1,)])


@slow
@pytest.mark.parametrize("name", ["attention-window", "attention_with_sinks", "sparse_attention", "latent_attention"])
def test_a_long_context(name, gpu, monkeypatch):
    """Each segment of the context then has several tiles."""
    monkeypatch.setattr("tests.backends.op_cases.CONTEXT", 1200)
    assert_matches_reference(CASES[name](), gpu, 1e-3, [(1100,), (1,), (3,)])


@slow
def test_a_recurrence_of_a_real_size(gpu, monkeypatch):
    monkeypatch.setattr("tests.backends.op_cases.CONTEXT", 512)
    q, k = (g.scale(g.rms_norm(per_token(1, 128, seed=seed), 1e-6), 128**-0.5) for seed in (1, 2))
    gate, beta = g.scale(g.unary("softplus", per_token(2)), -0.1), g.unary("sigmoid", per_token(2, seed=1))
    outputs = {"out": g.gated_delta_net(q, k, per_token(2, 128), gate, beta, key="state")}
    assert_matches_reference(outputs, gpu, 2e-5, [(511,), (1,)])


@slow
def test_what_is_added_to_a_product_may_be_its_sibling(gpu):
    x = per_token(64)
    first, second, third = (g.mul_mat(constant(64, 64, seed=seed), x) for seed in range(3))
    outputs = {"both": g.add(first, second), "residual": g.add(x, third)}
    assert_matches_reference(outputs, gpu, 2e-5, [(1,), (20,)])


@slow
def test_a_gate_is_fused_only_where_nothing_else_needs_it(gpu):
    x = per_token(64)

    def product(seed, rows=40):
        return g.mul_mat(constant(rows, 64, seed=seed), x)

    needed = g.unary("silu", product(0))
    outputs = {
        "needed": needed,
        "unfused": g.mul(needed, product(1)),
        "fused": g.mul(product(2), g.unary("gelu", product(3))),
        "broadcast": g.mul(g.unary("sigmoid", product(4, 1)), product(5)),
    }
    assert_matches_reference(outputs, gpu, 2e-5, [(1,), (3,), (20,)])


@slow
def test_stacks_and_computed_matrices_that_take_several_tiles(gpu):
    stack = g.mul_mat(g.unary("tanh", constant(2, 70, 96)), constant(2, 45, 96))
    transposed = g.permute(constant(41, 70), (1, 0))
    assert_matches_reference({"stack": stack, "matrix": g.mul_mat(transposed, per_token(41))}, gpu, 2e-5, [(45,)])


@slow
def test_merged_kernels_with_rows_of_every_shape(gpu, features):
    """Each result is the next one's input. They take more buffers than one dispatch can bind."""
    x = per_token(2400)
    outputs = {}
    for seed, rows in enumerate((1, 2, 20, 300, 3, 75, 1, 8)):
        heads = g.reshape(x, (g.Axis.TOKENS, rows, -1))
        normed = g.mul(g.norm(heads, 1e-5), constant(heads.dim(2), seed=seed))
        x = g.add(x, g.reshape(normed, x.shape))
        outputs[f"sums {seed}"] = g.sum_rows(g.unary("abs", normed))
    assert_matches_reference(outputs | {"x": x}, gpu, 2e-5, [(1,), (3,)])


@slow
@pytest.mark.parametrize("name", ["attention", "attention-odd-sizes", "latent_attention", "sparse_attention"])
def test_a_quantised_cache_rounds_as_on_cpu(name, gpu):
    graph = g.Graph(CASES[name]())
    expected = run_steps(graph, "cpu", cache_type="q8_0")
    for key, rows in run_steps(graph, gpu, cache_type="q8_0").items():
        assert relative_error(rows, expected[key]) < 1e-3


@slow
def test_a_dispatch_may_have_more_workgroups_than_a_side_of_the_grid(gpu):
    x = np.arange(33000 * 64, dtype=np.float32).reshape(-1, 64)
    doubled = common.run_graph({"y": g.scale(g.input("x", x.shape), 2.0)}, {"x": x}, device=gpu)["y"]
    np.testing.assert_array_equal(doubled, 2 * x)


@slow
@pytest.mark.parametrize(
    "test",
    [
        common.test_a_radius_is_a_window_in_both_directions,
        common.test_every_query_can_be_kept_within_a_range,
        common.test_a_relative_bias_holds_its_last_entries_beyond_its_ends,
        common.test_lookahead_lets_the_tokens_of_a_span_see_each_other,
    ],
)
def test_the_masks_of_attention(test, gpu):
    test(gpu, None)


@slow
@pytest.mark.parametrize(
    "test",
    [
        common.test_bidirectional_attention_stays_within_each_sequence,
        common.test_a_write_to_an_input_reaches_the_callers_array,
        common.test_each_pair_of_rope_follows_its_own_axis,
    ],
)
def test_what_the_cases_leave_out(test, gpu):
    test(gpu)


@slow
@pytest.mark.parametrize("case", ["ssm_conv", "ssm_scan", "gated_delta_net", "ngram_ids"])
def test_a_state_is_kept_after_each_drafted_token(case, gpu):
    drafted.test_each_state_is_that_of_a_run_which_stopped_there(gpu, case, 4, 6)
