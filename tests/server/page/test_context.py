"""How full the context is, and what happens when it overflows."""

import pytest

from tests.server.page.browsing import expect
from tests.server.page.test_attachments import png
from tests.server.serving import TINY, TINY_OPTIONS, in_thread, serving
from tests.support import fixture_path

pytestmark = pytest.mark.peers


def test_the_oldest_turns_go_by_the_servers_rule_and_come_back(chat, engine, script):
    a, b, c, d = "jz " * 100, "kz " * 100, "qz " * 330, "zq " * 300
    chat.talk(script, a, "A.", b, "B.", c, "C.")
    used = len(engine.chat_tokens(chat.sent[-1]["messages"])) + len(engine.tokenizer.encode("C.")) + 1
    expect(chat.page.locator("#gauge")).to_have_text(f"{used:,} of 2,048 tokens")
    chat.say(d)
    expect(chat.alert).to_contain_text("This conversation has outgrown the context: model reads at most 2,048 tokens.")
    chat.photograph("full")

    script("D.")
    chat.press("Go on without the oldest turns")
    chat.shows(a, "A.", b, "B.", c, "C.", d, "D.")
    assert chat.sent[-1] == chat.sent[-2] | {"overflow": "drop_oldest"}
    dropped = engine.chat(chat.sent[-1]["messages"], overflow="drop_oldest").dropped_indices
    expect(chat.page.locator(".dropped .text")).to_have_text([chat.history()[index] for index in dropped])
    expect(chat.page.locator(".boundary")).to_contain_text(f"no longer sees the {len(dropped)} turns above")
    chat.photograph("dropped", showing=chat.page.locator(".boundary"))
    chat.talk(script, "More?", "E.")
    expect(chat.page.locator(".dropped")).to_have_count(len(dropped))

    chat.press("Undo")
    expect(chat.page.locator(".dropped, .boundary")).to_have_count(0)
    chat.say("All of it?")
    expect(chat.button("Go on without the oldest turns")).to_be_visible()
    assert chat.history()[0] == a


def test_a_longer_context_brings_the_turns_back_by_itself(open_chat, catalog, script):
    with serving(TINY, options=TINY_OPTIONS | {"context_length": 128}) as short:
        chat = open_chat(short.url)
        chat.talk(script, "j" * 60, "A.")
        chat.say("k" * 60)
        expect(chat.alert).to_contain_text("outgrown")
        script("B.")
        chat.press("Go on without the oldest turns")
        chat.shows("j" * 60, "A.", "k" * 60, "B.")
        expect(chat.page.locator(".dropped")).to_have_count(2)
    with in_thread(catalog, port=short.port):
        chat.talk(script, "Now?", "C.")
        expect(chat.page.locator(".dropped, .boundary")).to_have_count(0)


def test_an_overflow_names_its_cause(chat, script):
    chat.talk(script, "One?", "First.")
    chat.say("z" * 3000)
    expect(chat.alert).to_contain_text("This message takes 3,000 tokens, but model reads at most 2,048 tokens.")
    chat.attach({"log.txt": b"z" * 3000})
    expect(chat.page.locator("#attachments")).to_contain_text("too long")
    chat.say("Why?")
    expect(chat.alert).to_contain_text("log.txt takes 3,0")
    chat.photograph("too-long")
    chat.press("Edit the message")
    chat.press("Remove log.txt")
    script("Because.")
    chat.press("Save")
    chat.shows("One?", "First.", "Why?", "Because.")

    chat.configure({"System prompt": "z" * 3000})
    chat.say("Short?")
    expect(chat.alert).to_contain_text("The system prompt takes 3,0")
    chat.alert.get_by_role("button", name="Change the system prompt").click()
    chat.field("System prompt").fill("Be brief.")
    script("Yes.")
    chat.press("Save")
    chat.shows("One?", "First.", "Why?", "Because.", "Short?", "Yes.")


def test_a_picture_that_overflows_is_named(open_chat):
    options = {"threads": 1, "draft": "off", "context_length": 64}
    with serving(fixture_path("vision/qwen35/model.gguf"), options=options) as server:
        chat = open_chat(server.url)
        chat.attach({"nest.png": png(512, 512)})
        chat.say("What?")
        expect(chat.alert).to_contain_text("nest.png takes")
