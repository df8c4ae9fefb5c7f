import numpy as np
import pytest

from ovenbird import ModelError
from ovenbird.base.disk_cache import DiskCache
from ovenbird.formats.open_file import OpenFile
from ovenbird.litert.backend import prepared
from ovenbird.litert.formats.bundle import read_bundle
from tests.litert.formats import writers
from tests.support import fixture_path, unmap_dropped_files


def first_logits(path, folder):
    model = read_bundle(OpenFile(path)).model.decoder
    call = prepared.open_graph(model, ["decode"], DiskCache(folder), threads=1).bind("decode")
    call.run()
    return call.outputs["logits"]


def test_packed_weights_are_kept_and_made_again_when_damaged(tmp_path, monkeypatch):
    trials = []
    monkeypatch.setattr(prepared, "try_out", lambda *given, real=prepared.try_out: trials.append(real(*given)))
    path = fixture_path("litert/llama-int4b32.litertlm")
    cold = first_logits(path, tmp_path)
    assert np.array_equal(first_logits(path, tmp_path), cold)
    assert len(trials) == 1
    [packed] = tmp_path.glob("litert/*-packed.entry")
    packed.write_bytes(packed.read_bytes()[:50_000] + bytes(packed.stat().st_size - 50_000))
    assert np.array_equal(first_logits(path, tmp_path), cold)
    assert len(trials) == 2
    unmap_dropped_files()
    DiskCache(tmp_path).clear()
    assert not list(tmp_path.glob("litert/*"))


def test_a_cache_that_cannot_be_written_is_only_a_warning(tmp_path, caplog):
    blocked = writers.saved(tmp_path, b"a file, not a folder")
    assert first_logits(fixture_path("litert/llama-int4b32.litertlm"), blocked).any()
    assert "cannot write to the cache" in caplog.text


def _tensor_beyond_the_list(model):
    model.subgraphs[model.signatureDefs[1].subgraphIndex].operators[5].inputs = [1 << 30]


def _operator_without_inputs(model):
    for operator in model.subgraphs[model.signatureDefs[1].subgraphIndex].operators[5:]:
        operator.inputs = [-1] * len(operator.inputs)


@pytest.mark.parametrize("edit", [_tensor_beyond_the_list, _operator_without_inputs])
def test_a_corrupt_graph_is_refused_and_leaves_nothing(edit, tmp_path):
    path = writers.saved(tmp_path, writers.bundle(graph=writers.edited_graph(edit)))
    with pytest.raises(ModelError, match=r"model: LiteRT cannot run the graph.*damaged"):
        first_logits(path, tmp_path / "cache")
    assert not list(tmp_path.glob("cache/litert/*"))


def test_a_changed_weight_fails_the_checksum_of_a_task(tmp_path):
    content = bytearray(fixture_path("litert/llama-f32.task").read_bytes())
    content[len(content) * 3 // 4] ^= 1
    with pytest.raises(ModelError, match="does not match its checksum"):
        first_logits(writers.saved(tmp_path, content), tmp_path / "cache")
