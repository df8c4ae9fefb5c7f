"""Several models on one port: loading on demand, unloading, and the memory that they share."""

import json
import random
import shutil
import socket
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ollama as ollama_client
import openai
import pytest

from ovenbird import Engine, OptionError
from ovenbird.base.memory import BUDGET
from ovenbird.server import limits
from tests.loading.conftest import ollama  # noqa: F401 (a fixture)
from tests.server.mixed import ask_at_random, solo_replies
from tests.server.serving import HELLO, PATIENCE, TINY, TINY_OPTIONS, serving, variant, wait_until
from tests.support import fixture_path

OPTIONS = TINY_OPTIONS | {"context_length": 256}
NAMES = ("a", "b", "c")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Three models of one size that answer differently."""
    folder = tmp_path_factory.mktemp("models")
    bases = zip(NAMES, (10.0, 1e3, 1e5), strict=True)
    return [variant(folder / f"{name}.gguf", {"llama.rope.freq_base": base}) for name, base in bases]


@pytest.fixture
def two_of_three(files):
    """A server whose budget has room for two of the models."""
    plenty = 1 << 30
    with serving(*files, options=OPTIONS, memory=plenty) as server:
        server.ollama.generate("a")
        left = BUDGET.left
        server.ollama.generate("b")
        size = left - BUDGET.left
    taken = plenty - left - size  # by other tests' engines
    with serving(*files, options=OPTIONS, memory=taken + int(2.5 * size)) as server:
        yield server


def loaded(server):
    return {model.model for model in server.ollama.ps().models}


def test_models_load_on_first_request_and_answer_as_themselves(files):
    with serving(*files, options=OPTIONS) as server:
        listed = [(model.id, model.loaded, model.context_length) for model in server.client.models.list()]
        assert listed == [(name, False, 256) for name in NAMES]
        assert server.ollama.show("c").details.family == "llama"
        texts = [server.chat(model=name, temperature=0).choices[0].message.content for name in "ab"]
        assert loaded(server) == {"a", "b"}
        with pytest.raises(openai.NotFoundError, match="use 'a' or 'b' or 'c'"):
            server.chat(model="gpt-4o")
    for file, text in zip(files, texts, strict=False):
        with Engine(file, **OPTIONS) as engine:
            assert engine.chat(HELLO, max_tokens=8, temperature=0).text == text
    assert texts[0] != texts[1]


def test_an_idle_model_is_unloaded(files):
    with serving(*files, options=OPTIONS, keep_alive=0.05) as server:
        server.ollama.chat("b", HELLO, options={"num_predict": 1}, keep_alive=-1)
        server.chat(model="a")
        wait_until(lambda: loaded(server) == {"b"})
        assert server.ollama.generate("b", keep_alive=0).done_reason == "unload"
        wait_until(lambda: not loaded(server))
        assert server.ollama.chat("c", keep_alive="1h").done_reason == "load"
        assert loaded(server) == {"c"}


@pytest.mark.parametrize("stream", [False, True])
def test_an_idle_connection_keeps_nothing_of_an_unloaded_model(files, stream):
    with serving(*files, options=OPTIONS) as server:
        body = {"model": "a", "messages": HELLO, "max_tokens": 2, "stream": stream}
        response = server.http.post("/v1/chat/completions", json=body).raise_for_status()
        driver = weakref.ref(server.catalog.served["a"].runner._runner.driver)
        server.ollama.generate("a", keep_alive=0)
        wait_until(lambda: driver() is None)
        assert not response.extensions["network_stream"].get_extra_info("is_readable")  # as it would be once closed


def test_the_least_recently_used_makes_room(two_of_three):
    for name in "abac":
        two_of_three.chat(model=name)
    assert loaded(two_of_three) == {"a", "c"}


class Holder:
    """Keeps a request to a model running until it is let go."""

    def __init__(self, server, name, monkeypatch):
        server.chat(model=name)
        self.let_go = threading.Event()
        started = threading.Event()
        engine = server.catalog.served[name].runner
        open_session = engine.session

        def session(**settings):
            started.set()
            assert self.let_go.wait(PATIENCE)
            return open_session(**settings)

        monkeypatch.setattr(engine, "session", session)
        self.answer = ThreadPoolExecutor(1).submit(server.chat, model=name, temperature=0)
        assert started.wait(PATIENCE)


def test_no_model_is_unloaded_under_a_running_request(two_of_three, monkeypatch):
    server = two_of_three
    a, b = (Holder(server, name, monkeypatch) for name in "ab")
    server.ollama.generate("a", keep_alive=0)
    with ThreadPoolExecutor(1) as pool:
        c = pool.submit(server.chat, model="c")
        wait_until(lambda: BUDGET.left < 0)
        assert (loaded(server), c.done()) == ({"a", "b"}, False)
        b.let_go.set()
        assert c.result().model == "c"
    assert loaded(server) == {"a", "c"}
    a.let_go.set()
    assert [holder.answer.result().usage.completion_tokens for holder in (a, b)] == [8, 8]


def test_the_wait_for_room_has_a_limit(two_of_three, monkeypatch):
    monkeypatch.setattr(limits, "ROOM_WAIT_SECONDS", 0.01)
    holders = [Holder(two_of_three, name, monkeypatch) for name in "ab"]
    with pytest.raises(openai.InternalServerError, match="other models are busy") as refusal:
        two_of_three.chat(model="c")
    assert refusal.value.status_code == 503
    for holder in holders:
        holder.let_go.set()
        holder.answer.result()
    assert two_of_three.chat(model="c").model == "c"


def test_a_request_that_leaves_while_it_waits_for_room_holds_up_nobody(two_of_three, monkeypatch):
    server = two_of_three
    holders = [Holder(server, name, monkeypatch) for name in "ab"]
    with server.send("/api/generate", {"model": "c"}):
        wait_until(lambda: BUDGET.left < 0)
    assert server.http.post("/tokenize", json={"model": "a", "content": "z"}).status_code == 200
    for holder in holders:
        holder.let_go.set()
        holder.answer.result()
    assert loaded(server) == {"a", "b"}


def test_a_query_that_leaves_while_it_waits_for_room_is_cancelled_too(two_of_three, monkeypatch):
    server = two_of_three
    holders = [Holder(server, name, monkeypatch) for name in "ab"]
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(b"GET /props?model=c HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n")
        wait_until(lambda: BUDGET.left < 0)
    wait_until(lambda: BUDGET.left >= 0)
    for holder in holders:
        holder.let_go.set()


def test_requests_go_on_beside_an_old_one_that_a_load_waits_for(two_of_three, monkeypatch):
    server = two_of_three
    holders = [Holder(server, name, monkeypatch) for name in "ab"]
    with server.send("/api/generate", {"model": "c"}):
        wait_until(lambda: BUDGET.left < 0)
        assert server.http.post("/tokenize", json={"model": "a", "content": "z"}).status_code == 200
        for holder in holders:
            holder.let_go.set()


def test_a_stalled_reader_holds_up_nobody_and_yields_its_memory(two_of_three, monkeypatch):
    server = two_of_three
    monkeypatch.setattr(limits, "READER_IDLE_SECONDS", PATIENCE)
    a, b = (Holder(server, name, monkeypatch) for name in "ab")
    slot = server.catalog.served["a"].slot
    with ThreadPoolExecutor(1) as pool:
        c = pool.submit(server.chat, model="c")
        wait_until(lambda: BUDGET.left < 0)
        with server.stall(model="a"):
            wait_until(lambda: slot.users == 4)  # two requests, each with a call on a thread
            a.let_go.set()
            a.answer.result()
            wait_until(lambda: any(use.is_stalled for use in slot.uses.copy()))
            assert server.chat(model="a").model == "a"
            assert not c.done()
        assert c.result().model == "c"
    b.let_go.set()


def test_newer_requests_cannot_keep_a_load_waiting_for_ever(two_of_three, monkeypatch):
    server = two_of_three
    a, b = (Holder(server, name, monkeypatch) for name in "ab")
    served = server.catalog.served["a"]
    with server.send("/api/generate", {"model": "c"}) as c:
        wait_until(lambda: BUDGET.left < 0)
        newer = served.residency.acquire(served.slot, served.opener).result(0)
        a.let_go.set()
        wait_until(lambda: served.slot.uses == {newer})
        newest = served.residency.acquire(served.slot, served.opener)
        assert newest.cancel()
        served.residency.release(newer)
        assert c.recv(12) == b"HTTP/1.1 200"
    b.let_go.set()


def test_mixed_requests_with_hang_ups_equal_their_solo_runs(two_of_three, files):
    """tests/server/test_soak.py does this at length, and watches the process's memory."""
    solo = solo_replies(dict(zip(NAMES, files, strict=True)), OPTIONS)

    def client(number):
        ask_at_random(two_of_three, solo, random.Random(number))
        assert len(loaded(two_of_three)) <= 2

    with ThreadPoolExecutor(8) as clients:
        list(clients.map(client, range(40)))
    wait_until(lambda: not any(served.slot.users for served in two_of_three.catalog.served.values()))
    assert BUDGET.left >= 0


def test_a_model_that_cannot_load_fails_alone_and_may_be_mended(files, tmp_path):
    broken = tmp_path / "broken.gguf"
    broken.write_bytes(files[0].read_bytes()[:5000])
    with serving(files[0], broken, options=OPTIONS) as server:
        with pytest.raises(ollama_client.ResponseError, match=r"broken cannot be loaded: .*broken\.gguf"):
            list(server.ollama.chat("broken", HELLO, stream=True))
        assert server.chat(model="a").model == "a"
        shutil.copy(files[1], broken)
        assert server.chat(model="broken").model == "broken"


def test_files_of_one_name_are_told_apart_by_their_folders(tmp_path):
    (tmp_path / "encoder").mkdir()
    encoder = variant(tmp_path / "encoder/model.gguf", {"llama.attention.causal": False})
    other = fixture_path("models/qwen2/model.gguf")
    with serving(TINY, other, encoder) as server:
        listed = {model.id: model.capabilities[0] for model in server.client.models.list()}
        assert listed == {"llama/model": "chat", "qwen2/model": "chat", "encoder/model": "embeddings"}
        assert server.client.models.retrieve(str(other)).id == "qwen2/model"
        assert server.lenient.embeddings.create(model="text-embedding-3-small", input="a").model == "encoder/model"


@pytest.mark.parametrize(
    ("fields", "cause"),
    [({"alias": "x"}, "--alias"), ({"defaults": {"top_p": 2}}, "top_p"), ({"options": {"threads": 0}}, "threads")],
)
def test_a_bad_flag_stops_the_start(files, fields, cause):
    with pytest.raises(OptionError, match=cause), serving(*files, **fields):
        pass


def test_with_no_model_named_every_local_one_is_served(ollama, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    weights = Path(TINY).read_bytes()
    ollama("registry.ollama.ai/library/tiny/latest", model=weights)
    with serving(options=OPTIONS | {"cache_dir": tmp_path / "cache", "device": "reference"}) as server:
        assert [model.model for model in server.ollama.list().models] == ["tiny:latest"]
        assert server.chat(model="tiny").model == "tiny:latest"
        for name in ("llama3", TINY, "owner/repo"):
            with pytest.raises(openai.NotFoundError):
                server.chat(model=name)

        ollama("registry.ollama.ai/library/later/1b", model=weights, params=json.dumps({"stop": ["x"]}).encode())
        assert server.ollama.chat("later:1b", HELLO, options={"num_predict": 1}).done
        assert {model.id for model in server.client.models.list()} == {"tiny:latest", "later:1b"}
