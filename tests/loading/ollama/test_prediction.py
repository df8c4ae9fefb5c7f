"""Qwen3.5's prediction layer under the names that `llama/compat` in Ollama's source translates."""

import logging

import numpy as np
import pytest

from ovenbird.formats.gguf import read_gguf
from ovenbird.formats.tensor import Tensor
from tests.generation.test_own_drafter import assert_drafts_as_trained, drafter_logits, engine_of, folder
from tests.support import fixture_path, write_gguf

AROUND = {
    "nextn.eh_proj": "fc",
    "nextn.enorm": "pre_fc_norm_embedding",
    "nextn.hnorm": "pre_fc_norm_hidden",
    "nextn.shared_head_norm": "norm",
}


def as_ollama_writes(file):
    prefix = file.metadata["general.architecture"] + "."
    metadata = {key: value for key, value in file.metadata.items() if "nextn" not in key and "recurrent_l" not in key}
    layers = metadata[prefix + "block_count"] = metadata[prefix + "block_count"] - 1
    key_heads = metadata[prefix + "attention.head_count_kv"]
    metadata[prefix + "attention.head_count_kv"] = [
        key_heads * (f"blk.{n}.attn_k.weight" in file.tensors) for n in range(layers)
    ]
    tensors = {}
    for name, tensor in file.tensors.items():
        module = name.removeprefix(f"blk.{layers}.").removesuffix(".weight")
        if not name.startswith(f"blk.{layers}."):
            tensors[name] = tensor
        elif module.endswith("_exps"):
            for number in sorted(range(tensor.shape[0]), key=str):
                expert = tensor.slice_rows(number * tensor.shape[1], (number + 1) * tensor.shape[1])
                tensors[f"mtp.layers.0.mlp.experts.{number}.{module.split('_')[1]}_proj.weight"] = expert
        else:
            stored = Tensor.from_array(name, tensor.to_array() - 1) if module.endswith("norm") else tensor
            tensors[f"mtp.{AROUND.get(module, 'layers.0.' + module)}.weight"] = stored
    return metadata, tensors


@pytest.fixture
def mixture(tmp_path):
    """A mixture whose last layer, with random weights around it, is its prediction layer too."""
    file = read_gguf(fixture_path("models/qwen35moe/model.gguf"))
    layers, width = (file.metadata[f"qwen35moe.{key}"] for key in ("block_count", "embedding_length"))
    last = f"blk.{layers - 1}."
    layer = {name.removeprefix(last): tensor for name, tensor in file.tensors.items() if name.startswith(last)}
    random = np.random.default_rng(0)
    for name in AROUND:
        shape = (width, 2 * width) if name.endswith("proj") else (width,)
        layer[f"{name}.weight"] = Tensor.from_array(name, random.integers(-64, 64, shape) / 128)
    metadata = {key: value for key, value in file.metadata.items() if "recurrent_l" not in key}
    metadata |= {"qwen35moe.block_count": layers + 1, "qwen35moe.nextn_predict_layers": 1}
    tensors = file.tensors | {f"blk.{layers}.{name}": tensor for name, tensor in layer.items()}
    return read_gguf(write_gguf(tmp_path / "usual.gguf", metadata, tensors))


def test_the_layer_drafts_as_it_was_trained_to(tmp_path):
    blob = write_gguf(tmp_path / "blob", *as_ollama_writes(read_gguf(folder("qwen35") / "model.gguf")))
    with engine_of(blob) as engine:
        assert_drafts_as_trained(engine, "qwen35")


def test_its_experts_are_stacked_in_order(mixture, tmp_path):
    blob = write_gguf(tmp_path / "blob", *as_ollama_writes(mixture))
    with engine_of(blob) as ollamas, engine_of(mixture.path) as usual:
        logits = [drafter_logits(engine, list(range(5, 50))) for engine in (ollamas, usual)]
    np.testing.assert_allclose(*logits, atol=1e-3)


def test_a_layer_that_lacks_an_expert_is_passed_over(mixture, tmp_path, caplog):
    metadata, tensors = as_ollama_writes(mixture)
    del tensors["mtp.layers.0.mlp.experts.1.up_proj.weight"]
    with caplog.at_level(logging.WARNING), engine_of(write_gguf(tmp_path / "blob", metadata, tensors)) as engine:
        assert len(engine.complete([5, 6], max_tokens=3, ignore_eos=True).tokens) == 3
    assert "incomplete" in caplog.text
