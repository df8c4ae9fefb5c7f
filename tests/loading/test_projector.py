import shutil

import pytest

from ovenbird import ModelError
from ovenbird.loading.readers import load_model
from tests.support import fixture_path, write_gguf

GGUF = fixture_path("models/llama/model.gguf")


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
    assert load_model(path, options).projector == (expected and tmp_path / expected)


def test_one_of_another_width_or_cut_short_is_passed_over(tmp_path, options):
    write_projector(tmp_path / "mmproj-X-F16.gguf", width=64)
    (tmp_path / "mmproj-X-F32.gguf").write_bytes(b"GGUF")
    assert load_model(shutil.copyfile(GGUF, tmp_path / "X-F16.gguf"), options).projector is None


def test_in_a_repository_and_in_ollamas_store(tmp_path, ollama, options):
    folder = shutil.copytree(fixture_path("split"), tmp_path / "models--a--b/snapshots/0/F16")
    projector = write_projector(folder.parent / "mmproj-F16.gguf")
    assert load_model(folder / "llama-00002-of-00003.gguf", options).projector == projector
    ollama("registry.ollama.ai/library/tiny/latest", projector=projector.read_bytes(), model=GGUF.read_bytes())
    assert load_model("ollama:tiny", options).projector.read_bytes() == projector.read_bytes()


def test_a_projector_is_no_model(tmp_path, options):
    with pytest.raises(ModelError, match="is an image projector"):
        load_model(write_projector(tmp_path / "x.gguf"), options)
