"""Matrices with a factor or with shuffled columns, and tensors that are computed as they are read."""

import numpy as np
import pytest

from ovenbird import ModelError
from ovenbird.backends.shared.weights.samples import random_tensor
from ovenbird.formats.adjusted import Adjusted, with_adjustments
from ovenbird.formats.derived import widened, with_columns, with_rows
from ovenbird.formats.tensor import Tensor, TensorType

RANDOM = np.random.default_rng(0)
STACK = random_tensor(TensorType.NVFP4, (3, 5, 128), RANDOM)
FACTORS = np.array([0.5, 3, -2], np.float32)
ORDERS = np.array([RANDOM.permutation(128) for _ in FACTORS])


def joined(**companions):
    tensors = {f"a.{name}": Tensor.from_array(f"a.{name}", values) for name, values in companions.items()}
    return with_adjustments({"a.weight": STACK, **tensors}, "model.gguf")


def test_every_part_of_a_stack_has_its_true_values():
    expected = np.empty(STACK.shape, np.float32)
    for matrix, stored, factor, order in zip(expected, STACK.to_array(), FACTORS, ORDERS, strict=True):
        matrix[:, order] = stored * factor
    (tensor,) = joined(scale=FACTORS, order=ORDERS, input_scale=FACTORS).values()
    np.testing.assert_array_equal(tensor.to_array(), expected)
    np.testing.assert_array_equal(tensor.take(np.array([2, 0])).to_array(), expected[[2, 0]])
    np.testing.assert_array_equal(widened(tensor).to_array(), expected)
    for start, stop in ((0, 5), (6, 9), (3, 12)):
        np.testing.assert_array_equal(tensor.slice_rows(start, stop).to_array(), expected.reshape(15, -1)[start:stop])


@pytest.mark.parametrize("companion", [{"scale": FACTORS[:2]}, {"order": ORDERS + 1}, {"order": ORDERS // 2}])
def test_a_damaged_companion_is_named(companion):
    with pytest.raises(ModelError, match=f"model.gguf: tensor 'a.{next(iter(companion))}'"):
        joined(**companion)


@pytest.mark.parametrize("is_shuffled", [False, True])
def test_rows_and_columns_move_without_a_change_of_type(is_shuffled):
    plain = STACK.slice_rows(0, 5)
    matrix = Adjusted(
        "a", plain.type, plain.shape, plain.stored, None, FACTORS[:1], ORDERS[:1] if is_shuffled else None
    )
    values = matrix.to_array()
    by_blocks = np.roll(np.arange(128), 64)
    rows = np.array([4, 0, 2])
    for order in (by_blocks, ORDERS[1]):
        moved = with_columns(with_rows(matrix, rows), order)
        assert moved.type == matrix.type
        assert (moved.orders is None) == (order is by_blocks and not is_shuffled)
        np.testing.assert_array_equal(moved.slice_rows(1, 3).to_array(), values[rows[1:]][:, order])
