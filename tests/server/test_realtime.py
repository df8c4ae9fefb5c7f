"""/v1/realtime, through OpenAI's client."""

import base64
import json

import pytest
from openai.types.realtime import RealtimeServerEvent
from pydantic import TypeAdapter
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from ovenbird.server import limits
from tests.server.serving import PATIENCE, in_thread, serving, wait_until
from tests.speech.sounds import TINY, at_rate, words
from tests.support import fixture_path

COMPLETED = "conversation.item.input_audio_transcription.completed"
DELTA = "conversation.item.input_audio_transcription.delta"
SPEECH = (at_rate(fixture_path("audio/german.ogg"), 24_000).clip(-1, 1) * 32767).astype("<i2").tobytes()
SECOND = 48_000  # bytes
DIRECT = {"proxy": None}


@pytest.fixture(scope="module")
def server():
    with serving(TINY, options={"threads": 1, "quantize": "q8_0"}) as server:
        yield server


def realtime(server):
    return server.client.realtime.connect(extra_query={"intent": "transcription"}, websocket_connection_options=DIRECT)


def socket_to(server, path="/v1/realtime", **options):
    return connect(f"ws://127.0.0.1:{server.port}{path}", **DIRECT, **options)


def configure(connection, **input):
    connection.session.update(session={"type": "transcription", "audio": {"input": input}})


def append(connection, data, size=9601):
    """The size is odd, so samples are split."""
    for start in range(0, len(data), size):
        connection.input_audio_buffer.append(audio=base64.b64encode(data[start : start + size]).decode())


def until(connection, kind):
    """The events up to the next of this kind, each checked against OpenAI's types."""
    events = []
    while not events or events[-1].type != kind:
        events.append(TypeAdapter(RealtimeServerEvent).validate_json(connection.recv_bytes()))
        assert kind == "error" or events[-1].type != "error", events[-1]
    return events


def test_pauses_end_turns(server):
    with realtime(server) as connection:
        configure(connection, transcription={"model": "gpt-4o-transcribe", "language": "de"})
        created, updated = until(connection, "session.updated")
        assert (created.type, updated.session.audio.input.transcription.language) == ("session.created", "de")
        append(connection, (bytes(SECOND) + SPEECH + bytes(2 * SECOND)) * 2)
        turns = [until(connection, COMPLETED) for _ in range(2)]
    for began, (started, *deltas, stopped, committed, completed) in zip((1, 7.8), turns, strict=True):
        assert words(completed.transcript).startswith("guten morgen")
        assert "".join(event.delta for event in deltas) == completed.transcript
        assert {event.item_id for event in (started, *deltas, stopped, committed)} == {completed.item_id}
        assert (started.audio_start_ms / 1000, stopped.audio_end_ms / 1000) == pytest.approx(
            (began, began + 4), abs=0.5
        )
    assert turns[1][-2].previous_item_id == turns[0][-1].item_id
    wait_until(lambda: not server.catalog.served[TINY].slot.users)


def test_the_client_ends_turns_and_a_bad_event_ends_nothing(server):
    with realtime(server) as connection:
        configure(
            connection,
            turn_detection=None,
            transcription={"language": "de"},
            format={"type": "audio/pcm", "rate": 24_000},
        )
        mistakes = {
            "no sound to commit": {"type": "input_audio_buffer.commit"},
            "base64": {"type": "input_audio_buffer.append", "audio": "?"},
            "only transcribe": {"type": "response.create"},
            "session.type": {"type": "session.update", "session": {"type": "realtime"}},
            "'xx' is not one": {"type": "session.update", "session": {"input_audio_transcription": {"language": "xx"}}},
            "is not served": {"type": "session.update", "session": {"input_audio_transcription": {"model": "a/b"}}},
        }
        for cause, event in mistakes.items():
            connection.send(event | {"event_id": cause})
            error = until(connection, "error")[-1].error
            assert cause in error.message and error.event_id == cause
        append(connection, SPEECH[: SECOND // 2])
        connection.input_audio_buffer.clear()
        append(connection, SPEECH)
        connection.input_audio_buffer.commit()
        cleared, *deltas, committed, completed = until(connection, COMPLETED)
    assert (cleared.type, committed.type) == ("input_audio_buffer.cleared", "input_audio_buffer.committed")
    assert {event.type for event in deltas} == {DELTA}
    assert words(completed.transcript).startswith("guten morgen")


def test_the_betas_form_and_provisional_text(server):
    settings = {"input_audio_format": "pcm16", "input_audio_transcription": {"model": "whisper-1", "language": "de"}}
    settings["include"] = ["item.input_audio_transcription.provisional"]
    with socket_to(server, additional_headers={"OpenAI-Beta": "realtime=v1"}) as socket:
        socket.send("{")
        socket.send(json.dumps({"type": "transcription_session.update", "session": settings}))
        audio = base64.b64encode(SPEECH[: SECOND * 6 // 5]).decode()
        socket.send(json.dumps({"type": "input_audio_buffer.append", "audio": audio}))
        events = [json.loads(socket.recv(PATIENCE)) for _ in range(5)]
    kinds = ["transcription_session.created", "error", "transcription_session.updated"]
    assert [event["type"] for event in events[:4]] == [*kinds, "input_audio_buffer.speech_started"]
    assert words(events[4]["text"]).startswith("guten")


def test_the_rules_for_keys_origins_and_the_queue(server):
    key = {"Authorization": "Bearer secret"}

    def status(path="/v1/realtime", **options):
        try:
            with socket_to(guarded, path, **options) as socket:
                return json.loads(socket.recv(PATIENCE))["type"]
        except InvalidStatus as error:
            return error.response.status_code

    with in_thread(server.catalog, api_key="secret", max_requests=1) as guarded:
        assert status() == status(additional_headers={"Authorization": "Bearer wrong"}) == 401
        assert status(subprotocols=["realtime", "openai-insecure-api-key.wrong"]) == 401
        assert status(additional_headers=key, origin="https://example.com") == 403
        assert status("/v1/chat/completions", additional_headers=key) == 404
        with socket_to(guarded, subprotocols=["realtime", "openai-insecure-api-key.secret"]) as first:
            assert first.subprotocol == "realtime"
            assert status(additional_headers=key) == 429
        wait_until(lambda: status(additional_headers=key, origin=guarded.url) == "session.created")


def test_an_idle_session_ends(server, monkeypatch):
    monkeypatch.setattr(limits, "SOCKET_IDLE_SECONDS", 0.05)
    with socket_to(server) as socket:
        _, expired = (json.loads(socket.recv(PATIENCE)) for _ in range(2))
        assert expired["error"]["code"] == "session_expired"
        with pytest.raises(ConnectionClosed):
            socket.recv(PATIENCE)
