from dataclasses import replace

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

from ovenbird import Engine, ModelError, run_graph
from ovenbird.base.disk_cache import DiskCache
from ovenbird.formats.gguf import read_gguf
from ovenbird.formats.open_file import OpenFile
from ovenbird.formats.tensor import Tensor, TensorType
from ovenbird.litert.formats.bundle import read_bundle
from ovenbird.models import build_model
from tests.litert.formats.writers import gemma_bin, gemma_tensors, proto, saved
from tests.support import DEVICES, expected_logits, fixture_path, relative_error

GEMMAS = ("gemma", "gemma2", "gemma3")
HEAD = "params.lm.softmax.logits_ffn.w"
FLOAT32, INT4 = schema.TensorType.FLOAT32, schema.TensorType.INT4


def model_file(folder, content):
    return read_bundle(OpenFile(saved(folder, content))).model.model_file(DiskCache(folder / "cache"))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", GEMMAS)
def test_float_weights_match_transformers(name, device, tmp_path):
    tokens, expected = expected_logits(name)
    with Engine(saved(tmp_path, gemma_bin(name)), device=device, threads=1) as engine:
        assert relative_error(engine.logits(tokens), expected) < 0.002


@pytest.mark.parametrize(("device", "bits"), [("reference", 8), ("reference", 4), ("cpu", 8), ("openvino", 4)])
def test_integer_weights_match_the_gguf_with_the_same_values(device, bits, tmp_path):
    stored, exact = gemma_tensors("gemma3", bits)
    tokens, _ = expected_logits("gemma3")
    gguf = read_gguf(fixture_path("models/gemma3/model.gguf"))
    same = replace(gguf, tensors={key: Tensor.from_array(key, values) for key, values in exact.items()})
    expected = run_graph(build_model(same).graph, tokens=tokens, device="reference")["logits"]
    with Engine(saved(tmp_path, gemma_bin("gemma3", stored)), device=device, threads=1) as engine:
        # The other devices quantise activations too.
        assert relative_error(engine.logits(tokens), expected) < (0.002 if device == "reference" else 0.05)


@pytest.mark.parametrize(("bits", "kind"), [(8, TensorType.Q8_0), (4, TensorType.Q4_0)])
def test_integers_are_kept_and_only_the_scale_is_rounded(bits, kind, tmp_path):
    stored, exact = gemma_tensors("gemma2", bits)
    for _ in ("converted", "from the cache"):
        tensors = model_file(tmp_path, gemma_bin("gemma2", stored)).tensors
        assert tensors.keys() == exact.keys()
        assert tensors["blk.1.ffn_down.weight"].type == kind
        for key, tensor in tensors.items():
            np.testing.assert_allclose(tensor.to_array(), exact[key], rtol=2**-11)


def test_rows_that_fill_no_block_are_kept_exactly(tmp_path):
    scales = np.float32([0.1, 0.3])
    stored = {HEAD: (INT4, (2, 3), np.uint8([0x80, 0x1F, 0x97])), f"{HEAD}_quantized_scale": (FLOAT32, (2,), scales)}
    values = model_file(tmp_path, gemma_bin("gemma", stored)).tensors["token_embd.weight"].to_array()
    assert np.array_equal(values, np.float32([[-8, 0, 7], [-7, -1, 1]]) * scales[:, None])


def test_an_untied_head_is_the_output(tmp_path):
    stored, exact = gemma_tensors("gemma")
    kind, shape, values = stored[HEAD]
    stored |= {"params.lm.token_embedding.w": stored[HEAD], HEAD: (kind, shape, -values)}
    tensors = model_file(tmp_path, gemma_bin("gemma", stored)).tensors
    assert np.array_equal(tensors["token_embd.weight"].to_array(), exact["token_embd.weight"])
    assert np.array_equal(tensors["output.weight"].to_array(), -exact["token_embd.weight"])


def test_the_larger_gemmas_scale_attention_and_positions(tmp_path):
    content = gemma_bin("gemma3", settings=[(6, 2), (16, proto((5, 3))), (33, 8.0)])
    metadata = model_file(tmp_path, content).metadata
    assert (metadata["gemma3.attention.scale"], metadata["gemma3.rope.scaling.factor"]) == (64**-0.5, 8)


@pytest.mark.parametrize(
    ("changes", "settings", "message"),
    [
        ({f"{HEAD}_quantized_scale": None}, [], "w_quantized_scale is missing"),
        ({f"{HEAD}_quantized_scale": (FLOAT32, (288,), np.full(288, np.nan, np.float32))}, [], "not a number"),
        ({f"{HEAD}_quantized_scale": (FLOAT32, (1,), np.ones(1, np.float32))}, [], "scale for each row"),
        ({HEAD: (INT4, (288, 128), np.zeros(5, np.uint8))}, [], r"5 bytes of .* do not hold int4 \[288, 128\]"),
        ({"params.lm.softmax.logits_ffn.bias.b": (FLOAT32, (288,), np.ones(288, np.float32))}, [], "bias"),
        ({"params.lm.final_ln.scale": None}, [], "output_norm.weight is missing"),
        ({}, [(11, proto((2, 2)))], "another activation"),
        ({}, [(3, 64)], "shape"),
    ],
)
def test_weights_that_do_not_fit_are_refused(changes, settings, message, tmp_path):
    stored = {name: tensor for name, tensor in (gemma_tensors("gemma", 8)[0] | changes).items() if tensor}
    with pytest.raises(ModelError, match=message):
        build_model(model_file(tmp_path, gemma_bin("gemma", stored, settings=settings)))
