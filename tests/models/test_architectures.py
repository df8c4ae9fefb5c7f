"""Every tiny model against transformers' logits."""

import numpy as np
import pytest

from ovenbird.formats.gguf import read_gguf
from ovenbird.graph import Axis, ops
from ovenbird.loading.convert import convert_checkpoint
from ovenbird.models import build_model
from tests.models.running import compiled, llama_cpp_logits, outputs_of, tiny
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


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("model", MODELS)
def test_a_checkpoint_matches_transformers(model, device, tmp_path):
    tokens, expected = expected_logits(model)
    convert_checkpoint(fixture_path(f"models/{model}/checkpoint"), tmp_path / "model.gguf")
    logits = outputs_of(read_gguf(tmp_path / "model.gguf"), tokens, device=device)
    assert relative_error(logits, expected) < tolerance(model)


@pytest.mark.peers
@pytest.mark.parametrize("model", MODELS)
def test_llama_cpp_runs_a_converted_checkpoint(model, tmp_path):
    tokens, expected = expected_logits(model)
    # llama.cpp rounds activations to the weights' type, and bfloat16 would hide a small mistake of ours.
    convert_checkpoint(fixture_path(f"models/{model}/checkpoint"), tmp_path / "model.gguf", "f32")
    assert relative_error(llama_cpp_logits(tmp_path / "model.gguf", tokens), expected) < tolerance(model)


@pytest.mark.parametrize("model", MODELS)
def test_matrices_stay_in_the_file_and_the_last_network_sees_only_wanted_rows(model):
    file = tiny(model)
    products = [node for node in build_model(file).graph.nodes if isinstance(node.op, ops.MulMat | ops.MulMatId)]
    assert all(node.inputs[0].op.tensor is file.tensors[node.inputs[0].name] for node in products)
    last = max(node.layer for node in products if node.layer is not None)
    late = [node for node in products if node.inputs[0].name.startswith((f"blk.{last}.ffn", f"blk.{last}.ssm_out"))]
    assert {node.dynamic_axis for node in late} == {Axis.OUTPUTS}
    assert all(node.inputs[0].name.startswith(f"blk.{node.layer}.") for node in products if node.layer is not None)
