import numpy as np
import pytest

from ovenbird import graph as g
from ovenbird import run_graph
from ovenbird.backends.openvino import support
from ovenbird.backends.openvino.translate import LOWERINGS
from ovenbird.base.options import MODES
from tests.backends.op_cases import CASES, values
from tests.backends.test_ops import assert_matches_reference


def test_the_table_has_every_op():
    # `StoreKeys` belongs to a model's own drafter, which this device refuses.
    assert set(g.ops.Op.__subclasses__()) - set(LOWERINGS) == {g.ops.Weight, g.ops.NgramIds, g.ops.StoreKeys}


def test_an_attribute_that_no_lowering_knows_is_left_to_cpu(monkeypatch):
    (node,) = CASES["latent_attention"]().values()
    assert support.translatable(node)
    monkeypatch.setitem(support._ATTRIBUTES, g.ops.KVSlot, "key heads key_size value_size window")
    assert not support.translatable(node)
    assert_matches_reference("latent_attention", "openvino")


@pytest.mark.peers
@pytest.mark.parametrize("mode", ["static", "stateful"])
@pytest.mark.parametrize("name", [name for name in CASES if not name.startswith("weights")])
def test_ops_match_reference_in_the_other_modes(name, mode):
    assert_matches_reference(name, "openvino", mode=mode, threads=1)


def test_rounding_to_float16_is_exact_for_every_exponent():
    halves = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    ties = (halves[:-1] + halves[1:]) / 2
    x = np.concatenate(
        [halves, -ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), np.float32([65519, 65520, -1e9])]
    )
    rounded = run_graph({"y": g.unary("round_f16", g.input("x", x.shape))}, {"x": x}, device="openvino")["y"]
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(rounded, x.astype(np.float16))


@pytest.mark.parametrize("options", [*({"mode": mode} for mode in MODES), {"offload_layers": 1}], ids=str)
def test_a_graph_with_no_model_around_it(options):
    """Views, writes, positions of its own, and outputs that are only an input or a constant."""
    x, rows, places = g.input("x", (4, 6)), g.input("rows", (3, 1, 8)), g.input("places", (3,), "int32")
    with g.in_layer(0):
        written = g.write(x, g.scale(g.view(x, (2, 2), (7, 2), 1), 2.0), (12, 1), 3)
    with g.in_layer(1):
        twice = g.write(written, g.view(written, (4,), (0,), 3), (6,), 5)
    turned = g.rope(rows, places, [1, 0.1], interleaved=True, magnitude=2)
    outputs = {"twice": twice, "turned": turned, "same": g.reshape(rows, (3, 1, 8)), "constant": g.constant([1, 2])}
    ours, theirs = ({"x": values(4, 6), "rows": values(3, 1, 8), "places": [9, 0, 4]} for _ in range(2))
    actual = run_graph(outputs, ours, device="openvino", **options)
    for key, expected in run_graph(outputs, theirs, device="reference").items():
        np.testing.assert_allclose(actual[key], expected, atol=1e-5)
    assert (ours["x"] == theirs["x"]).all() and (ours["x"] != values(4, 6)).any()


def test_the_delta_rule_stays_stable_when_every_key_is_the_same():
    """As in a long run of one token, where a series for the triangle's inverse would cancel catastrophically."""
    count, key = 150, values(1, 1, 16) / np.linalg.norm(values(1, 1, 16))
    shapes = {"k": (1, 16), "v": (2, 8), "gate": (2,), "beta": (2,)}
    k, v, gate, beta = (g.input(name, (g.Axis.TOKENS, *shape)) for name, shape in shapes.items())
    inputs = {"k": key.repeat(count, 0), "v": values(count, 2, 8), "beta": np.full((count, 2), 0.99)}
    inputs["gate"] = np.tile([-1e-4, -300], (count, 1))
    outputs = {"y": g.gated_delta_net(k, k, v, gate, beta, key="state")}
    actual, expected = (run_graph(outputs, inputs, device=device)["y"] for device in ("openvino", "reference"))
    np.testing.assert_allclose(actual, expected, atol=1e-5)
