import shutil

import numpy as np
import pytest

from ovenbird import Engine, InputError, ModelError
from ovenbird.formats.gguf import read_gguf
from ovenbird.loading.projector import find_projector, modalities_of
from ovenbird.loading.readers import load_model
from ovenbird.loading.sources import locate
from tests.loading.test_convert import Checkpoint
from tests.models.running import edited
from tests.support import fixture_path, write_gguf

GGUF = fixture_path("models/llama/model.gguf")
SEEING = fixture_path("vision/qwen35")


def write_projector(path, width=128):
    return write_gguf(path, {"general.architecture": "clip", "clip.vision.projection_dim": width})


@pytest.mark.parametrize(
    ("others", "expected"),
    [
        ([], None),
        (["mmproj-BF16.gguf", "mmproj-F32.gguf", "X-Q8_0.gguf"], "mmproj-BF16.gguf"),
        (["Y-Q4_K_M.gguf", "mmproj-Y-f16.gguf", "X.mmproj-f16.gguf"], "X.mmproj-f16.gguf"),
        (["Y-Q4_K_M.gguf", "mmproj-X-f32.gguf", "mmproj-Q4_0.gguf"], "mmproj-X-f32.gguf"),
        (["Y-Q4_K_M.gguf", "mmproj-Y-f16.gguf"], None),
        (["Y-Q4_K_M.gguf", "mmproj-F16.gguf"], None),
        (["mmproj-Y-f16.gguf"], None),
    ],
)
def test_a_projector_beside_the_model_must_be_its_own(others, expected, tmp_path, options):
    path = shutil.copyfile(GGUF, tmp_path / "X-Q4_K_M.gguf")
    for name in others:
        write_projector(tmp_path / name)
    assert find_projector(read_gguf(path)) == (expected and tmp_path / expected)


def test_one_of_another_width_or_cut_short_is_passed_over(tmp_path, options):
    write_projector(tmp_path / "mmproj-X-F16.gguf", width=64)
    (tmp_path / "mmproj-X-F32.gguf").write_bytes(b"GGUF")
    assert find_projector(read_gguf(shutil.copyfile(GGUF, tmp_path / "X-F16.gguf"))) is None


def test_in_a_repository_and_in_ollamas_store(tmp_path, ollama, options):
    folder = shutil.copytree(fixture_path("split"), tmp_path / "models--a--b/snapshots/0/F16")
    projector = write_projector(folder.parent / "mmproj-F16.gguf")
    assert find_projector(read_gguf(folder / "llama-00002-of-00003.gguf")) == projector
    projector = SEEING / "mmproj.gguf"
    layers = {"projector": projector.read_bytes(), "model": (SEEING / "model.gguf").read_bytes()}
    ollama("registry.ollama.ai/library/tiny/latest", **layers)
    assert {"vision"} == modalities_of(locate("ollama:tiny"))
    assert load_model("ollama:tiny", options).projector.read_bytes() == projector.read_bytes()


def test_a_projector_is_no_model(tmp_path, options):
    with pytest.raises(ModelError, match="is an image projector"):
        load_model(write_projector(tmp_path / "x.gguf"), options)


def assert_blind(path, reason, options):
    assert not modalities_of(locate(path))
    with Engine(path, device="reference", cache_dir=options.cache_dir) as engine:
        assert not engine.can_see
        with pytest.raises(InputError, match=f"cannot see pictures.*{reason}"):
            engine._media.check_takes("vision")
        assert engine.complete([5, 6], max_tokens=1, ignore_eos=True).tokens


@pytest.mark.parametrize(
    ("settings", "tensors", "reason"),
    [
        ({"projector_type": "cogvlm"}, {}, "projector_type = 'cogvlm' is not supported"),
        ({"has_vision_encoder": False}, {}, "no vision encoder"),
        ({}, {"v.blk.0.ln1.weight": None}, "ln1.weight is missing"),
        ({}, {"mm.extra.weight": np.ones((4, 4), np.float32)}, "mm.extra.weight is not supported"),
    ],
)
def test_a_projector_that_cannot_run_leaves_a_model_of_text(settings, tensors, reason, tmp_path, options):
    projector = edited(read_gguf(SEEING / "mmproj.gguf"), settings, tensors)
    write_gguf(tmp_path / "mmproj.gguf", projector.metadata, projector.tensors)
    assert_blind(shutil.copyfile(SEEING / "model.gguf", tmp_path / "model.gguf"), reason, options)


def test_a_checkpoint_that_was_saved_without_its_tower(tmp_path, options):
    checkpoint = Checkpoint(tmp_path, source=fixture_path("vision/qwen35/checkpoint"))
    assert {"vision"} == modalities_of(locate(checkpoint.folder))
    checkpoint.change_weights(lambda weights: {name: w for name, w in weights.items() if "visual" not in name})
    assert_blind(checkpoint.folder, "without the weights of its vision tower", options)


def test_a_checkpoint_whose_tower_is_of_another_kind(tmp_path, options):
    checkpoint = Checkpoint(tmp_path)
    checkpoint.write(
        "config.json", {"model_type": "llava", "text_config": checkpoint.config, "vision_config": {"a": 1}}
    )
    assert_blind(checkpoint.folder, "the vision tower of llava is not supported", options)
