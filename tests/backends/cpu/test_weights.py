"""Packed weights keep their exact values. Random bytes reach codes, signs and scales that no quantiser would."""

from itertools import product

import numpy as np
import pytest

from ovenbird import graph as g
from ovenbird import run_graph
from ovenbird.backends.cpu.packed import packed_size
from ovenbird.backends.shared.weights.quants import ENCODINGS
from ovenbird.backends.shared.weights.samples import random_tensor
from ovenbird.formats.quants import WEIGHT_TYPES, loaded_bytes
from ovenbird.formats.tensor import Tensor, TensorType
from tests.backends.op_cases import CHECKPOINT_TYPES
from tests.support import relative_error

ROWS, COLUMNS = 70, 512
K_TYPES = ["Q3_K", "Q4_K", "Q5_K", "Q6_K"]
LOW_BIT = ["IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "TQ1_0", "TQ2_0", "Q1_0", "Q2_0"]


def random_weights(name):
    return random_tensor(TensorType[name], (ROWS, COLUMNS), np.random.default_rng(1))


def multiplied(tensor, x):
    y = g.mul_mat(g.weight(tensor), g.input("x", (g.Axis.TOKENS, COLUMNS)))
    return run_graph({"y": y}, {"x": x}, tokens=[0] * len(x), device="cpu")["y"]


def slow_unless_common(name):
    """Each type's kernels take seconds to compile."""
    return name if name in ("INT4_G128", "FP8_G128", "NVFP4") else pytest.param(name, marks=pytest.mark.peers)


@pytest.mark.parametrize("name", [*LOW_BIT, *map(slow_unless_common, CHECKPOINT_TYPES)])
def test_rarer_types_are_read_exactly(name):
    tensor = random_weights(name)
    exact = tensor.to_array()
    rows = run_graph({"y": g.get_rows(g.weight(tensor), g.tokens())}, tokens=list(range(ROWS)), device="cpu")["y"]
    np.testing.assert_array_equal(rows, exact)
    identity = np.eye(COLUMNS, dtype=np.float32)
    np.testing.assert_allclose(multiplied(tensor, identity).T, exact, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("name", ["Q4_K", "Q6_K", "Q8_0", "IQ3_S", "F16", "INT4_G128", "FP8_G128"])
def test_every_number_of_tokens_gives_the_same_bits(name):
    tensor, x = random_weights(name), np.random.default_rng(0).standard_normal((200, COLUMNS), np.float32)
    together = multiplied(tensor, x)
    for count in (*range(1, 9), 97):
        np.testing.assert_array_equal(multiplied(tensor, x[:count]), together[:count])


@pytest.mark.parametrize(
    ("name", "size", "neighbours"), [("Q4_0", 5000, 32), ("Q4_K", 5000, 256), ("Q4_K", 50, 32), ("Q6_K", 50, 32)]
)
def test_a_large_activation_leaves_the_rest_of_its_row_accurate(name, size, neighbours):
    """Only its `neighbours` share its step."""
    tensor, x = random_weights(name), np.random.default_rng(0).standard_normal((1, COLUMNS), np.float32)
    x[0, :neighbours] = 0
    outlier = np.zeros_like(x)
    outlier[0, 0] = size
    rest = multiplied(tensor, x + outlier) - multiplied(tensor, outlier)
    exact = x @ tensor.to_array().T
    assert np.linalg.norm(rest - exact) < 0.015 * np.linalg.norm(exact)


@pytest.mark.parametrize("name", K_TYPES)
def test_k_types_are_multiplied_exactly(name):
    tensor = random_weights(name)
    identity = np.eye(COLUMNS, dtype=np.float32)
    np.testing.assert_allclose(multiplied(tensor, identity).T, tensor.to_array(), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", K_TYPES)
def test_the_largest_integer_sums_do_not_overflow(name):
    """Every integer is at an end of its range, and meets activations that are all equal or only in one half."""

    def filled(field, integer, factor):
        if field.name in ("d", "m"):
            return np.float16(0.01).tobytes()
        return bytes([integer if field.recoded else factor] * field.size)

    extremes = list(product((0x00, 0xFF), (0x7F, 0x80, 0xFF)))
    data = b"".join(filled(field, *extreme) for extreme in extremes for field in 2 * ENCODINGS[name].fields)
    tensor = Tensor("extreme", TensorType[name], (len(extremes), COLUMNS), np.frombuffer(data, np.uint8))
    first_halves = np.arange(COLUMNS) % 32 < 16
    x = np.array([np.ones(COLUMNS), first_halves, ~first_halves], np.float32)
    x = np.concatenate([x, -x])
    np.testing.assert_allclose(multiplied(tensor, x), x @ tensor.to_array().T, rtol=0.02)


@pytest.mark.parametrize("name", ["Q4_0", "Q4_K"])
@pytest.mark.parametrize("damage", [np.nan, np.inf])
def test_damaged_activations_reach_the_result(damage, name):
    x = np.ones((2, COLUMNS), np.float32)
    x[0, 100] = damage
    y = multiplied(random_weights(name), x)
    assert not np.isfinite(y[0]).any()
    assert np.isfinite(y[1]).all()


def test_experts_and_siblings_may_differ_in_how_they_round_activations():
    random = np.random.default_rng(0)
    x = g.input("x", (g.Axis.TOKENS, COLUMNS))
    ids = g.top_k(g.narrow(x, 1, 0, 3), 2)
    hidden = g.reshape(x, (g.Axis.TOKENS, 1, COLUMNS))
    outputs = {}
    for name in ("Q4_K", "Q8_0", "Q6_K"):
        outputs[f"dense {name}"] = g.mul_mat(g.weight(random_weights(name)), x)
        experts = g.weight(random_tensor(TensorType[name], (3, 256, COLUMNS), random))
        outputs[name] = g.mul_mat_id(experts, hidden, ids)
    down = g.weight(random_tensor(TensorType.Q4_K, (3, ROWS, 256), random))
    outputs["down"] = g.mul_mat_id(down, g.add(outputs["Q4_K"], outputs["Q8_0"]), ids)
    inputs = {"x": random.standard_normal((170, COLUMNS), np.float32)}  # so that an expert takes several calls
    actual, expected = (run_graph(outputs, inputs, tokens=[0] * 170, device=each) for each in ("cpu", "reference"))
    for key, rows in expected.items():
        assert relative_error(actual[key], rows) < 0.015, key


def test_every_type_has_a_kernel_and_takes_the_memory_that_is_estimated():
    for kind in WEIGHT_TYPES:
        tensor, encoding = random_weights(kind.name), ENCODINGS[kind.name]
        assert loaded_bytes(tensor) == ROWS * COLUMNS // encoding.values * packed_size(encoding), kind
        assert loaded_bytes(tensor) <= (1.23 if kind == TensorType.TQ1_0 else 1.09) * tensor.data.nbytes, kind
