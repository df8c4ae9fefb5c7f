"""Nothing is lost: conversations, branches, drafts and settings."""

import json
import re

import pytest

from tests.server.page.browsing import Chat, expect, launching

pytestmark = pytest.mark.peers


def test_conversations_survive_closing_the_browser(playwright, server, script, sent, tmp_path):
    def start_browser():
        kind, options = launching(playwright)
        return kind.launch_persistent_context(tmp_path / "profile", **options)

    with start_browser() as profile:
        chat = Chat(profile, server.url, tmp_path, sent)
        chat.talk(script, "One?", "First.")
        chat.start_new()
        chat.talk(script, "Two?", "Second.")
        assert chat.history() == ["Two?"]
        chat.box.fill("Unsent")
    with start_browser() as profile:
        chat = Chat(profile, server.url, tmp_path)
        expect(chat.titles).to_have_text(["Two?", "One?"])
        chat.open("One?")
        chat.shows("One?", "First.")
        expect(chat.box).to_have_value("")
        chat.open("Two?")
        chat.shows("Two?", "Second.")
        expect(chat.box).to_have_value("Unsent")


def test_rename_and_delete_happen_only_when_confirmed(chat, open_chat, script):
    chat.talk(script, "One?", "First.")
    chat.press("Options for One?")
    chat.field("Rename").fill("A mistake")
    chat.photograph("options")
    chat.field("Rename").press("Escape")
    chat.press("Options for One?")
    expect(chat.field("Rename")).to_have_value("One?")
    chat.field("Rename").fill("<b>北京</b>")
    chat.field("Rename").press("Enter")
    expect(chat.titles).to_have_text(["<b>北京</b>"])

    chat.press("Options for <b>北京</b>")
    chat.press("Delete")
    chat.photograph("delete")
    chat.press("Cancel")
    chat.page.reload()
    chat.shows("One?", "First.")
    address = chat.page.url
    chat.press("Options for <b>北京</b>")
    chat.press("Delete")
    chat.press("Delete")
    chat.shows()
    expect(chat.titles).to_have_count(0)
    expect(open_chat(address, beside=chat).page.locator("#welcome")).to_be_visible()


def test_a_branch_comes_back_as_it_was_last_used(chat, script):
    chat.talk(script, "One?", "First.", "Two?", "Second.")
    for turn, text in [(3, "Zweitens."), (1, "Erstens.")]:
        script(text)
        chat.press("Regenerate", turn)
        expect(chat.page.locator(".assistant:not(.growing):last-child .text")).to_have_text(text)
        chat.press("Previous version", turn)
    chat.shows("One?", "First.", "Two?", "Second.")
    chat.press("Next version", turn=1)
    chat.shows("One?", "Erstens.")
    chat.page.reload()
    chat.press("Previous version", turn=1)
    chat.shows("One?", "First.", "Two?", "Second.")


def test_regenerating_and_editing_leave_the_old_branches(chat, script):
    first = ("One?", "First.", "Two?", "Second.")
    chat.talk(script, *first)
    assert chat.history() == list(first[:3])
    assert re.fullmatch(r"\d+ tokens · \d+\.\d tokens/s", chat.page.locator(".figures").last.inner_text())
    script("Again.")
    chat.press("Regenerate", turn=1)
    chat.shows("One?", "Again.")
    script("Primero.")
    chat.press("Edit", turn=0)
    chat.editor.fill("Uno?")
    chat.press("Save")
    chat.shows("Uno?", "Primero.")

    chat.page.reload()
    chat.press("Previous version", turn=0)
    chat.shows("One?", "Again.")
    chat.press("Previous version", turn=1)
    chat.shows(*first)

    chat.press("Edit", turn=1)
    chat.editor.fill("Mine.")
    chat.press("Save")
    chat.shows("One?", "Mine.", "Two?", "Second.")
    expect(chat.page.locator(".branches span:visible")).to_have_text(["1 / 2", "3 / 3"])


def test_regenerating_with_the_server_down_changes_nothing(chat, script):
    turns = ("One?", "First.", "Two?", "Second.")
    chat.talk(script, *turns)
    chat.cut_the_connection()
    chat.press("Regenerate", turn=1)
    expect(chat.alert).to_contain_text("The server cannot be reached")
    chat.shows(*turns)
    chat.mend_the_connection()
    script("Again.")
    chat.press("Try again")
    chat.shows("One?", "Again.")
    chat.press("Previous version")
    chat.shows(*turns)


def test_a_reload_keeps_the_draft_and_the_partial_reply(chat, script, gate):
    chat.box.fill("Count.")
    chat.page.reload()
    expect(chat.box).to_have_value("Count.")
    script("1234567890")
    chat.say("Count.")
    gate.allow(3)
    expect(chat.page.locator(".assistant .text")).to_have_text("123")
    chat.box.fill("Next")
    chat.page.reload()
    chat.shows("Count.", "123")
    expect(chat.box).to_have_value("Next")


def test_a_reply_goes_on_while_another_conversation_is_shown(chat, script, gate):
    script("12345")
    chat.say("Count.")
    gate.allow(2)
    expect(chat.page.locator(".assistant .text")).to_have_text("12")
    chat.start_new()
    gate.open()
    chat.titles.click()
    chat.shows("Count.", "12345")


def test_an_open_edit_outlasts_a_message_and_a_reload(chat, script):
    chat.talk(script, "One?", "First.")
    chat.press("Edit", turn=0)
    chat.editor.fill("Half an edit")
    chat.talk(script, "Two?", "Second.")
    assert chat.history() == ["One?", "First.", "Two?"]
    expect(chat.editor).to_have_value("Half an edit")
    chat.page.reload()
    expect(chat.editor).to_have_value("Half an edit")
    chat.photograph("edit")
    chat.press("Cancel")
    chat.shows("One?", "First.", "Two?", "Second.")


def test_each_conversation_keeps_shows_and_exports_its_own_settings(chat, script):
    chat.configure({"System prompt": "Be brief.", "Temperature": "0.25"})
    expect(chat.page.locator("#system")).to_contain_text("Be brief.")
    chat.page.reload()
    chat.talk(script, "One?", "First.")
    chat.start_new()
    expect(chat.page.locator("#system")).to_be_hidden()
    chat.press("Settings")
    chat.field("System prompt").fill("Be a pirate.")
    chat.field("Start new chats").check()
    chat.photograph("settings")
    chat.press("Save")
    chat.talk(script, "Two?", "Arr.")
    assert chat.history() == ["Be a pirate.", "Two?"]
    assert "temperature" not in chat.sent[-1]

    chat.open("One?")
    expect(chat.page.locator("#system")).to_contain_text("Be brief.")
    chat.talk(script, "More?", "No.")
    assert (chat.history()[0], chat.sent[-1]["temperature"]) == ("Be brief.", 0.25)
    chat.press("Options for One?")
    assert json.loads(chat.download("Export JSON"))["settings"] == {"system": "Be brief.", "temperature": 0.25}
    assert chat.download("Export Markdown").startswith("# One?\n\n## System prompt\n\nBe brief.\n\n## You\n")
    chat.press("Cancel")
    chat.start_new()
    expect(chat.page.locator("#system")).to_contain_text("Be a pirate.")


def test_escape_leaves_the_settings_as_they_were(chat, script):
    chat.press("Settings")
    chat.field("System prompt").fill("A mistake")
    chat.field("Theme").select_option("dark")
    chat.field("Temperature").fill("9")
    chat.press("Save")
    expect(chat.field("Temperature")).to_be_visible()
    chat.page.keyboard.press("Escape")
    expect(chat.page.locator("html")).to_have_attribute("data-theme", "system")
    chat.talk(script, "One?", "First.")
    assert chat.history() == ["One?"]
    assert "temperature" not in chat.sent[-1]
