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
    assert set(g.ops.Op.__subclasses__()) - used == {g.ops.Input}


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
