"""What makes a batch's earlier answers stale."""

import hashlib
import json
import shutil

import pytest

from ovenbird.base.options import OPTIONS
from ovenbird.server.batch.work import Work
from ovenbird.server.config import Models
from ovenbird.settings import SETTINGS
from tests.server.serving import TINY
from tests.support import fixture_path, unmap_dropped_files

FIRST_SHARD = "llama-00001-of-00003.gguf"


def digest(model=TINY, **fields):
    return Work.of(Models(model=str(model), **fields), None).digest


def copy_of(name, tmp_path):
    return shutil.copytree(fixture_path(name), tmp_path / "copy", copy_function=shutil.copyfile)


def change(file):
    unmap_dropped_files()
    file.write_bytes(file.read_bytes()[:-1] + b"\x01")


@pytest.mark.parametrize(("field", "declarations"), [("options", OPTIONS), ("defaults", SETTINGS)])
def test_every_flag_counts_unless_it_is_declared_neutral(field, declarations, tmp_path):
    (file := tmp_path / "file").write_text("content")
    plain = digest()
    for name in declarations.keys() - {"cache_dir", "context_length", "draft"}:
        assert (digest(**{field: {name: str(file)}}) == plain) == declarations[name].neutral, name


def test_a_default_that_is_spelled_out_and_a_draft_change_nothing():
    assert digest(options={"device": "cpu", "draft": "off"}, keep_alive=1.0) == digest()


@pytest.mark.parametrize(
    ("folder", "model", "file"),
    [
        ("split", FIRST_SHARD, "llama-00002-of-00003.gguf"),
        ("split", FIRST_SHARD, "llama-00003-of-00003.gguf"),
        ("vision/gemma3", "model.gguf", "mmproj.gguf"),
        ("models/llama/checkpoint", "", "generation_config.json"),
        ("retrieval/distilbert/checkpoint", "", "1_Pooling/config.json"),
        ("retrieval/distilbert/checkpoint", "", "2_Dense/model.safetensors"),
    ],
)
def test_every_file_that_a_model_is_read_from_counts(tmp_path, folder, model, file):
    copy = copy_of(folder, tmp_path)
    (copy / "notes.json").write_text("{}")
    before = digest(copy / model)
    assert before == digest(fixture_path(folder) / model)
    change(copy / file)
    assert digest(copy / model) != before


def test_a_projector_that_is_named_counts_by_its_content(tmp_path):
    original = fixture_path("vision/gemma3/mmproj.gguf")
    copy = shutil.copyfile(original, tmp_path / "eyes.gguf")
    before = digest(options={"mmproj": copy})
    assert before == digest(options={"mmproj": original})
    change(copy)
    assert digest(options={"mmproj": copy}) != before


def test_the_layers_of_ollamas_manifest_count(tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    manifest = tmp_path / "manifests/registry.ollama.ai/library/pirate/latest"
    manifest.parent.mkdir(parents=True)
    (tmp_path / "blobs").mkdir()

    def layer(kind, content):
        name = hashlib.sha256(content).hexdigest()
        (tmp_path / f"blobs/sha256-{name}").write_bytes(content)
        return {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{name}"}

    weights = layer("model", fixture_path("models/llama/model.gguf").read_bytes())
    digests = set()
    for system in (b"Be a pirate.", b"Be a parrot."):
        manifest.write_text(json.dumps({"layers": [weights, layer("system", system)]}))
        digests.add(digest("ollama:pirate"))
    assert len(digests) == 2


def test_an_answer_that_lost_messages_depends_on_the_context():
    body = {"usage": {"total_tokens": 40}, "dropped_indices": [1, 2]}
    record = {"work": Work("same", 100).stamp(), "response": {"body": body}}
    assert Work("same", 100).would_repeat(record)
    assert not Work("same", 200).would_repeat(record)


@pytest.mark.parametrize(
    ("stored", "model", "fields"),
    [
        ("5c80f8433b47e31e1f9b9c7c", f"split/{FIRST_SHARD}", {"options": {"device": "reference"}}),
        ("4ff048d7cb419261df1bc000", "vision/gemma3/model.gguf", {"options": {"image_tokens": 4}}),
        (
            "b6a106a347e71b72bbe5c061",
            "models/llama/checkpoint",
            {
                "embedding_model": str(fixture_path("retrieval/distilbert/checkpoint")),
                "adapter": {"a": str(fixture_path("lora/peft"))},
                "options": {"quantize": "q8_0"},
                "defaults": {"seed": 1, "lora": str(fixture_path("lora/adapter.gguf"))},
                "truncate": True,
            },
        ),
    ],
)
def test_the_digests_that_b16a176_stored_are_recognised(stored, model, fields):
    record = {"work": {"digest": stored, "context_length": None}}
    assert Work.of(Models(model=str(fixture_path(model)), **fields), 128).would_repeat(record)
    assert not Work.of(Models(model=TINY, **fields), 128).would_repeat(record)
