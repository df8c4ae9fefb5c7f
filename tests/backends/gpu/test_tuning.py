"""Every tile that the trial may choose is right, and the choice is remembered."""

from dataclasses import replace

import pytest

from ovenbird.backends.gpu import tuning
from ovenbird.backends.gpu.kernels.tiles import Tile
from ovenbird.base.disk_cache import DiskCache
from tests.backends.gpu.test_ops import assert_matches_reference, slow
from tests.backends.op_cases import CASES


@pytest.fixture
def real_device(device, monkeypatch):
    monkeypatch.setattr(device, "adapter", replace(device.adapter, kind="discrete"))
    return device


@slow
@pytest.mark.parametrize("name", ["weights-Q6_K", "weights-experts"])
@pytest.mark.parametrize("tile", tuning.TILES, ids=lambda tile: "-".join(map(str, tile)))
def test_each_tile_matches_reference(tile, name, gpu, use_tile):
    use_tile(tile)
    assert_matches_reference(CASES[name](), gpu, 0.02 if tile.packed else 2e-5, [(140,)])


@pytest.mark.parametrize(("packed_seconds", "packed"), [(0.9, False), (0.5, True)])
def test_a_tile_that_rounds_must_be_clearly_faster(packed_seconds, packed, real_device, monkeypatch, tmp_path):
    def seconds(device, tile):
        return (packed_seconds if tile.packed else 1) / tile.threads

    monkeypatch.setattr(tuning, "_seconds", seconds)
    assert tuning.choose_tile(real_device, DiskCache(tmp_path)) == Tile(128, 64, packed)


@slow
def test_the_trial_runs_once(real_device, monkeypatch, tmp_path):
    for name, size in {"_TOKENS": 64, "_ROWS": 64, "_COLUMNS": 256}.items():
        monkeypatch.setattr(tuning, name, size)
    chosen = tuning.choose_tile(real_device, DiskCache(tmp_path))
    monkeypatch.setattr(tuning, "_seconds", None)
    assert tuning.choose_tile(real_device, DiskCache(tmp_path)) == chosen in tuning.TILES
