"""`serve --manage`, named models on a server, and what `ps` and the log show. Registry and hub are stand-ins."""

import json
import logging
import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ollama as ollama_client
import pytest
from starlette.responses import Response
from starlette.testclient import TestClient

from ovenbird import Engine
from ovenbird.loading.named import find_named
from ovenbird.server import generate, limits
from ovenbird.server.config import Access
from ovenbird.server.errors import ApiError
from ovenbird.server.http.guards import guard
from tests.cli.invoking import invoke
from tests.loading.conftest import ollama  # noqa: F401 (a fixture)
from tests.loading.stand_ins import digest_of, hub, machine, registry  # noqa: F401 (fixtures)
from tests.server.dialects import CONVERSATIONS, request, token_counts
from tests.server.serving import HELLO, TEMPLATE, TINY, events, in_thread, serving, variant, wait_until
from tests.support import fixture_path

# ruff: noqa: F811 (fixtures are arguments)

WEIGHTS = Path(TINY).read_bytes()
TURNS = b"{{ range .Messages }}[{{ .Role }}] {{ .Content }}\n{{ end }}[assistant]"
OPTIONS = {"device": "reference"}
SHORT = {"num_predict": 2, "temperature": 0}


@pytest.fixture
def managed(registry, hub):
    registry.add("library/tiny:latest", template=TURNS, params=b'{"stop": ["a", "b"]}', license=b"MIT")
    with serving(options=OPTIONS, manage=True) as server:
        yield server


def names(server):
    return {model.model for model in server.ollama.list().models}


def refusal(call, *arguments, **fields):
    with pytest.raises(ollama_client.ResponseError) as caught:
        call(*arguments, **fields)
    return caught.value.status_code, caught.value.error


def prompt(server, model):
    return server.http.post("/apply-template", json={"model": model, "messages": HELLO}).json()["prompt"]


def test_without_the_flag_nothing_changes_and_the_refusal_names_it(server, registry, machine):
    client = server.ollama
    assert client.pull("model").status == "success"
    for status, message in (
        refusal(client.pull, "tiny"),
        refusal(client.create, "new", from_="model"),
        refusal(client.copy, "model", "new"),
        refusal(client.delete, "model"),
        refusal(client.create_blob, fixture_path("config/version-1.toml")),
    ):
        assert status == 403 and "--manage" in message
    assert server.http.get("/api/version").json()["manage"] is False
    assert not (registry.requests or machine.store.exists() or machine.config.exists())


def test_pull_create_copy_and_delete(managed, machine, caplog):
    client = managed.ollama
    assert "ovenbird pull" in caplog.get_records("setup")[0].message
    assert "ovenbird pull" in refusal(client.chat, "tiny", HELLO)[1]
    steps = list(client.pull("tiny", stream=True))
    assert (steps[0].status, steps[-1].status) == ("pulling manifest", "success")
    assert "runs here" in steps[1].status
    assert (digest_of(WEIGHTS), len(WEIGHTS), len(WEIGHTS)) in [(s.digest, s.completed, s.total) for s in steps]

    parameters = {"num_ctx": 64, "temperature": 0.5}
    client.create(
        "pirate", from_="tiny", system="Arr.", parameters=parameters, messages=[{"role": "user", "content": "Hi"}]
    )
    client.copy("pirate", "me/parrot:v2")
    assert names(managed) == {"tiny:latest", "pirate", "me/parrot:v2"}
    shown = managed.http.post("/api/show", json={"model": "pirate:latest"}).json()
    assert (shown["system"], shown["license"], shown["template"]) == ("Arr.", "MIT", TURNS.decode())
    assert shown["parameters"].split() == ["stop", '"a"', "stop", '"b"', "temperature", "0.5", "num_ctx", "64"]
    invoke("create", "again", "-f", "-", stdin=shown["modelfile"])

    client.delete("tiny")
    client.delete("pirate")
    assert names(managed) == {"again", "me/parrot:v2"}
    for name in names(managed):
        assert prompt(managed, name).endswith("[system] Arr.\n[user] Hi\n\nHello\n[assistant]")
    assert {model.context_length for model in client.ps().models} == {64}
    client.delete("again")
    client.delete("me/parrot:v2")
    assert (names(managed), client.ps().models, list(machine.store.glob("blobs/*"))) == (set(), [], [])
    assert refusal(client.delete, "tiny")[0] == 404
    client.pull("tiny")
    assert client.chat("tiny", HELLO, options=SHORT).done


def test_open_webuis_requests(managed):
    """As backend/open_webui/routers/ollama.py sends them, from a container."""
    access = {"allowed_hosts": ("host.docker.internal",), "api_key": "KEY"}
    with in_thread(managed.catalog, **access) as server:
        server.http.headers.update({"Host": "host.docker.internal:8080", "Authorization": "Bearer KEY"})
        pulled = server.http.post("/api/pull", json={"name": "tiny", "model": "tiny", "insecure": True})
        assert json.loads(pulled.text.splitlines()[-1])["status"] == "success"
        body = {"name": "tiny:latest", "model": "tiny:latest"}
        assert server.http.request("DELETE", "/api/delete", json=body, headers={"Authorization": ""}).status_code == 401
        assert server.http.request("DELETE", "/api/delete", json=body).status_code == 200
    assert names(managed) == set()


@pytest.mark.peers
def test_a_name_with_an_owner_is_the_hubs_or_else_the_registrys(managed, registry):
    registry.add("someone/tiny:1b")
    pulled = {"hf.co/owner/gguf:F16": "owner/gguf:F16", "owner/checkpoint": "owner/checkpoint"}
    for name, served in (pulled | {"someone/tiny:1b": "someone/tiny:1b"}).items():
        answer = managed.http.post("/api/pull", json={"model": name, "stream": False})
        assert answer.json() == {"status": "success", "model": served}
        assert managed.ollama.generate(name, "Hi", raw=True, options=SHORT).done
    assert managed.ollama.show("hf.co/owner/gguf:latest").details.family == "llama"
    managed.ollama.delete("hf.co/owner/gguf")
    assert names(managed) == {"owner/checkpoint", "someone/tiny:1b"}
    assert refusal(managed.ollama.pull, "someone/absent")[0] == 404


def test_a_request_names_no_path_and_no_address(managed, registry, hub, machine, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(TINY, "private.gguf")
    address = f"127.0.0.1:{registry.server_port}/library/tiny"
    for name in (TINY, "private.gguf", "./private.gguf", address, f"http://{address}", f"ollama:{address}"):
        assert refusal(managed.ollama.pull, name)[0] == 400
        assert refusal(managed.ollama.create, "new", from_=name)[0] == 400
        assert refusal(managed.ollama.copy, name, "new")[0] == refusal(managed.ollama.delete, name)[0] == 404
    assert not registry.requests and not hub.requests

    managed.ollama.pull("tiny")
    for fields in ({"parameters": {"lora": TINY}}, {"path": TINY}, {"adapters": {"../a": digest_of(WEIGHTS)}}):
        assert managed.http.post("/api/create", json={"model": "new", "from": "tiny", **fields}).status_code == 400
    for name in ("../new", "private.gguf", "ollama:tiny", "a\nb"):
        assert refusal(managed.ollama.copy, "tiny", name)[0] == 400
    assert not machine.config.exists()

    variant(tmp_path / "beside", {"llama.context_length": 77})
    managed.ollama.copy("tiny", "beside")
    assert managed.http.get("/props?model=beside").json()["default_generation_settings"]["n_ctx"] != 77


def test_ollamas_store_and_the_models_that_were_given_stay(registry, ollama, machine):
    manifest = ollama("registry.ollama.ai/library/theirs/latest", model=WEIGHTS, template=TURNS)
    with serving(TINY, options=OPTIONS | {"chat_template": TEMPLATE}, manage=True) as server:
        assert server.ollama.pull("theirs").status == server.ollama.pull("model").status == "success"
        assert "never writes" in refusal(server.ollama.delete, "theirs")[1]
        assert refusal(server.ollama.delete, "model")[0] == refusal(server.ollama.copy, "theirs", "model")[0] == 409
        assert refusal(server.ollama.show, "unknown")[0] == 404, "which tells `ollama run` to pull it"
        server.ollama.create("theirs", from_="theirs", system="Mine.")
        assert "[system] Mine." in prompt(server, "theirs") and "Mine" not in prompt(server, "ollama:theirs")
    assert manifest.exists() and not list(machine.store.glob("blobs/*"))


@pytest.mark.parametrize(
    "place",
    [
        "models/llama/model.gguf",
        *(pytest.param(place, marks=pytest.mark.peers) for place in ("split", "models/llama/checkpoint")),
    ],
)
def test_a_model_is_made_of_uploads_and_takes_them_along_when_it_goes(managed, machine, place):
    path = fixture_path(place)
    client = managed.ollama
    files = {file.name: client.create_blob(file) for file in (path.iterdir() if path.is_dir() else [path])}
    assert managed.http.head(f"/api/blobs/{min(files.values())}").status_code == 200
    client.create_blob(TINY if path.is_file() else min(path.iterdir()))  # again
    adapter = fixture_path("lora/adapter.gguf")
    client.create("mine", files=files, adapters={adapter.name: client.create_blob(adapter)})
    with Engine(TINY, **OPTIONS) as engine:
        expected = engine.complete("Hi", lora=adapter, temperature=0, max_tokens=2).text
    assert client.generate("mine", "Hi", raw=True, options=SHORT).response == expected
    assert names(managed) == {"mine"}
    client.generate("mine", keep_alive=0)
    client.delete("mine")
    assert not [*machine.store.glob("blobs/*"), *machine.store.glob("uploads/*")]


def test_a_bad_upload_leaves_nothing(managed, machine):
    assert managed.http.post(f"/api/blobs/{digest_of(b'a')}", content=b"b").status_code == 400
    assert managed.http.head(f"/api/blobs/{digest_of(b'a')}").status_code == 404
    assert "not been uploaded" in refusal(managed.ollama.create, "mine", files={"m.gguf": digest_of(b"a")})[1]
    assert managed.http.post(f"/api/blobs/{digest_of(b'text')}", content=b"text").status_code == 201
    assert "not a GGUF" in refusal(managed.ollama.create, "mine", files={"m.gguf": digest_of(b"text")})[1]
    assert not [*machine.store.glob("blobs/*"), *machine.store.glob("uploads/*")] and not find_named("mine")


def test_only_a_server_that_manages_takes_a_body_as_large_as_a_model(managed, monkeypatch):
    async def gateway(scope, receive, send):
        """As on Ray, where every body is read into memory."""
        with pytest.raises(ApiError, match="over the limit"):
            await receive()
        await Response(status_code=413)(scope, receive, send)

    monkeypatch.setattr(limits, "BODY_BYTES", 1000)
    path = f"/api/blobs/{digest_of(WEIGHTS)}"
    assert managed.http.post(path, content=WEIGHTS).status_code == 201
    assert TestClient(guard(gateway, Access()), "http://127.0.0.1").post(path, content=WEIGHTS).status_code == 413


def test_a_pull_ends_when_its_client_hangs_up(managed, registry, machine, monkeypatch):
    monkeypatch.setattr("ovenbird.loading.ollama.registry.RETRY_SECONDS", (0.01,) * 100_000)
    registry.cut = (digest_of(WEIGHTS),)
    with managed.send("/api/pull", {"model": "tiny"}):
        wait_until(lambda: any(path.stat().st_size for path in machine.store.glob("blobs/*.partial")))
    wait_until(lambda: "unfinished" in invoke("cache", "list").stdout)
    assert names(managed) == set()


def test_a_named_model_answers_on_every_route_and_follows_its_file(machine, caplog):
    def write(system, more=""):
        table = f"[models.pirate]\nsource = '{TINY}'\nchat_template = '''{TEMPLATE}'''\nmax_tokens = 3\n"
        machine.config.write_text(f"{table}system = '{system}'\n{more}")

    write("Arr.")
    flags = {"defaults": {"max_tokens": 5, "ignore_eos": True}, "options": OPTIONS}
    with serving(**flags) as every, serving("pirate", **flags) as one, Engine("pirate", **OPTIONS) as engine:
        for path in CONVERSATIONS:
            body = request(path, HELLO, model="Pirate")
            assert token_counts(path, every.http.post(path, json=body).json())[0] == len(engine.chat_tokens(HELLO))
        lengths = [server.chat(model="pirate", max_tokens=None).usage.completion_tokens for server in (every, one)]
        assert lengths == [3, 5], "flags for all models yield to its own keys, and flags for it alone do not"
        runner = every.catalog.served["pirate"].slot.runner
        write("Yo ho ho.")
        assert "Yo ho ho." in prompt(every, "pirate") and "Yo ho ho." in prompt(one, "pirate")
        assert every.catalog.served["pirate"].slot.runner is runner, "its weights stay loaded"
        write("Half saved", "[models")
        assert "Yo ho ho." in prompt(every, "pirate") and "not valid TOML" in caplog.text
        write("Mended", "top_p = 2")
        assert "line 7: models.pirate.top_p" in refusal(every.ollama.chat, "pirate", HELLO)[1]


def test_a_modelfile_is_described_before_it_is_loaded(machine, ollama):
    thinks = b"{{ range .Messages }}{{ .Content }}{{ end }}{{ if .Think }}<think>{{ end }}"
    ollama("registry.ollama.ai/library/a/latest", model=WEIGHTS, template=thinks, params=b'{"num_ctx": 100}')
    ollama("registry.ollama.ai/library/b/latest", model=WEIGHTS, config=b'{"renderer": "qwen3.5"}')
    ollama("registry.ollama.ai/library/c/latest", model=WEIGHTS, template=TURNS)
    with serving(options=OPTIONS | {"context_length": 200}) as server:
        assert ["thinking" in server.ollama.show(name).capabilities for name in "abc"] == [True, True, False]
        for name in "ac":
            server.ollama.generate(name)
        assert {model.model: model.context_length for model in server.ollama.ps().models} == {
            "a:latest": 100,
            "c:latest": 200,
        }


def test_the_pulled_copy_is_served_and_described_truly(hub, tmp_path):
    def served_as():
        with serving(options=OPTIONS, serves_pulled_copies=True) as server:
            (listed,) = server.ollama.list().models
            server.ollama.generate(listed.model)
            return listed.details.quantization_level, server.ollama.ps().models[0].details.quantization_level

    invoke("pull", "owner/checkpoint", "--quantize=q8_0")
    assert served_as() == ("Q8_0", "Q8_0")
    assert len(list(tmp_path.glob("models/*.entry"))) == 1
    invoke("pull", "owner/checkpoint")
    assert "Q8_0" not in served_as()


def test_each_model_gets_the_context_that_it_has_and_the_start_says_so(machine, tmp_path, caplog):
    long = variant(tmp_path / "long.gguf", {"llama.context_length": 9000})
    short = fixture_path("models/gpt2/model.gguf")
    with serving(long, short, options=OPTIONS | {"context_length": 8192}) as server:
        assert "model has a context of only" in caplog.text
        for name in ("long", "model"):
            server.ollama.generate(name)
        with Engine(short, **OPTIONS) as engine:
            assert [model.context_length for model in server.ollama.ps().models] == [8192, engine.context_length]
    for models in ((long,), (long, short)):
        caplog.clear()
        with serving(*models, options=OPTIONS, memory=1 << 20):
            assert re.search(r"long .* a context of [\d,]+ of its 9,?000 tokens", caplog.text)


def test_ps_the_log_and_the_stream_show_how_far_a_prompt_has_come(server, engine, gate, caplog, monkeypatch):
    def ps():
        return invoke("ps", "--port", server.port).stdout.splitlines()[1]

    def ask():
        body = {"messages": secret, "max_tokens": 3, "ignore_eos": True, "stream": True, "return_progress": True}
        return events(server.http.post("/v1/chat/completions", json=body))

    secret = [{"role": "user", "content": os.urandom(400).hex()}]
    total = len(engine.chat_tokens(secret))
    monkeypatch.setattr(generate, "LOG_PROGRESS_SECONDS", 0.01)
    monkeypatch.setattr(generate, "_PROGRESS_SECONDS", 0.001)
    assert re.fullmatch(r"model +cpu +[\d.]+ [KM]iB +2,048 +idle +never", ps())
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(ask)
        gate.hold_at(2)
        assert f"1 request, reading 512 of {total} prompt tokens" in ps()
        caplog.set_level(logging.INFO, "ovenbird")
        wait_until(lambda: f"model has read 512 of {total} prompt tokens" in caplog.text)
        gate.open()
    progress = [chunk["prompt_progress"] for chunk in first.result() if "prompt_progress" in chunk]
    assert [(step["processed"], step["total"]) for step in progress[-2:]] == [(512, total), (total, total)]
    assert ask()[-1]["timings"].items() >= {"cache_n": total - 1, "predicted_n": 3}.items()
    wait_until(lambda: f"s: model, {total} prompt tokens, {total - 1} cached, 3 written" in caplog.text)
    assert secret[0]["content"][:20] not in caplog.text


@pytest.mark.peers
def test_stop(machine, catalog):
    with serving(TINY, options=OPTIONS, keep_alive=90) as server:
        address = ("--port", server.port)
        assert re.search(r"reference .* in 1m[23]\ds", invoke("ps", *address).stdout)
        assert "is not served" in invoke("stop", "typo", *address, status=1).stderr
        assert invoke("stop", "model", *address).stdout == "model is unloaded\n"
        assert json.loads(invoke("ps", "--json", *address).stdout)["models"] == []
    with in_thread(catalog, api_key="key") as locked:
        assert "API key" in invoke("ps", "--port", locked.port, status=1).stderr
        assert "model" in invoke("ps", "--port", locked.port, "--api-key=key").stdout
    assert "ovenbird serve" in invoke("ps", "--port", locked.port, status=1).stderr
