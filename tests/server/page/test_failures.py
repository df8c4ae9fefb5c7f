"""Errors in plain words, and what is sent after one."""

import pytest

from ovenbird.generation import sampler
from ovenbird.server import limits
from tests.server.page.browsing import CHAT_ROUTE, OTHER_NAME, expect
from tests.server.serving import HELLO, in_thread, wait_until

pytestmark = pytest.mark.peers


def test_a_wrong_key_gets_a_prompt_that_escape_closes(open_chat, catalog, script):
    with in_thread(catalog, api_key="secret") as server:
        chat = open_chat(server.url)
        prompt = chat.page.get_by_role("dialog")
        key = prompt.get_by_label("Key", exact=True)
        expect(prompt).to_contain_text("This server needs a key.")
        key.fill("wrong")
        key.press("Enter")
        expect(prompt).to_contain_text("That key was not accepted.")
        chat.photograph("key")
        key.press("Escape")
        chat.press("Enter the key")
        key.fill("secret")
        key.press("Enter")
        chat.talk(script, "Hi.", "Hello.")
        expect(chat.alert).to_be_hidden()


def test_a_name_that_the_server_no_longer_allows_is_a_403(open_chat, catalog, script):
    with in_thread(catalog, allowed_hosts=(OTHER_NAME,)) as first:
        chat = open_chat(f"http://{OTHER_NAME}:{first.port}")  # Over plain HTTP, many of a browser's features are gone.
        chat.talk(script, "One?", "First.")
    with in_thread(catalog, port=first.port):
        chat.say("Two?")
        expect(chat.alert).to_contain_text("turns this page away: this Host header is not the server's name")


def test_a_message_over_the_limit_is_a_413_and_gives_way_to_the_next(chat, script, monkeypatch):
    monkeypatch.setattr(limits, "BODY_BYTES", 1 << 20)
    chat.attach({"log.txt": b"z" * (8 << 20)})
    expect(chat.alert).to_contain_text("log.txt was not attached. This is too large to send")
    monkeypatch.setattr(limits, "BODY_BYTES", 1000)
    chat.say("z " * 500)
    expect(chat.alert).to_contain_text("This is too large to send: the body is over the limit")
    chat.talk(script, "Short?", "Yes.")
    assert chat.history() == ["Short?"]


def test_a_full_queue_is_a_429_whose_reason_outlasts_a_reload(open_chat, catalog, script):
    with in_thread(catalog, max_requests=1) as server:
        chat = open_chat(server.url)
        with server.send("/v1/chat/completions", {"messages": HELLO}, withhold=1):
            wait_until(lambda: server.http.post("/tokenize", json={"content": ""}).status_code == 429)
            chat.say("One?")
            expect(chat.alert).to_contain_text("The server is busy")
            chat.page.reload()
            expect(chat.alert).to_contain_text("The server is busy")
            chat.photograph("busy")
        wait_until(lambda: server.http.post("/tokenize", json={"content": ""}).is_success)
        script("First.")
        chat.press("Try again")
        chat.shows("One?", "First.")
        expect(chat.alert).to_be_hidden()


def test_an_error_in_mid_stream_keeps_the_text_and_the_reason(chat, engine, monkeypatch):
    tokens = engine.tokenizer.encode("1234")
    monkeypatch.setattr(sampler, "draw", lambda *_: tokens.pop(0))  # The fifth draw raises.
    chat.say("Count.")
    expect(chat.alert).to_contain_text("The server could not answer: the server failed")
    chat.page.reload()
    chat.shows("Count.", "1234")
    expect(chat.alert).to_contain_text("the server failed")
    chat.photograph("failed")


def test_a_failed_reply_is_not_sent_as_an_empty_turn(chat, script):
    chat.cut_the_connection()
    chat.say("One?")
    expect(chat.alert).to_contain_text("cannot be reached")
    chat.mend_the_connection()
    chat.talk(script, "Hello?", "Here.")
    chat.shows("One?", "Hello?", "Here.")
    assert chat.sent[-1]["messages"] == [{"role": "user", "content": "One?\n\nHello?"}]


def test_a_stream_that_breaks_off_keeps_its_text(chat):
    body = 'data: {"choices": [{"delta": {"content": "Half"}}]}\n\n'
    chat.page.route(CHAT_ROUTE, lambda route: route.fulfill(body=body))
    chat.say("One?")
    expect(chat.alert).to_contain_text("The connection closed before the reply ended.")
    chat.page.reload()
    chat.shows("One?", "Half")
    expect(chat.page.locator(".figures")).to_contain_text("failed")


def test_a_double_click_does_not_stop_the_reply_but_stop_does(chat, server, script, gate):
    script("1234567890")
    chat.box.fill("Count.")
    chat.button("Send").dblclick(delay=50)
    gate.allow(3)
    expect(chat.page.locator(".assistant .text")).to_have_text("123")
    hang_ups = server.metric("ovenbird_requests_total", status="499")
    chat.press("Stop")
    chat.shows("Count.", "123")
    expect(chat.page.locator(".figures")).to_contain_text("stopped")
    wait_until(lambda: server.metric("ovenbird_requests_total", status="499") > hang_ups)
    assert len(chat.sent) == 1
