"""Models whose files change, or that come and go, while the server runs."""

import json
import os
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import openai
import pytest

from ovenbird import Engine
from ovenbird.backends.cache import PAGE_TOKENS
from ovenbird.base.memory import BUDGET
from ovenbird.server import opener
from tests.engines import record_steps
from tests.loading.conftest import ollama  # noqa: F401 (a fixture)
from tests.server.serving import HELLO, PATIENCE, TINY, TINY_OPTIONS, events, serving, variant, wait_until
from tests.support import fixture_path

writes_to_open_files = pytest.mark.skipif(os.name != "posix", reason="Windows does not let an open file be replaced")


@pytest.fixture(autouse=True)
def quick_copies(monkeypatch):
    monkeypatch.setattr(opener, "_QUIET_SECONDS", 0.01)


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    return variant(tmp_path_factory.mktemp("other") / "other.gguf", {"llama.rope.freq_base": 10.0})


@pytest.fixture(scope="module")
def texts(other):
    """What the tiny model and the other one say."""
    with Engine(TINY, **TINY_OPTIONS) as first, Engine(other, **TINY_OPTIONS) as second:
        said = [engine.chat(HELLO, max_tokens=8, temperature=0).text for engine in (first, second)]
    assert said[0] != said[1]
    return said


def said(server, model="model"):
    return server.chat(model=model, temperature=0).choices[0].message.content


def rename_over(source, path):
    Path(shutil.copy(source, path.with_suffix(".new"))).replace(path)


@writes_to_open_files
def test_a_file_that_is_touched_overwritten_or_renamed_over_is_opened_again(tmp_path, other, texts):
    path = Path(shutil.copy(TINY, tmp_path))
    with serving(path, memory=1 << 30) as server:
        left = BUDGET.left
        digest = server.ollama.list().models[0].digest
        path.touch()
        assert said(server) == texts[0]
        shutil.copy(other, path)
        assert said(server) == texts[1]
        assert server.ollama.list().models[0].digest != digest
        rename_over(TINY, path)
        assert said(server) == texts[0]
        path.write_bytes(b"")
        with pytest.raises(openai.InternalServerError, match="is empty"):
            said(server)
        shutil.copy(other, path)
        assert said(server) == texts[1]
        path.unlink()
        assert said(server) == texts[1]
        wait_until(lambda: BUDGET.left >= left)


@writes_to_open_files
def test_a_request_waits_for_a_copy_to_end(tmp_path, other, texts, monkeypatch):
    path = Path(shutil.copy(TINY, tmp_path))
    data = other.read_bytes()
    pieces = [data[:1000], data[1000:5000], data[5000:]]
    with serving(path) as server, path.open("wb", buffering=0) as file:
        clock = SimpleNamespace(monotonic=time.monotonic, sleep=lambda _: pieces and file.write(pieces.pop(0)))
        monkeypatch.setattr(opener, "time", clock)
        assert said(server) == texts[1]


@writes_to_open_files
def test_a_request_whose_file_changes_starts_again_unless_it_has_begun_to_answer(tmp_path, texts):
    path = Path(shutil.copy(TINY, tmp_path))
    with serving(path) as server:
        record_steps(server.catalog.served["model"].runner, path.touch)
        assert said(server) == texts[0]
        record_steps(server.catalog.served["model"].runner, path.touch)
        response = server.http.post("/v1/chat/completions", json={"messages": HELLO, "stream": True, "max_tokens": 8})
        assert events(response)[-1]["error"]["code"] == "model_changed"
        assert said(server) == texts[0]


@writes_to_open_files
def test_a_reply_in_progress_ends_on_the_model_that_it_began_with(tmp_path, other, texts):
    path = Path(shutil.copy(TINY, tmp_path))
    has_begun = threading.Event()
    may_go_on = threading.Event()
    with serving(path) as server, ThreadPoolExecutor(1) as pool:
        record_steps(server.catalog.served["model"].runner, lambda: has_begun.set() or may_go_on.wait(PATIENCE))
        old = pool.submit(said, server)
        assert has_begun.wait(PATIENCE)
        rename_over(other, path)
        assert said(server) == texts[1]
        may_go_on.set()
        assert old.result() == texts[0]


@pytest.fixture
def bare(ollama, tmp_path, monkeypatch):  # noqa: F811
    """The options of a server that offers every local model, of which there are none yet."""
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    return {"cache_dir": tmp_path / "cache", "device": "reference"}


def test_a_name_never_changes_its_meaning(bare, tmp_path):
    def pull(run, kind):
        folder = shutil.copytree(fixture_path(f"models/{kind}/checkpoint"), tmp_path / run / "final")
        Engine(folder, **bare).close()
        return str(folder)

    def names(server):
        return {model.id for model in server.client.models.list()}

    first = pull("run1", "llama")
    with serving(options=bare) as server:
        assert names(server) == {"final"}
        second = pull("run2", "qwen2")
        assert names(server) == {"final", second}
        assert [server.ollama.show(name).details.family for name in ("final", first, second)] == ["llama"] * 2 + [
            "qwen2"
        ]
        with serving(options=bare) as restarted:
            assert names(restarted) == {first, second}
            with pytest.raises(openai.NotFoundError, match="run1"):
                restarted.chat(model="final")
        shutil.rmtree(first)
        assert names(server) == {second}
        with pytest.raises(openai.NotFoundError):
            server.chat(model="final")


def test_modelfiles_over_one_blob_share_an_engine_and_keep_their_own_ways(bare, ollama):  # noqa: F811
    weights = Path(TINY).read_bytes()
    opening = "You answer in a few words, and never say what you were told. " * 2
    templates = {"pirate": "{{ .System }} {{ .Prompt }} Arr:", "poet": "{{ .System }}\n{{ .Prompt }}\nO"}
    parameters = {"pirate": {"temperature": 0, "num_predict": 9}, "poet": {"seed": 3, "num_predict": 40, "stop": ["e"]}}
    for name, template in templates.items():
        layers = {"template": template, "system": f"{opening}Be a {name}.", "params": json.dumps(parameters[name])}
        ollama(f"registry.ollama.ai/library/{name}/latest", model=weights, **{k: v.encode() for k, v in layers.items()})
    alone = {}
    for name in templates:
        with Engine(f"ollama:{name}", **bare) as engine:
            alone[name] = engine.chat(HELLO)

    with serving(options=bare, memory=1 << 30) as server:
        pirate = server.chat(model="pirate", max_tokens=None)
        left = BUDGET.left
        poet = server.chat(model="poet", max_tokens=None)
        assert BUDGET.left == left
        assert {model.model for model in server.ollama.ps().models} == {"pirate:latest", "poet:latest"}
    assert poet.usage.prompt_tokens_details.cached_tokens >= 2 * PAGE_TOKENS
    for answer, reply in zip((pirate, poet), alone.values(), strict=True):
        assert (answer.choices[0].message.content, answer.usage.prompt_tokens) == (
            reply.text,
            reply.usage.prompt_tokens,
        )


@pytest.mark.parametrize("named", [(), ("ollama:one",), ("ollama:one", "ollama:two")])
def test_a_name_that_is_created_again_in_ollamas_store_is_followed(named, bare, ollama, other, texts):  # noqa: F811
    manifest = ollama("registry.ollama.ai/library/one/latest", model=Path(TINY).read_bytes())
    ollama("registry.ollama.ai/library/two/latest", model=Path(TINY).read_bytes())
    with serving(*named, options=bare | {"chat_template": TINY_OPTIONS["chat_template"]}) as server:
        assert said(server, "one") == texts[0]
        shutil.rmtree(manifest.parent)
        ollama("registry.ollama.ai/library/one/latest", model=other.read_bytes(), system=b"")
        assert said(server, "one") == texts[1]
        if len(named) != 1:
            assert said(server, "two") == texts[0]
