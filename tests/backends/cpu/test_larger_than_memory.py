"""A mixture with a memory budget that is too small for it."""

import shutil
from contextlib import closing

import numpy as np
import pytest

from ovenbird import DeviceError
from ovenbird.backends.batch import Batch, Span
from ovenbird.backends.cpu import weight_store
from ovenbird.base.options import Options
from ovenbird.base.progress import listening
from ovenbird.formats.gguf import read_gguf
from ovenbird.loading.readers import load_model
from tests.support import fixture_path, unmap_dropped_files

MIXTURE = fixture_path("models/qwen3moe/model.gguf")


@pytest.fixture
def logits(tmp_path, monkeypatch):
    """A function that runs the mixture on a budget of so many bytes."""
    options = Options(device="cpu", threads=1, cache_dir=tmp_path, context_length=32, cache_memory=1 << 20)

    def run(free):
        monkeypatch.setenv("OVENBIRD_MEMORY", str(free))
        with closing(load_model(MIXTURE, options).compile(options)) as program:
            result = program.run(Batch([Span(list(range(10, 30)), 0, [[1]], 20)]))["logits"].copy()
        del program
        unmap_dropped_files()
        return result

    return run


def test_a_large_matrix_is_packed_for_mapping_in_pieces(logits, tmp_path, monkeypatch):
    expected = logits(free=1)
    (entry,) = tmp_path.glob("weights/*.entry")
    whole = entry.read_bytes()
    entry.unlink()
    sizes = []
    reserve = weight_store.reserve
    monkeypatch.setattr(weight_store, "reserve", lambda size, **how: sizes.append(size) or reserve(size, **how))
    monkeypatch.setattr(weight_store, "_PIECE_BYTES", 1)
    monkeypatch.setattr(weight_store, "_WRITTEN_BYTES", 20_000)
    np.testing.assert_array_equal(logits(free=1), expected)
    assert entry.read_bytes() == whole
    assert 2 * max(sizes) < max(tensor.nbytes for tensor in read_gguf(MIXTURE).tensors.values())


def test_the_experts_are_packed_once_to_disk_and_give_the_same_bits(logits, tmp_path, monkeypatch):
    expected = logits(free=1 << 30)
    assert not list(tmp_path.glob("weights/*.entry"))
    heard = []
    with listening(lambda *report: heard.append(report)):
        np.testing.assert_array_equal(logits(free=1), expected)
        (entry,) = tmp_path.glob("weights/*.entry")
        assert heard[-1] == ("Packing weights into the cache", entry.stat().st_size, entry.stat().st_size)
        heard.clear()
        np.testing.assert_array_equal(logits(free=1), expected)
        assert not heard
    whole = entry.stat().st_size
    entry.write_bytes(entry.read_bytes()[:-1])
    np.testing.assert_array_equal(logits(free=1), expected)

    entry.unlink()
    monkeypatch.setattr(weight_store, "_DENSE_SHARE", 1)  # a tiny mixture is mostly dense
    np.testing.assert_array_equal(logits(free=whole), expected)
    (experts,) = tmp_path.glob("weights/*.entry")
    assert experts.stat().st_size < 0.8 * whole

    experts.unlink()
    full = shutil.disk_usage(tmp_path)._replace(free=10)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: full)
    with pytest.raises(DeviceError, match=r"do not fit in memory.*GB are free.*cache_dir"):
        logits(free=1)
    assert not list(tmp_path.glob("weights/*.entry"))
