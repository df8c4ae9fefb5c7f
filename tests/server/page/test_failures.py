"""Errors in plain words, and what is sent after one."""

import pytest

from tests.server.page.browsing import CHAT_ROUTE, expect
from tests.server.serving import in_thread, wait_until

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


def test_a_full_context_offers_to_go_on_without_the_oldest_turns(chat, engine, script):
    a, b, c, d = "j" * 300, "k" * 300, "q" * 1000, "z" * 900
    chat.talk(script, a, "A.", b, "B.", c, "C.")
    chat.say(d)
    expect(chat.alert).to_contain_text("This conversation is longer than the model can read.")
    chat.photograph("full")
    chat.press("Answer")
    expect(chat.button("Go on without the oldest turns")).to_be_visible()
    assert chat.sent[-1] == chat.sent[-2]

    script("D.")
    chat.press("Go on without the oldest turns")
    chat.shows(a, "A.", b, "B.", c, "C.", d, "D.")
    assert chat.sent[-1] == chat.sent[-2] | {"overflow": "drop_oldest"}
    dropped = engine.chat(chat.sent[-1]["messages"], overflow="drop_oldest").dropped_indices
    first_seen = chat.history()[len(dropped)]
    expect(chat.page.locator(".boundary + .turn .text")).to_have_text(first_seen)
    chat.talk(script, "More?", "E.")
    expect(chat.page.locator(".boundary + .turn .text")).to_have_text(first_seen)

    chat.answer_in_place_of_the_server("All of it.")  # as a server with a longer context does
    chat.talk(script, "Now?", "All of it.")
    assert chat.history()[0] == a
    expect(chat.page.locator(".boundary")).to_have_count(0)


def test_a_message_that_can_never_fit_gives_way_to_the_next(chat, script):
    chat.talk(script, "One?", "First.")
    chat.say("z" * 3000)
    chat.press("Go on without the oldest turns")
    expect(chat.alert).to_contain_text("This message is longer than the model can read.")
    chat.talk(script, "Short?", "Yes.")
    assert chat.history() == ["One?", "First.", "Short?"]
    chat.press("Previous version")
    chat.shows("One?", "First.", "z" * 3000)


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
    chat.page.get_by_label("Model").wait_for()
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
