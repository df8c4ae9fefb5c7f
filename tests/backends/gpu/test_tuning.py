"""Every tile and arithmetic that the trial may choose is right, and the choice is remembered."""

from dataclasses import replace

import pytest

from ovenbird import graph as g
from ovenbird.backends.gpu import tuning
from ovenbird.backends.gpu.kernels.tiles import Tile
from ovenbird.backends.gpu.lowering.context import Tuning
from ovenbird.base.disk_cache import DiskCache
from tests.backends.gpu.test_ops import assert_matches_reference, slow
from tests.backends.op_cases import CASES, constant, per_token, stored_weight

TOLERANCES = {"float32": 2e-5, "float16": 0.003, "int8": 0.02}


@pytest.fixture
def real_device(device, monkeypatch):
    monkeypatch.setattr(device, "adapter", replace(device.adapter, kind="discrete"))
    return device


@slow
@pytest.mark.parametrize("name", ["weights-Q6_K", "weights-experts"])
@pytest.mark.parametrize("arithmetic", TOLERANCES)
@pytest.mark.parametrize("tile", tuning.TILES, ids=lambda tile: "-".join(map(str, tile)))
def test_each_tile_matches_reference(tile, arithmetic, name, gpu, use_tuning, unchecked):
    use_tuning(Tuning(tile, prompts=arithmetic))
    assert_matches_reference(CASES[name](), gpu, TOLERANCES[arithmetic], [(140,)])


@slow
@pytest.mark.parametrize("arithmetic", ["float16", "int8"])
def test_decoding_in_narrow_arithmetic_matches_reference(arithmetic, gpu, use_tuning, unchecked):
    """One dispatch has floats and two quantised types, whose 11 units are more than its slices.

    The activations are far beyond the range of float16.
    """
    use_tuning(Tuning(decoding=arithmetic))
    x = g.scale(per_token(11 * 64), 1e7)
    matrices = {"a": stored_weight("Q8_0", 40, 704), "b": constant(5, 704), "c": stored_weight("Q4_1", 33, 704)}
    outputs = {key: g.mul_mat(matrix, x) for key, matrix in matrices.items()}
    assert_matches_reference(outputs | CASES["weights-experts"](), gpu, TOLERANCES[arithmetic], [(1,), (6,)])


@pytest.mark.parametrize(("seconds", "chosen"), [(0.9, "float32"), (0.5, "int8")])
def test_an_arithmetic_that_rounds_must_be_clearly_faster(seconds, chosen, real_device, monkeypatch, tmp_path):
    times = {"float32": 1, "float16": 0.95, "int8": seconds}
    monkeypatch.setattr(tuning, "_prompt_seconds", lambda device, tile, arithmetic: times[arithmetic] / tile.threads)
    monkeypatch.setattr(tuning, "_decoding_seconds", lambda device, arithmetic: times[arithmetic])
    assert tuning.tune(real_device, DiskCache(tmp_path)) == Tuning(Tile(128, 64), chosen, chosen)


@slow
def test_the_trial_runs_once(real_device, monkeypatch, tmp_path):
    small = {"TILES": (Tile(),), "_PROMPT_TOKENS": 64, "_PROMPT_MATRIX": (64, 256), "_DECODING_MATRIX": (64, 256)}
    for name, value in small.items():
        monkeypatch.setattr(tuning, name, value)
    chosen = tuning.tune(real_device, DiskCache(tmp_path))
    monkeypatch.setattr(tuning, "_trial", None)
    assert tuning.tune(real_device, DiskCache(tmp_path)) == chosen
