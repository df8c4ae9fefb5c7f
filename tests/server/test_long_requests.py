"""Requests that take long, or ask for much, leave the others and the log in peace."""

import json
import logging
import socket
import struct
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ovenbird import Session
from ovenbird.server import limits, request
from ovenbird.server.errors import ApiError
from ovenbird.server.http import app, wire
from tests.server.serving import HELLO, PATIENCE, wait_until

CHAT = "/v1/chat/completions"


@pytest.mark.parametrize(
    ("path", "body", "is_keep_alive"),
    [
        (CHAT, {"messages": HELLO}, lambda line: line == ": keep-alive"),
        ("/v1/completions", {"prompt": "a"}, lambda line: line == ": keep-alive"),
        ("/v1/responses", {"input": "a"}, lambda line: line == "event: response.in_progress"),
        ("/v1/messages", {"messages": HELLO}, lambda line: line == "event: ping"),
        ("/api/chat", {"messages": HELLO}, lambda line: json.loads(line)["message"]["content"] == ""),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_stream_is_kept_alive_during_prefill(server, gate, monkeypatch, path, body, is_keep_alive):
    monkeypatch.setattr(wire, "KEEP_ALIVE_SECONDS", 0.01)
    with server.http.stream("POST", path, json=body | {"stream": True, "max_tokens": 2, "temperature": 0}) as response:
        lines = response.iter_lines()
        for _ in range(3):
            assert any(map(is_keep_alive, lines))
        gate.open()
        rest = "".join(lines)
    assert any(ending in rest for ending in ('"length"', '"max_tokens"', '"max_output_tokens"'))


def test_the_official_clients_pass_over_keep_alives(server, engine, gate, monkeypatch):
    monkeypatch.setattr(wire, "KEEP_ALIVE_SECONDS", 0.005)
    greedy = {"temperature": 0}

    def openai_text():
        with server.client.responses.stream(model="model", input="Hello", max_output_tokens=2, **greedy) as stream:
            return list(stream)[-1].response.output_text

    def anthropic_text():
        with server.anthropic.messages.stream(model="model", messages=HELLO, max_tokens=2, extra_body=greedy) as stream:
            return stream.get_final_text()

    def ollama_text():
        parts = server.ollama.chat("model", HELLO, stream=True, options={"num_predict": 2, **greedy})
        return "".join(part.message.content for part in parts)

    def hold_the_next_step():
        wait_until(server.sequences)
        threading.Timer(0.1, gate.allow, [held + 2]).start()

    texts = []
    for ask in (openai_text, anthropic_text, ollama_text):
        held = gate.steps
        threading.Thread(target=hold_the_next_step).start()
        texts.append(ask())
    gate.open()
    assert texts == [engine.chat(HELLO, max_tokens=2, **greedy).text] * 3


def test_many_choices_are_prepared_once_and_not_at_all_after_a_hang_up(server, catalog, monkeypatch):
    calls = {"add_messages": 0, "astream": 0}
    may_go_on = threading.Event()

    def counted(name, method):
        def call(*arguments, **settings):
            calls[name] += 1
            assert name == "add_messages" or may_go_on.wait(PATIENCE)
            return method(*arguments, **settings)

        return call

    for name in calls:
        monkeypatch.setattr(Session, name, counted(name, getattr(Session, name)))
    schema = {"type": "object", "properties": {f"key{number}": {"type": "integer"} for number in range(450)}}
    hang_ups = server.metric("ovenbird_requests_total", status="499")
    with server.send(CHAT, {"messages": HELLO, "n": 64, "json_schema": schema}):
        wait_until(lambda: calls["astream"])
    wait_until(lambda: server.metric("ovenbird_requests_total", status="499") > hang_ups)
    may_go_on.set()
    wait_until(lambda: not catalog.served["model"].slot.users)
    wait_until(server.is_idle)
    assert calls == {"add_messages": 1, "astream": 1}


def test_log_probabilities_are_counted_as_they_come(server, monkeypatch):
    monkeypatch.setattr(limits, "LOGPROBS", 100)
    body = {"messages": HELLO, "logprobs": True, "top_logprobs": 9, "ignore_eos": True}
    assert server.http.post(CHAT, json=body | {"max_tokens": 10}).status_code == 200
    assert "over the limit of 100" in server.http.post(CHAT, json=body).json()["error"]["message"]
    wait_until(server.is_idle)


def test_an_unread_stream_stops_generating(server, gate):
    """The reply would be 3 MB, which is more than the sockets hold."""
    body = {"messages": HELLO, "stream": True, "ignore_eos": True, "logprobs": True, "top_logprobs": 20}
    gate.open()
    counts = [0]

    def has_stalled():
        counts.append(gate.steps)
        return gate.steps > 10 and counts[-5:] == [gate.steps] * 5

    with server.send(CHAT, body):
        wait_until(has_stalled, interval=0.1)
        assert server.sequences() or server.metric("ovenbird_cache_pages_used")
        assert gate.steps < 1500
        assert server.chat().usage.completion_tokens
    wait_until(server.is_idle)


def test_a_client_that_stops_reading_is_dropped(server, monkeypatch):
    monkeypatch.setattr(limits, "READER_IDLE_SECONDS", 0.05)
    hang_ups = server.metric("ovenbird_requests_total", status="499")
    with server.stall():
        wait_until(lambda: server.metric("ovenbird_requests_total", status="499") > hang_ups)
        wait_until(server.is_idle)


def test_too_many_parts_are_refused_before_the_body_is_parsed(server, monkeypatch):
    monkeypatch.setattr(request.pydantic_core, "from_json", None)
    parts = ",".join(['{"type":"text","text":"a"}'] * 700_000)
    response = server.http.post(CHAT, content=f'{{"messages":[{{"role":"user","content":[{parts}]}}]}}')
    assert response.status_code == 400
    assert "limit of 100,000 objects and arrays" in response.json()["error"]["message"]


@given(st.lists(st.text('"\\{[,:a')), st.integers(1, 9))
def test_marks_inside_strings_do_not_count_towards_the_limits(texts, piece):
    data = json.dumps(texts).encode()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(request, "_SCANNED_BYTES", piece)
        patch.setattr(limits, "JSON_CONTAINERS", 1)
        patch.setattr(limits, "JSON_VALUES", max(0, len(texts) - 1))
        patch.setattr(limits, "JSON_KEYS", 0)
        assert request.parse_json(data) == texts
        with pytest.raises(ApiError, match="objects and arrays"):
            request.parse_json(data + b"[")
        with pytest.raises(ApiError, match="values"):
            request.parse_json(data + b",")


def test_the_server_answers_while_a_body_is_parsed(server, monkeypatch):
    may_go_on = threading.Event()
    parsing = threading.Event()

    def parse_json(data):
        parsing.set()
        assert may_go_on.wait(PATIENCE)
        return json.loads(data)

    monkeypatch.setattr(app, "parse_json", parse_json)
    with server.send(CHAT, {"messages": HELLO, "max_tokens": 1}) as connection:
        assert parsing.wait(PATIENCE)
        assert server.http.get("/health").status_code == 200
        may_go_on.set()
        assert connection.recv(12) == b"HTTP/1.1 200"


def test_hang_ups_leave_the_log_quiet(server, caplog):
    body = {"messages": HELLO, "stream": True, "ignore_eos": True, "n": 64, "max_tokens": 50}
    with caplog.at_level(logging.WARNING):
        for number in range(12):
            with server.send(CHAT, body) as connection:
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))  # a reset
                for _ in range(1 + number % 3):
                    connection.recv(512)
        wait_until(server.is_idle)
    assert not caplog.records


@pytest.mark.parametrize(
    "body", [{}, {"a": []}, {"a": list(range(1000)), "b": {"c": [{"d": "é"}], "e": {}}, "f": None}]
)
def test_a_body_encoded_in_pieces_is_the_same(body):
    assert json.loads(wire._encode_in_pieces(body)) == body
