"""A client that leaves takes its work with it, and nobody else's."""

import gc
from concurrent.futures import ThreadPoolExecutor

import pytest

from ovenbird.server.generate import Replies
from tests.server.serving import HELLO, wait_until

CHAT = "/v1/chat/completions"
ENDLESS = {"messages": HELLO, "ignore_eos": True}


def hang_up(server, connection):
    before = server.metric("ovenbird_requests_total", status="499")
    connection.close()
    wait_until(lambda: server.metric("ovenbird_requests_total", status="499") == before + 1)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("stage", "step"), [("prefill", 1), ("decode", 5)])
def test_the_step_in_progress_is_the_last(server, gate, stream, stage, step):
    prompt = f"{stream} {stage} " + "z" * (1500 if stage == "prefill" else 1)
    connection = server.send(
        CHAT, ENDLESS | {"messages": [{"role": "user", "content": prompt}], "stream": stream, "n": 2}
    )
    wait_until(lambda: server.sequences() == 2)
    gate.hold_at(step)
    hang_up(server, connection)
    gate.open()
    wait_until(server.is_idle)
    assert gate.steps == step


@pytest.mark.parametrize("stream", [False, True])
def test_leaving_the_queue_does_not_disturb_the_running(server, engine, gate, stream):
    with ThreadPoolExecutor(1) as pool:
        staying = pool.submit(server.chat, temperature=0)
        gate.hold_at(2)
        connection = server.send(CHAT, ENDLESS | {"stream": stream})
        wait_until(lambda: server.sequences() == 2)
        hang_up(server, connection)
        gate.open()
        text = staying.result().choices[0].message.content
    wait_until(server.is_idle)
    assert gate.steps == 8
    assert text == engine.chat(HELLO, max_tokens=8, temperature=0).text


@pytest.mark.parametrize("stream", [False, True])
def test_unread_chunks_do_not_wait_for_the_garbage_collector(server, gate, stream):
    def all_replies():
        return {each for each in gc.get_objects() if type(each) is Replies}

    earlier = all_replies()
    gc.disable()
    try:
        connection = server.send(CHAT, ENDLESS | {"stream": stream})
        gate.hold_at(5)
        hang_up(server, connection)
        gate.open()
        wait_until(lambda: all_replies() <= earlier)
    finally:
        gc.enable()


def test_embedding_ends_with_the_step_in_progress(server, gate):
    texts = [f"{number} " + "z" * 400 for number in range(100)]
    connections = [server.send("/v1/embeddings", {"input": texts}) for _ in range(4)]
    gate.hold_at(1)
    for connection in connections:
        hang_up(server, connection)
    gate.open()
    wait_until(server.is_idle)
    assert gate.steps == 1


def test_chat_takes_turns_with_many_long_embedding_requests(server, gate):
    texts = [f"{number} " + "z" * 400 for number in range(200)]
    connections = [server.send("/v1/embeddings", {"input": texts}) for _ in range(6)]
    wait_until(lambda: server.sequences() >= 6 * 5)
    queued = server.sequences()
    with server.send(CHAT, {"messages": HELLO, "max_tokens": 1}) as chat:
        wait_until(lambda: server.sequences() > queued)
        gate.allow(30)  # of about a thousand
        assert chat.recv(12) == b"HTTP/1.1 200"
    for connection in connections:
        hang_up(server, connection)
    gate.open()
    wait_until(server.is_idle)


def test_leaving_in_the_middle_of_the_body_is_no_error(server, caplog):
    hang_up(server, server.send(CHAT, ENDLESS, withhold=5))
    assert not caplog.records


def test_finished_work_is_counted(server):
    def counts():
        tokens = [server.metric("ovenbird_tokens_total", model="model", kind=kind) for kind in ("prompt", "completion")]
        return [*tokens, server.metric("ovenbird_requests_total", route=CHAT, status="200")]

    before, usage = counts(), server.chat().usage
    assert [new - old for new, old in zip(counts(), before, strict=True)] == [
        usage.prompt_tokens,
        usage.completion_tokens,
        1,
    ]
