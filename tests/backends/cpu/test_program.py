import logging
import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest

from ovenbird import InputError, run_graph
from ovenbird import graph as g
from ovenbird.backends import compile_graph
from ovenbird.backends.batch import Batch, Span
from ovenbird.backends.cpu.limits import measure_machine
from ovenbird.base.disk_cache import DiskCache
from ovenbird.base.options import Options
from tests.backends.op_cases import CASES, constant, per_token, run_steps, values
from tests.support import relative_error

SMALL_GRAPH = """
import logging, sys, numpy as np, ovenbird
from ovenbird import graph as g
logging.basicConfig(level=logging.DEBUG)
print(ovenbird.run_graph({"y": g.scale(g.input("x", (3,)), 2)}, {"x": np.arange(3.0)}, cache_dir=sys.argv[1])["y"])
"""


def compiled(outputs, **options):
    return closing(compile_graph(g.Graph(outputs), Options(cache_memory=1 << 20, **options), 64))


def test_machine_code_is_cached_and_damage_means_a_recompile(tmp_path):
    def compilations():
        done = subprocess.run([sys.executable, "-c", SMALL_GRAPH, tmp_path], capture_output=True, text=True, check=True)
        assert done.stdout == "[0. 2. 4.]\n"
        return done.stderr.count("compiled ")

    assert compilations() > 2
    cut, flipped, *_ = (entry.path for entry in DiskCache(tmp_path).entries())
    cut.write_bytes(cut.read_bytes()[:100])
    flipped.write_bytes(flipped.read_bytes().replace(b"\0", b"\1", 1))
    assert compilations() == 2
    assert compilations() == 0


def test_mapped_weights_give_the_same_bits_and_are_packed_once(tmp_path, caplog):
    graph = g.Graph(CASES["weights-experts"]())
    expected = run_steps(graph, "cpu")
    with caplog.at_level(logging.INFO):
        for _ in range(2):
            np.testing.assert_equal(run_steps(graph, "cpu", map_weights=True, cache_dir=tmp_path), expected)
    assert caplog.text.count("packed") == 1


def test_a_held_input_lasts_until_it_is_given_again():
    keys = g.input("keys", (40, 1, 8), held=True)
    outputs = {"out": g.attention(per_token(2, 8), keys, g.scale(keys, 2), scale=1)}
    runs = [{"keys": values(40, 1, 8)}, None, {"keys": values(40, 1, 8, seed=1)}, None]
    with compiled(outputs) as program, compiled(outputs, device="reference") as reference:
        for token, inputs in enumerate(runs):
            batch = Batch([Span([token], 0, ())])
            assert relative_error(program.run(batch, inputs)["out"], reference.run(batch, inputs)["out"]) < 1e-5


def test_quantising_does_not_hide_a_nan():
    x = np.where(np.eye(32), np.nan, values(32, 32))
    product = g.mul_mat(constant(8, 32, encoding="q8_0"), g.input("x", (32, 32)))
    assert np.isnan(run_graph({"y": product}, {"x": x})["y"]).all()


def test_state_advances_when_its_output_is_not_wanted():
    outputs = {"other": per_token(3), "out": g.ssm_conv(per_token(4), constant(4, 3), key="conv")}
    with compiled(outputs) as program:
        program.run(Batch([Span([1, 2], 0, [[1]], outputs=0)]), None, ["other"])
        continued = program.run(Batch([Span([3], 2, [[1]])]))["out"].copy()
        np.testing.assert_array_equal(continued, program.run(Batch([Span([1, 2, 3], 0, [[2]])]))["out"][2:])


@pytest.mark.parametrize(
    "span",
    [
        Span([97], 0, [[1]]),
        Span([-1], 0, [[1]]),
        Span([1], 0, [[10**6]]),
        Span([1], 32, [[1]]),
        Span([1], 64, [[1, 2, 3]]),
        Span([1], 0, [[1]], outputs=2),
        Span([], 0, [[1]]),
    ],
)
def test_a_batch_that_would_leave_its_memory_is_refused(span):
    with compiled(CASES["attention"]()) as program, pytest.raises(InputError):
        program.run(Batch([span]))


def test_the_profile_has_each_kind_of_step():
    with compiled(CASES["attention"]()) as program:
        program.profile(True)
        program.run(Batch([Span([1, 2], 0, [[1]])]))
        seconds = program.profile(False)
    assert seconds.keys() == {"get_rows", "store keys", "attention"}
    assert min(seconds.values()) > 0


def test_the_machines_limits_can_be_measured(monkeypatch):
    monkeypatch.setattr("ovenbird.backends.cpu.limits._MAX_BYTES", 1 << 22)
    assert all(0 < limit < 1e14 for limit in measure_machine(1))  # a loop that LLVM had removed would be faster
