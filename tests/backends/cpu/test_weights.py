"""Packed weights keep their exact values. Random bytes reach codes, signs and scales that no quantiser would."""

import numpy as np
import pytest

from ovenbird import graph as g
from ovenbird import run_graph
from ovenbird.backends.cpu.self_check import random_tensor
from ovenbird.backends.cpu.weights.packed import packed_size
from ovenbird.backends.cpu.weights.quants import ENCODINGS
from ovenbird.formats.quants import FLOAT_TYPES, FORMATS, loaded_bytes
from ovenbird.formats.tensor import TensorType

ROWS, COLUMNS = 70, 512
LOW_BIT = ["IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "TQ1_0", "TQ2_0", "Q1_0", "Q2_0"]


def random_weights(name):
    return random_tensor(TensorType[name], (ROWS, COLUMNS), np.random.default_rng(1))


def multiplied(tensor, x):
    product = g.mul_mat(g.weight(tensor), g.input("x", (g.Axis.TOKENS, COLUMNS)))
    return run_graph({"y": product}, {"x": x}, tokens=[0] * len(x), device="cpu")["y"]


@pytest.mark.parametrize("name", LOW_BIT)
def test_low_bit_types_are_read_exactly(name):
    tensor = random_weights(name)
    exact = tensor.to_array()
    rows = run_graph({"y": g.get_rows(g.weight(tensor), g.tokens())}, tokens=list(range(ROWS)), device="cpu")["y"]
    np.testing.assert_array_equal(rows, exact)
    identity = np.eye(COLUMNS, dtype=np.float32)
    np.testing.assert_allclose(multiplied(tensor, identity).T, exact, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("name", ["Q4_K", "Q6_K", "Q8_0", "IQ3_S", "F16"])
def test_every_number_of_tokens_gives_the_same_bits(name):
    tensor, x = random_weights(name), np.random.default_rng(0).standard_normal((13, COLUMNS), np.float32)
    together = multiplied(tensor, x)
    for count in range(1, 9):
        np.testing.assert_array_equal(multiplied(tensor, x[:count]), together[:count])


def test_a_huge_activation_leaves_the_rest_of_its_row_accurate():
    """Blocks' scales are multiples of one unit, which the largest of them sets."""
    tensor, x = random_weights("Q4_K"), np.random.default_rng(0).standard_normal((1, COLUMNS), np.float32)
    x[0, :32] = 0
    outlier = np.zeros_like(x)
    outlier[0, 0] = 5000
    rest = multiplied(tensor, x + outlier) - multiplied(tensor, outlier)
    exact = x @ tensor.to_array().T
    assert np.linalg.norm(rest - exact) < 0.015 * np.linalg.norm(exact)


@pytest.mark.parametrize("damage", [np.nan, np.inf])
def test_damaged_activations_reach_the_result(damage):
    x = np.ones((2, COLUMNS), np.float32)
    x[0, 100] = damage
    y = multiplied(random_weights("Q4_K"), x)
    assert not np.isfinite(y[0]).any()
    assert np.isfinite(y[1]).all()


def test_every_type_has_a_kernel_and_takes_the_memory_that_is_estimated():
    for kind in [*FORMATS, *FLOAT_TYPES]:
        tensor, encoding = random_weights(kind.name), ENCODINGS[kind.name]
        assert loaded_bytes(tensor) == ROWS * COLUMNS // encoding.values * packed_size(encoding), kind
        assert loaded_bytes(tensor) <= (1.23 if kind == TensorType.TQ1_0 else 1.09) * tensor.data.nbytes, kind
