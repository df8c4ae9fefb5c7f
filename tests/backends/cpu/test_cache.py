import ctypes
import mmap
import sys
from contextlib import closing

import numpy as np
import pytest

from ovenbird import graph as g
from ovenbird.backends import compile_graph
from ovenbird.backends.batch import Batch, Span
from ovenbird.base import reservation
from ovenbird.base.options import Options
from tests.backends.op_cases import CASES, run_steps
from tests.support import relative_error

TOKENS = list(range(90))


def program_for(**options):
    graph = g.Graph(CASES["attention-odd-sizes"]())
    return closing(compile_graph(graph, Options(cache_memory=1 << 20, **options), 100))


def test_the_quantised_cache_is_close_to_float16():
    graph = g.Graph(CASES["attention"]())
    actual, expected = run_steps(graph, "cpu", cache_type="q8_0"), run_steps(graph, "reference")
    assert all(1e-3 < relative_error(actual[key], rows) < 0.015 for key, rows in expected.items())


def test_rows_are_exported_in_the_canonical_layout():
    exported = []
    for device in ("cpu", "reference"):
        with program_for(device=device) as program:
            program.run(Batch([Span(TOKENS, 0, [[3, 1, 2]])]))
            exported.append(program.cache.read(0, [3, 1, 2], 5, 77))
    np.testing.assert_equal(*exported)


@pytest.mark.parametrize("cache_type", ["f16", "q8_0"])
def test_exported_and_copied_pages_continue_bit_for_bit(cache_type):
    with program_for(cache_type=cache_type) as program:
        cache = program.cache
        program.run(Batch([Span(TOKENS, 0, [[1, 2, 3]])]))
        cache.write(0, [4, 5, 6], 0, cache.read(0, [1, 2, 3], 0, 90))
        cache.copy(0, 3, 7)
        out = program.run(Batch([Span([9], 90, [table]) for table in ([1, 2, 3], [4, 5, 6], [1, 2, 7])]))["out"]
        np.testing.assert_array_equal(out[1:], out[[0, 0]])


def test_what_a_page_held_before_cannot_reach_a_result():
    with program_for() as program:
        batch = Batch([Span(TOKENS[:5], 0, [[1]], outputs=5)])
        clean = program.run(batch)["out"].copy()
        poison = {name: np.full_like(rows, np.nan) for name, rows in program.cache.read(0, [1], 0, 32).items()}
        program.cache.write(0, [1], 0, poison)
        np.testing.assert_array_equal(program.run(batch)["out"], clean)


class StrictMemory:
    """Windows' rules, enforced by `mprotect`: touching what was not committed ends the process."""

    committed = 0

    def __init__(self):
        self.regions = {}

    def reserve(self, size):
        region = mmap.mmap(-1, size)
        address = np.frombuffer(region, np.uint8).ctypes.data
        self.regions[address] = region
        return self._protect(address, size, 0) and address

    def commit(self, address, size):
        self.committed += size
        lead = address % mmap.PAGESIZE
        return self._protect(address - lead, lead + size, mmap.PROT_READ | mmap.PROT_WRITE)

    def release(self, address):
        del self.regions[address]

    def _protect(self, address, size, access):
        return ctypes.CDLL(None).mprotect(ctypes.c_void_p(address), ctypes.c_size_t(size), access) == 0


@pytest.mark.skipif(sys.platform == "win32", reason="every test of the cache has these rules there")
def test_the_cache_commits_only_the_pages_in_use(monkeypatch):
    monkeypatch.setattr(reservation, "_SYSTEM", system := StrictMemory())
    monkeypatch.setattr(reservation, "_STEP", 0)
    graph = g.Graph(CASES["attention-odd-sizes"]())
    with closing(compile_graph(graph, Options(cache_memory=1 << 30), 100)) as program:
        assert system.committed == 0
        program.run(Batch([Span(TOKENS, 0, [[2, 0, 1]])]))
        written = program.cache.read(0, [2, 0, 1], 0, 90)
        program.cache.copy(0, 2, 5)
        program.cache.write(0, [7, 8, 9], 0, written)
        np.testing.assert_equal(program.cache.read(0, [5, 8, 9], 0, 90), written)
        assert 0 < system.committed < 1 << 20
