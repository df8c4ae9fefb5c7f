"""Two tabs: nothing typed is lost, and each follows the other."""

import pytest

from tests.server.page.browsing import expect

pytestmark = pytest.mark.peers


def test_each_tab_keeps_its_draft_and_a_closed_ones_is_taken_over(chat, open_chat, script):
    chat.attach({"notes.txt": b"Mud"})
    chat.box.fill("First draft")
    other = open_chat(beside=chat)
    other.box.fill("Second draft")
    for tab, text in [(chat, "First draft"), (other, "Second draft")]:
        tab.page.reload()
        expect(tab.box).to_have_value(text)
    other.talk(script, "Second draft", "Sent.")
    assert other.history() == ["Second draft"]
    chat.page.close()
    other.start_new()
    expect(other.box).to_have_value("First draft")
    expect(other.page.locator("#attachments")).to_contain_text("notes.txt")


def test_the_other_tab_follows_a_reply_and_cannot_send_its_fragment(chat, open_chat, script, gate):
    script("1234567890")
    chat.say("Count.")
    gate.allow(3)
    expect(chat.page.locator(".assistant .text")).to_have_text("123")
    other = open_chat(chat.page.url, beside=chat)
    expect(other.button("Stop")).to_be_visible()
    other.box.fill("Next")
    other.box.press("Enter")
    gate.allow(5)
    expect(other.page.locator(".growing .text")).to_have_text("12345")
    assert len(chat.sent) == 1
    other.press("Stop")
    for tab in (chat, other):
        tab.shows("Count.", "12345")
    expect(other.box).to_have_value("Next")

    script("ABC")
    other.press("Send")
    expect(chat.button("Stop")).to_be_visible()
    other.page.close()
    expect(chat.button("Send")).to_be_visible()


def test_a_conversation_is_shared_and_its_deletion_spares_what_is_typed(chat, open_chat, script):
    chat.talk(script, "One?", "First.")
    other = open_chat(chat.page.url, beside=chat)
    other.talk(script, "Two?", "Second.")
    chat.shows("One?", "First.", "Two?", "Second.")
    other.configure({"System prompt": "Be brief."})
    expect(chat.page.locator("#system")).to_contain_text("Be brief.")

    chat.box.fill("Half a thought")
    chat.press("Edit", turn=0)
    chat.editor.fill("Half an edit")
    other.press("Options for One?")
    other.press("Delete")
    other.press("Delete")
    expect(chat.alert).to_contain_text("Another tab deleted “One?”")
    chat.photograph("deleted-elsewhere")
    chat.page.reload()
    expect(chat.box).to_have_value("Half a thought\n\nHalf an edit")
    expect(chat.titles).to_have_count(0)
