"""What one client can learn of another's prompt from the cache."""

import json

import pytest

from ovenbird.backends.cache import PAGE_TOKENS
from tests.engines import computed, record_steps
from tests.media.cases import data_url, noise, record_encodings, saved
from tests.retrieval.cases import retrieval_engine
from tests.server.serving import serving
from tests.support import fixture_path

CHAT = "/v1/chat/completions"
OPENING = "You are a bank's assistant, and all that a customer says to you is a secret. "


def chat(text):
    return {"messages": [{"role": "user", "content": text}]}


BODIES = {
    CHAT: chat,
    "/v1/messages": chat,
    "/api/chat": chat,
    "/v1/responses": lambda text: {"input": text},
    "/v1/completions": lambda text: {"prompt": text},
    "/api/generate": lambda text: {"prompt": text},
    "/completion": lambda text: {"prompt": text},
}


@pytest.fixture
def cached(server, catalog, monkeypatch):
    """Call it to make a request, and get the number of its tokens that were cached."""
    replies = []
    monkeypatch.setattr(catalog, "reply_listeners", [lambda model, reply: replies.append(reply)])

    def ask(text, path=CHAT, **fields):
        response = server.http.post(path, json=BODIES[path](text) | {"max_tokens": 1, "stream": False} | fields)
        assert response.status_code == 200, response.text
        return replies.pop().usage.cached_tokens

    return ask


@pytest.mark.parametrize("path", BODIES)
def test_the_right_digit_of_a_pin_looks_like_a_wrong_one(cached, path):
    opening = f"{path:.<20}{OPENING}My PIN is "
    cached(f"{opening}4817", path)
    counts = {cached(f"{opening}{digit}", path) for digit in range(10)}
    assert len(counts) == 1
    assert counts.pop() >= PAGE_TOKENS


@pytest.mark.parametrize("path", BODIES)
def test_clients_that_name_themselves_share_nothing(cached, path):
    clients = [
        {},
        {"cache_salt": "a"},
        {"cache_salt": "b"},
        {"user": "a"},
        {"safety_identifier": "a"},
        {"metadata": {"user_id": "a"}},
        {"cache_salt": "a", "user": "b"},
        {"cache_salt": 'a", "b'},
    ]
    text = f"{path:-<40}{OPENING}"
    assert [cached(text, path, **client) for client in clients] == [0] * len(clients)
    assert all(cached(text, path, **client) > PAGE_TOKENS for client in clients)


@pytest.mark.parametrize(
    "user_id",
    [
        lambda device, session: f"user_{device * 64}_account__session_{session * 8}-f78c-48c3-a745-e3036a3ecc33",
        lambda device, session: json.dumps({"device_id": device, "account_uuid": "1", "session_id": session}),
    ],
    ids=["joined", "json"],
)
def test_claude_codes_sessions_share_on_one_device_only(cached, user_id):
    counts = [cached(OPENING, "/v1/messages", metadata={"user_id": user_id(*ids)}) for ids in ("a1", "a2", "b2")]
    assert [count > PAGE_TOKENS for count in counts] == [False, True, False]
    assert counts[2] == 0


def test_a_guess_at_anothers_query_is_no_quicker_to_rerank():
    with retrieval_engine("qwen3-reranker") as engine:
        steps = record_steps(engine)
        engine.rerank("My PIN is 4817", ["clay", "mud"])
        for guess in ("My PIN is 4817", "My PIN is 4", "My PIN is 5"):
            steps.clear()
            engine.rerank(guess, ["clay"])
            assert computed(steps) == len(engine.reranking_tokens(guess, "clay"))
        assert engine.stats().cached_pages == 0


def test_a_picture_is_no_quicker_for_having_been_anothers(monkeypatch):
    tiles = record_encodings(monkeypatch)
    part = {"type": "image_url", "image_url": {"url": data_url(saved(noise()))}}
    with serving(fixture_path("vision/qwen35/model.gguf"), options={"threads": 1}) as server:
        counts = []
        for user, text in (("a", "What?"), ("a", "Who?"), ("b", "What?")):
            server.chat(messages=[{"role": "user", "content": [{"type": "text", "text": text}, part]}], user=user)
            counts.append(len(tiles))
    assert counts == [1, 1, 2]
