import numpy as np
import pytest

from ovenbird import InputError, run_graph
from ovenbird import graph as g
from tests.backends.op_cases import CASES, per_token, run_steps, values
from tests.support import DEVICES, relative_error

BACKENDS = ("cpu", "openvino")


def tolerance(name, key):
    """The cpu backend rounds activations to int8 before quantised weights, and OpenVINO may."""
    return (
        0.02
        if name.startswith("weights") and key != "rows"
        else 1e-3
        if "attention" in name or "keys" in name
        else 2e-5
    )


def assert_matches_reference(name, device, **options):
    graph = g.Graph(CASES[name]())
    actual, expected = run_steps(graph, device, **options), run_steps(graph, "reference")
    assert actual.keys() == expected.keys()
    for (key, sequence), rows in expected.items():
        assert relative_error(actual[key, sequence], rows) < tolerance(name, key), (key, sequence)


def test_the_cases_cover_every_op():
    used = {type(node.op) for build in CASES.values() for node in g.Graph(build()).nodes}
    assert set(g.ops.Op.__subclasses__()) - used == {g.ops.Input, g.ops.StoreKeys}  # only drafters have the second


@pytest.mark.parametrize("device", BACKENDS)
@pytest.mark.parametrize("name", CASES)
def test_matches_reference(name, device):
    assert_matches_reference(name, device)


@pytest.mark.parametrize("device", BACKENDS)
def test_bidirectional_attention_stays_within_each_sequence(device):
    q, k, v = (per_token(2, 16, seed=seed) for seed in range(3))
    graph = g.Graph({"out": g.attention(q, k, v, scale=0.25, key="layer")})
    together = run_steps(graph, device, [(40, 3, 9)])
    alone = run_steps(graph, "reference", [(40, 0, 0), (0, 3, 0), (0, 0, 9)])
    assert all(relative_error(together[key], rows) < 1e-3 for key, rows in alone.items())


@pytest.mark.parametrize("device", DEVICES)
def test_a_write_to_an_input_reaches_the_callers_array(device):
    array = values(4, 6)
    expected = array.copy()
    expected[:, 1] = 2 * array[0, :4]
    x = g.input("x", (4, 6))
    run_graph({"x": g.write(x, g.scale(g.view(x, (4,), (1,)), 2.0), (6,), 1)}, {"x": array}, device=device)
    np.testing.assert_array_equal(array, expected)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({}, "missing"),
        ({"ids": [0, 1]}, "must be int32"),
        ({"ids": [0, 5, 1]}, "from 0 to 4"),
        ({"other": [0]}, "no input"),
    ],
)
def test_bad_inputs_never_reach_a_backend(device, inputs, message):
    rows = g.get_rows(g.constant(values(5, 8)), g.input("ids", (3,), "int32"))
    with pytest.raises(InputError, match=message):
        run_graph({"rows": rows}, inputs, device=device)


MODES = [("reference", None), ("cpu", None), *(("openvino", mode) for mode in ("dynamic", "static", "stateful"))]
LENGTH = 150
OFFSETS = np.arange(LENGTH) - np.arange(LENGTH)[:, None]  # [queries, keys]


def assert_attends(device, mode, visible, bias=0.0, inputs=None, **variant):
    q, k, v = (values(LENGTH, 2, 16, seed=seed) for seed in range(3))
    nodes = [g.input(name, (g.Axis.TOKENS, 2, 16)) for name in "qkv"]
    graph = {"out": g.attention(*nodes, scale=0.25, key="layer", **variant)}
    actual = run_graph(graph, {"q": q, "k": k, "v": v, **(inputs or {})}, device=device, mode=mode)["out"]
    weights = np.exp(np.einsum("ihs,jhs->hij", q, k) * 0.25 + bias) * visible
    assert relative_error(actual, np.einsum("hij,jhs->ihs", weights / weights.sum(-1, keepdims=True), v)) < 1e-3


@pytest.mark.parametrize(("device", "mode"), MODES)
def test_a_radius_is_a_window_in_both_directions(device, mode):
    assert_attends(device, mode, abs(OFFSETS) <= 20, radius=20)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("lengths", [(1, 40, 7, 1, 101), (3,)])
def test_bounds_keep_each_run_of_rows_to_itself(lengths, device):
    stops = np.repeat(np.cumsum(lengths), lengths)
    inputs = {name: values(len(stops), 2, 16, seed=seed) for seed, name in enumerate("qkv")}
    nodes = [g.input(name, (g.Axis.TOKENS, 2, 16)) for name in inputs]
    graph = {"out": g.attention(*nodes, scale=0.25, bounds=g.input("bounds", (g.Axis.TOKENS, 2), "int32"))}
    bounds = np.stack([stops - np.repeat(lengths, lengths), stops], axis=1)
    actual = run_graph(graph, inputs | {"bounds": bounds}, device=device)["out"]
    weights = np.exp(np.einsum("ihs,jhs->hij", inputs["q"], inputs["k"]) * 0.25) * (stops == stops[:, None])
    expected = np.einsum("hij,jhs->ihs", weights / weights.sum(-1, keepdims=True), inputs["v"])
    assert relative_error(actual, expected) < 1e-3


def test_a_chunked_query_sees_back_to_the_start_of_its_chunk():
    chunks = np.arange(LENGTH) // 40
    assert_attends(
        "reference", None, (chunks == chunks[:, None]) & (OFFSETS <= 0), causal=True, window=40, chunked=True
    )


@pytest.mark.parametrize(("device", "mode"), MODES)
def test_every_query_can_be_kept_within_a_range(device, mode):
    assert_attends(device, mode, np.isin(np.arange(LENGTH), range(40, 135)), within=range(40, 135))


@pytest.mark.parametrize(("device", "mode"), MODES)
def test_a_relative_bias_holds_its_last_entries_beyond_its_ends(device, mode):
    table = values(2, 19)
    assert_attends(device, mode, True, table[:, OFFSETS.clip(-9, 9) + 9], relative_bias=g.constant(table))


@pytest.mark.parametrize(("device", "mode"), MODES)
def test_lookahead_lets_the_tokens_of_a_span_see_each_other(device, mode):
    ahead = np.zeros(LENGTH, np.int32)
    ahead[100:135] = range(34, -1, -1)
    ahead[[3, -2]] = 70, 2**31 - 1
    visible = (OFFSETS > -40) & (ahead[:, None] >= OFFSETS)
    lookahead = g.input("ahead", (g.Axis.TOKENS,), "int32")
    assert_attends(device, mode, visible, inputs={"ahead": ahead}, causal=True, window=40, lookahead=lookahead)


@pytest.mark.parametrize("device", DEVICES)
def test_each_pair_of_rope_follows_its_own_axis(device):
    x, positions = values(6, 2, 8), np.arange(18, dtype=np.int32).reshape(6, 3) * 9001
    frequencies, axes = np.array([1, 0.3, 0.1, 0.01]), [0, 1, 2, 0]
    nodes = g.input("x", (g.Axis.TOKENS, 2, 8)), g.input("at", (g.Axis.TOKENS, 3), "int32")
    graph = {"out": g.rope(*nodes, frequencies, interleaved=False, axes=axes)}
    turned = (x[..., :4] + 1j * x[..., 4:]) * np.exp(1j * positions[:, None, axes] * frequencies)
    actual = run_graph(graph, {"x": x, "at": positions}, device=device)["out"]
    assert relative_error(actual, np.concatenate([turned.real, turned.imag], -1)) < 1e-5
