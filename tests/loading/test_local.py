import json
import shutil

import pytest

from ovenbird.loading.readers import load_model
from tests.cli.invoking import invoke
from tests.support import fixture_path, write_gguf

GGUF = fixture_path("models/llama/model.gguf")


@pytest.fixture
def run(options, ollama, tmp_path, monkeypatch):
    """Runs a command on a machine that has no models but the test's own."""
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    return lambda *arguments, status=0: invoke(*arguments, "--cache-dir", options.cache_folder, status=status)


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_list_shows_every_store_and_leaves_out_what_is_no_model(run, ollama, options, tmp_path):
    assert "no models yet" in run("list").stderr
    ollama("registry.ollama.ai/library/tiny/1b", model=GGUF.read_bytes(), projector=b"GGUF")
    ollama("registry.ollama.ai/library/remote/cloud")
    repository = tmp_path / "hub/models--a--b"
    snapshot = shutil.copytree(fixture_path("split"), repository / "snapshots/0")
    (snapshot / "llama-00002-of-00003.gguf").unlink()
    shutil.copyfile(GGUF, snapshot / "X-Q8_0.gguf")
    write_gguf(snapshot / "mmproj-F16.gguf", {"general.architecture": "clip"})
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("0")
    checkpoint = shutil.copytree(fixture_path("models/llama/checkpoint"), tmp_path / "mine")
    load_model(checkpoint, options)

    listed = {model["name"]: model for model in json.loads(run("list", "--json").stdout)}
    stores = {name: model["store"] for name, model in listed.items()}
    assert stores == {"ollama:tiny:1b": "ollama", "a/b:Q8_0": "hub", str(checkpoint): "path"}
    assert listed["a/b:Q8_0"]["bytes"] == GGUF.stat().st_size
    for name in listed:
        assert name in run("list").stdout
        assert load_model(name, options).width == 128


def test_rm_frees_our_copy_and_never_touches_the_users_or_ollamas_files(run, ollama, options, tmp_path):
    ollama("registry.ollama.ai/library/tiny/latest", model=GGUF.read_bytes())
    checkpoint = shutil.copytree(fixture_path("models/llama/checkpoint"), tmp_path / "mine")
    other = shutil.copytree(checkpoint, tmp_path / "other")
    before = files_in(tmp_path)
    for model in (checkpoint, other):
        load_model(model, options)

    assert "is your own" in run("rm", checkpoint).stdout
    assert "`ollama rm tiny:latest`" in run("rm", "ollama:tiny").stdout
    assert before.items() <= files_in(tmp_path).items()
    assert len(list(options.cache_folder.glob("models/*.entry"))) == 1
    shutil.rmtree(other)
    run("rm", other)
    assert not list(options.cache_folder.glob("models/*.entry"))
    for name in (other, "a/b", ""):
        assert "not on this machine" in run("rm", name, status=1).stderr
