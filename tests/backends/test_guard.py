"""The guard's bounds, each from both sides."""

import numpy as np
import pytest

from ovenbird import InputError
from ovenbird import graph as g
from ovenbird.backends.batch import Batch, Span
from ovenbird.backends.cache import CacheLayout
from ovenbird.backends.guard import Guard
from ovenbird.backends.program import Limits
from ovenbird.formats.tensor import Tensor, TensorType
from ovenbird.graph import Axis, Graph
from tests.runtime.toy import GROUPS

LIMITS = Limits(tokens=4, sequences=2, context=64)
LAYOUT = CacheLayout((GROUPS["full"], GROUPS["state"], GROUPS["rolling"]), (5, 3, 9))


def table(rows):
    return g.constant(np.zeros((rows, 2), np.float32))


def span(tokens=(0,), start=0, full=(1,), state=(1,), rolling=(1,), outputs=1):
    return Span(tokens, start, [full, state, rolling], outputs)


def check(*spans):
    looked_up = {str(rows): g.get_rows(table(rows), g.tokens()) for rows in (20, 10, 30)}
    Guard(Graph(looked_up), LAYOUT, LIMITS).check(Batch(spans), None)


@pytest.mark.parametrize(
    ("allowed", "refused"),
    [
        ({"tokens": [9, 0]}, {"tokens": [10, 0]}),
        ({"tokens": [0, 1]}, {"tokens": [1, -1]}),
        ({"tokens": [0] * 4}, {"tokens": [0] * 5}),
        ({"tokens": [0], "start": 1, "outputs": 0}, {"tokens": [], "start": 1, "outputs": 0}),
        ({"start": 0}, {"start": -1}),
        ({"start": 63, "full": [1, 2]}, {"start": 64, "full": [1, 2, 3]}),
        ({"outputs": 1}, {"outputs": 2}),
        ({"outputs": 0}, {"outputs": -1}),
        ({"start": 31}, {"start": 32}),
        ({"full": [4]}, {"full": [5]}),
        ({"full": [0]}, {"full": [-1]}),
        ({"state": [2]}, {"state": [3]}),
        ({"state": [1]}, {"state": []}),
        ({"tokens": [0, 0], "state": [1]}, {"tokens": [0, 0], "state": [1, 2]}),
        ({"tokens": [0, 0], "rolling": [1, 2]}, {"tokens": [0, 0], "rolling": [1, 2, 3]}),
    ],
    ids=str,
)
def test_a_span_is_refused_just_past_each_bound(allowed, refused):
    check(span(**allowed))
    with pytest.raises(InputError):
        check(span(**refused))


def test_a_batch_has_a_bounded_number_of_spans_and_a_table_for_each_group():
    check()
    check(span(), span())
    with pytest.raises(InputError, match="3 spans"):
        check(span(), span(), span())
    with pytest.raises(ValueError, match="zip"):
        check(Span([0], 0, [[1], [1]]))


@pytest.fixture
def with_inputs():
    ids = g.input("ids", (Axis.TOKENS,), "int32")
    picks = g.input("picks", (Axis.OUTPUTS, 1), "int32")
    held = g.input("held", (2,), held=True)
    outputs = {str(rows): g.get_rows(table(rows), ids) for rows in (9, 5, 7)}
    outputs |= {"taken": g.take(g.get_rows(outputs["5"], g.output_rows()), picks), "held": g.scale(held, 2)}
    guard = Guard(Graph(outputs), LAYOUT, LIMITS)
    usual = {"ids": np.array([0, 4]), "picks": np.array([[1]]), "held": np.zeros(4)[::2]}

    def check(**changes):
        given = {key: value for key, value in (usual | changes).items() if value is not None}
        return guard.check(Batch([span([0, 0])]), given)

    return check


@pytest.mark.parametrize(
    "changes",
    [
        {"ids": [0, 5]},
        {"ids": [-1, 0]},
        {"ids": [0]},
        {"ids": [0.0, 1.0]},
        {"ids": None},
        {"picks": [[2]]},
        {"picks": [[1], [1]]},
        {"held": None},
        {"other": [1]},
    ],
    ids=str,
)
def test_a_wrong_input_is_refused_by_name(with_inputs, changes):
    with pytest.raises(InputError, match=repr(*changes)):
        with_inputs(**changes)


def test_inputs_become_contiguous_and_only_a_held_one_may_then_be_left_out(with_inputs):
    checked = with_inputs()
    assert [(a.dtype.name, a.flags.c_contiguous) for a in checked.values()] == [("int32", True)] * 2 + [
        ("float32", True)
    ]
    assert "held" not in with_inputs(held=None)
    with pytest.raises(InputError, match="'ids' is missing"):
        with_inputs(ids=None, picks=None, held=None)


def test_constant_indices_are_checked_once():
    def guard(index):
        ids = g.weight(Tensor.from_array("ids", np.array([index]), TensorType.I32))
        return Guard(Graph({"rows": g.get_rows(table(5), ids)}), LAYOUT, LIMITS)

    guard(4)
    with pytest.raises(InputError, match="constant"):
        guard(5)


def test_an_input_may_name_only_experts_that_exist():
    experts = g.constant(np.zeros((3, 2, 2), np.float32))
    product = g.mul_mat_id(experts, g.input("x", (1, 1, 2)), g.input("chosen", (1, 1), "int32"))
    guard = Guard(Graph({"product": product}), LAYOUT, LIMITS)
    guard.check(Batch(), {"x": np.zeros((1, 1, 2)), "chosen": [[2]]})
    with pytest.raises(InputError, match="from 0 to 2,"):
        guard.check(Batch(), {"x": np.zeros((1, 1, 2)), "chosen": [[3]]})
