"""Every tiny model against transformers' logits."""

import sys

import numpy as np
import pytest

from ovenbird.backends import resident_bytes
from ovenbird.backends.cache import group_slots
from ovenbird.formats.gguf import read_gguf
from ovenbird.formats.tensor import Tensor
from ovenbird.graph import Axis, ops
from ovenbird.loading.convert import convert_checkpoint
from ovenbird.models import build_model
from tests.models.running import compiled, edited, llama_cpp_logits, outputs_of, tiny
from tests.support import DEVICES, MODELS, expected_logits, fixture_path, relative_error


def tolerance(model):
    return 0.005 if model == "gemma4" else 0.002


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("model", MODELS)
def test_a_gguf_matches_transformers_in_prefill_and_in_decode(model, device):
    tokens, expected = expected_logits(model)
    with compiled(tiny(model), device) as run:
        prefill = run(tokens)
        decode = np.concatenate([run([token], start) for start, token in enumerate(tokens)])
    assert relative_error(prefill, expected) < tolerance(model)
    assert relative_error(decode, prefill) <= (0 if device == "cpu" else tolerance(model))


@pytest.mark.parametrize(
    "device", ["reference", *(pytest.param(device, marks=pytest.mark.peers) for device in ("cpu", "openvino"))]
)
@pytest.mark.parametrize("model", MODELS)
def test_a_checkpoint_matches_transformers(model, device, tmp_path):
    tokens, expected = expected_logits(model)
    convert_checkpoint(fixture_path(f"models/{model}/checkpoint"), tmp_path / "model.gguf")
    logits = outputs_of(read_gguf(tmp_path / "model.gguf"), tokens, device=device)
    assert relative_error(logits, expected) < tolerance(model)


@pytest.mark.parametrize("device", DEVICES)
def test_mxfp4_experts_match_transformers_and_convert_without_loss(device, tmp_path):
    tokens, expected = expected_logits("gpt-oss")
    convert_checkpoint(fixture_path("models/gpt-oss/checkpoint-mxfp4"), tmp_path / "model.gguf")
    converted = read_gguf(tmp_path / "model.gguf")
    published = read_gguf(fixture_path("models/gpt-oss/model-mxfp4.gguf"))
    packed = [name for name, tensor in published.tensors.items() if tensor.type.name == "MXFP4"]
    assert len(packed) == 6
    assert all(np.array_equal(converted.tensors[name].data, published.tensors[name].data) for name in packed)
    for file in (converted, published):
        assert relative_error(outputs_of(file, tokens, device=device), expected) < 0.01


@pytest.mark.parametrize("model", ["deepseek2", "glm47-flash"])
def test_latent_attention_caches_only_the_latent(model):
    (group,) = group_slots(build_model(tiny(model)).graph.slots)
    assert list(group.arrays.values()) == [(1, 32 + 16)] * 3


@pytest.mark.skipif(sys.platform == "win32", reason="files there are not sparse")
@pytest.mark.parametrize("device", DEVICES)
def test_a_table_of_ngrams_is_read_by_row(device, tmp_path):
    """The table is a sparse file of 36 GB, of which only the last rows are written."""
    file = tiny("qwen4exp")
    small = file.tensors["per_layer_token_embd.weight"]
    rows = 2**30 + 2**26
    data = np.memmap(tmp_path / "table", np.uint8, "w+", shape=rows * small.row_bytes)
    (tmp_path / "table").unlink()
    data[-len(small.data) :] = small.data
    table = Tensor(small.name, small.type, (rows, small.shape[1]), data, lambda: "large")
    offsets = np.array(file.metadata["qwen4exp.ple.head_offsets"], np.int64) + rows - small.rows
    tokens, expected = expected_logits("qwen4exp")
    large = edited(file, {"ple.head_offsets": offsets}, {small.name: table})
    assert resident_bytes(build_model(large).graph) == resident_bytes(build_model(file).graph)
    assert relative_error(outputs_of(large, tokens, device=device), expected) < 0.002


@pytest.mark.peers
@pytest.mark.parametrize("model", [model for model in MODELS if model != "gpt-oss"])  # llama.cpp always truncates YaRN
def test_llama_cpp_runs_a_converted_checkpoint(model, tmp_path):
    tokens, expected = expected_logits(model)
    # llama.cpp rounds activations to the weights' type, and bfloat16 would hide a small mistake of ours.
    convert_checkpoint(fixture_path(f"models/{model}/checkpoint"), tmp_path / "model.gguf", "f32")
    assert relative_error(llama_cpp_logits(tmp_path / "model.gguf", tokens), expected) < tolerance(model)


@pytest.mark.parametrize("model", [model for model in MODELS if model != "inkling2-loop"])  # it ends in a convolution
def test_matrices_stay_in_the_file_and_the_last_mlp_sees_only_wanted_rows(model):
    file = tiny(model)
    products = [node for node in build_model(file).graph.nodes if isinstance(node.op, ops.MulMat | ops.MulMatId)]
    assert all(node.inputs[0].op.tensor.stored is file.tensors[node.inputs[0].name].stored for node in products)
    last = max(node.layer for node in products if node.layer is not None)
    late = [node for node in products if node.inputs[0].name.startswith((f"blk.{last}.ffn", f"blk.{last}.ssm_out"))]
    assert {node.dynamic_axis for node in late} == {Axis.OUTPUTS}
    assert all(node.inputs[0].name.startswith(f"blk.{node.layer}.") for node in products if node.layer is not None)
