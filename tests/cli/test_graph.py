import zlib

import numpy as np
import pytest

from ovenbird import Tokenizer
from ovenbird.backends.openvino import translate
from ovenbird.backends.openvino.api import core
from ovenbird.graph import ops
from tests.cli.test_commands import MODEL, invoke
from tests.support import DEVICES, fixture_path, relative_error


def test_graph_before_and_after_a_devices_passes(tmp_path):
    asked = ("graph", fixture_path("models/gpt2/model.gguf"), "--device", "openvino:NPU")
    before, after = invoke(*asked, "--no-passes"), invoke(*asked)
    assert "= norm(" in before.stdout and "= norm(" not in after.stdout and "centred norm" in after.stderr
    invoke("graph", MODEL, "--format", "dot", "-o", tmp_path / "llama.dot")
    assert (tmp_path / "llama.dot").read_text("utf-8").startswith("digraph")


def test_graph_as_ir_that_openvino_reads(tmp_path):
    invoke("graph", MODEL, "--format", "ir", "--mode", "static", "--chunk-size", 9, "-o", tmp_path / "llama.xml")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["llama.bin", "llama.xml"]
    model = core().read_model(tmp_path / "llama.xml")
    assert list(model.input("tokens").shape) == [9] and not model.is_dynamic()
    assert "FILE.xml" in invoke("graph", MODEL, "--format", "ir", status=1).stderr


def test_trace_shows_checksums_of_what_it_saves(tmp_path):
    saved = {}
    for device in ("reference", "openvino"):
        path = tmp_path / f"{device}.npz"
        shown = invoke(
            "trace", MODEL, "Hello", "--device", device, "--tensor", "blk.*", "--tensor", "%3", "--save", path
        )
        saved[device] = dict(np.load(path))
        assert list(saved[device]) == ["%3", "blk.0.out", "blk.1.out"]
        assert all(f"{zlib.crc32(array):08x}" in shown.stdout for array in saved[device].values())
    assert len(saved["openvino"]["%3"]) == len(Tokenizer.load(MODEL).encode("Hello", add_bos=True))
    assert relative_error(saved["openvino"]["blk.1.out"], saved["reference"]["blk.1.out"]) < 0.002
    assert "matches nothing" in invoke("trace", MODEL, "--tensor", "nonesuch", status=1).stderr


@pytest.mark.parametrize("device", DEVICES[1:])
@pytest.mark.parametrize(
    "model", ["quants/Q4_K.gguf", pytest.param("models/mixtral/model.gguf", marks=pytest.mark.peers)]
)
def test_compare_passes_a_sound_backend(model, device):
    assert "agrees with reference" in invoke("compare", fixture_path(model), "--device", device, "--threads", 1).stdout


def test_compare_finds_the_node_at_fault(monkeypatch, tmp_path):
    sound = translate.LOWERINGS[ops.Rope]
    monkeypatch.setitem(translate.LOWERINGS, ops.Rope, lambda t, node, *r: r[1] if node.layer else sound(t, node, *r))
    failure = invoke("compare", MODEL, "--device", "openvino", "--cache-dir", tmp_path, status=1).stderr
    assert "= rope(" in failure and "in layer 1" in failure
