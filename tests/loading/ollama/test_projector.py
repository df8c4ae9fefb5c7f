"""Ollama's converter leaves the tower inside the model's file, under names of its own."""

import numpy as np
import pytest

from ovenbird import Engine
from ovenbird.backends.standalone import run_graph
from ovenbird.formats.checkpoint import read_checkpoint
from ovenbird.formats.gguf import read_gguf
from ovenbird.formats.tensor import Tensor
from ovenbird.loading.projector import find_projector, open_projector
from ovenbird.models.towers import build_tower
from tests.media.cases import check_reply, conversation
from tests.media.conftest import rows  # noqa: F401 (a fixture)
from tests.support import fixture_path, relative_error, write_gguf

OLLAMAS_NAMES = {
    "gemma3": {
        "patch_embd": "patch_embedding", "position_embd": "position_embedding", "post_ln": "post_layernorm",
        ".ln": ".layer_norm", "attn_out": "attn_output", "ffn_up": "mlp.fc1", "ffn_down": "mlp.fc2", "mm.": "mm.mm_",
    },
    "qwen35": {
        "patch_embd": "patch_embed", "position_embd": "pos_embed", "post_ln": "merger.norm", ".ln": ".norm",
        "ffn_up": "mlp.linear_fc1", "ffn_down": "mlp.linear_fc2",
        "mm.0": "v.merger.linear_fc1", "mm.2": "v.merger.linear_fc2",
    },
}  # fmt: skip
KEPT_KEYS = ("block_count", "embedding_length", "attention.head_count", "image_size", "patch_size")


def as_ollama_writes_it(kind, projector, path):
    model = read_gguf(fixture_path(f"vision/{kind}/model.gguf"))
    tower = dict(projector.tensors)
    if second := tower.pop("v.patch_embd.weight.1", None):
        frames = np.stack([tower["v.patch_embd.weight"].to_array(), second.to_array()], axis=2)
        tower["v.patch_embd.weight"] = Tensor.from_array("", frames.reshape(-1, *frames.shape[2:]))
    for ours, theirs in OLLAMAS_NAMES[kind].items():
        tower = {name.replace(ours, theirs): tensor for name, tensor in tower.items()}
    keys = {f"{kind}.vision.{key}": projector.metadata[f"clip.vision.{key}"] for key in KEPT_KEYS}
    return read_gguf(write_gguf(path, {**model.metadata, **keys}, {**model.tensors, **tower}))


def test_mistral_3s_queries_and_keys_are_in_the_checkpoints_order(tmp_path, options):
    projector = read_gguf(fixture_path("vision/mistral3/mmproj.gguf"))
    model = read_gguf(fixture_path("vision/mistral3/model.gguf"))
    names = {
        "vision_tower.": "v.", "transformer.layers": "blk", "ln_pre": "encoder_norm", "attention_norm": "attn_norm",
        "attention.o_proj": "attn_output", "attention.": "attn_", "feed_forward.": "ffn_", "_proj.": ".",
        "multi_modal_projector": "mm",
    }  # fmt: skip
    tower = read_checkpoint(fixture_path("vision/mistral3/checkpoint"))
    for theirs, ollamas in names.items():
        tower = {name.replace(theirs, ollamas): tensor for name, tensor in tower.items()}
    tower = {name: tensor for name, tensor in tower.items() if name.startswith(("v.", "mm."))}
    keys = {f"mistral3.vision.{key}": projector.metadata[f"clip.vision.{key}"] for key in KEPT_KEYS}
    blob = write_gguf(tmp_path / "blob", {**model.metadata, **keys}, {**model.tensors, **tower})
    assert relative_error(features(open_projector(blob, "", options), 56), features(projector, 56)) < 1e-3


def test_qwen_2_5_has_a_name_of_its_own(tmp_path, rows):  # noqa: F811
    projector = read_gguf(fixture_path("vision/qwen25vl/mmproj.gguf"))
    model = read_gguf(fixture_path("vision/qwen25vl/model.gguf"))
    names = {
        "patch_embd.weight.1": "patch_embd_1.weight", "patch_embd.": "patch_embd_0.", "post_ln": "merger.ln_q",
        "mm.": "v.merger.mlp.",
    }  # fmt: skip
    tower = projector.tensors
    for ours, ollamas in names.items():
        tower = {name.replace(ours, ollamas): tensor for name, tensor in tower.items()}
    metadata = {key.replace("qwen2vl.", "qwen25vl."): value for key, value in model.metadata.items()}
    metadata["qwen25vl.rope.mrope_section"] = metadata.pop("qwen25vl.rope.dimension_sections")[:3]
    metadata |= {f"qwen25vl.vision.{key}": projector.metadata[f"clip.vision.{key}"] for key in KEPT_KEYS}
    metadata |= {"general.architecture": "qwen25vl", "qwen25vl.vision.fullatt_block_indexes": [1]}
    with Engine(write_gguf(tmp_path / "blob", metadata, {**model.tensors, **tower}), device="reference") as engine:
        check_reply(engine, conversation("qwen25vl"), np.load(fixture_path("vision/qwen25vl/expected.npz")), rows)


def features(file, side):
    tower = build_tower(file)
    pixels = np.random.default_rng(0).standard_normal((side, side, 3), np.float32)
    inputs = tower.inputs(pixels)
    if "groups" in inputs:  # a lone graph has an output for every row
        inputs["groups"] = np.resize(inputs["groups"], (len(inputs["patches"]), 4))
    return run_graph(tower.graph, inputs, device="reference")["features"]


@pytest.mark.parametrize("kind", OLLAMAS_NAMES)
def test_it_gives_the_features_of_llama_cpps_projector(kind, tmp_path, options):
    projector = read_gguf(fixture_path(f"vision/{kind}/mmproj.gguf"))
    model = as_ollama_writes_it(kind, projector, tmp_path / "blob")
    assert find_projector(model) == model.path
    side = projector.metadata["clip.vision.image_size"] if kind == "gemma3" else 64
    expected = features(projector, side)
    assert relative_error(features(open_projector(model.path, kind, options), side), expected) < 1e-5
