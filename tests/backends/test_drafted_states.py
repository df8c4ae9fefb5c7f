"""A span that ends in a draft keeps the recurrent state after each drafted token."""

from contextlib import closing

import numpy as np
import pytest

from ovenbird import InputError
from ovenbird import graph as g
from ovenbird.backends import compile_graph
from ovenbird.backends.batch import Batch, Span
from ovenbird.base.options import Options
from tests.backends.op_cases import CASES

TOKENS = [3, 35, 8, 61, 17, 90, 35, 4, 22]


def program_of(case, device):
    return closing(compile_graph(g.Graph(CASES[case]()), Options(device=device, threads=2, cache_memory=8 << 20), 64))


@pytest.mark.parametrize("device", ["cpu", "reference"])
@pytest.mark.parametrize("case", ["ssm_conv", "ssm_scan", "gated_delta_net", "ngram_ids"])
@pytest.mark.parametrize(("start", "certain"), [(0, 1), (0, 6), (4, 5)])
def test_each_state_is_that_of_a_run_which_stopped_there(device, case, start, certain):
    pages = list(range(2, 3 + len(TOKENS) - certain))
    with program_of(case, device) as program:

        def run(first, stop, table):
            outputs = program.run(Batch([Span(TOKENS[first:stop], first, [table], stop - first)]))
            return [array.copy() for array in outputs.values()]

        if start:
            run(0, start, pages[:1])
        drafted = run(start, len(TOKENS), pages)
        for stop, page in enumerate(pages, certain):
            plain = run(0, stop, [1])
            [state], [expected] = (program.cache.read(0, [each], 0, 0).values() for each in (page, 1))
            np.testing.assert_array_equal(state, expected)
        for ours, theirs in zip(drafted, plain, strict=True):
            np.testing.assert_array_equal(ours, theirs[start:])


def test_more_states_than_tokens_are_refused():
    with program_of("ssm_conv", "cpu") as program, pytest.raises(InputError, match="states"):
        program.run(Batch([Span([1, 2], 0, [[1, 2, 3]])]))
