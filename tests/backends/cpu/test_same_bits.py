"""A sequence's results do not depend on its companions, its chunks or the thread count."""

import numpy as np
import pytest

from ovenbird import graph as g
from tests.backends.op_cases import CASES, CONTEXT, MIXED_STEPS, run_steps

NAMES = [name for name in CASES if name not in ("convolutions", "computed_matrices")]
TOTALS = np.sum(MIXED_STEPS, axis=0).tolist()


def assert_same_bits(graph, **options):
    mixed = run_steps(graph, "cpu", **options)
    at_once = run_steps(graph, "cpu", np.diag(TOTALS).tolist(), threads=1, **options)
    one_by_one = run_steps(graph, "cpu", [(0, 1, 0)] * TOTALS[1], threads=3, **options)
    assert TOTALS[1] <= CONTEXT
    for other in (at_once, one_by_one):
        for key, rows in other.items():
            np.testing.assert_array_equal(rows, mixed[key], err_msg=str(key))


@pytest.mark.parametrize("name", NAMES)
def test_chunks_companions_and_threads_change_no_bit(name):
    assert_same_bits(g.Graph(CASES[name]()))


def test_the_quantised_cache_has_the_same_bits_too():
    assert_same_bits(g.Graph(CASES["attention-odd-sizes"]()), cache_type="q8_0")
