"""Nothing is lost: conversations, branches, drafts and settings."""

import json
import re
from pathlib import Path

import pytest

from ovenbird.server.catalog import Catalog
from ovenbird.server.config import Models
from tests.server.page.browsing import BROWSER, OFFLINE, Chat, expect
from tests.server.serving import TINY, TINY_OPTIONS, in_thread
from tests.support import fixture_path

pytestmark = pytest.mark.peers


def test_conversations_survive_closing_the_browser(launcher, server, script, tmp_path):
    def start_browser():
        return launcher.launch_persistent_context(tmp_path, executable_path=BROWSER, args=OFFLINE)

    with start_browser() as profile:
        chat = Chat(profile, server.url)
        chat.talk(script, "One?", "First.")
        chat.press("New chat")
        chat.shows()
        chat.talk(script, "Two?", "Second.")
        assert chat.history() == ["Two?"]
        chat.box.fill("Unsent")
    with start_browser() as profile:
        chat = Chat(profile, server.url)
        expect(chat.titles).to_have_text(["Two?", "One?"])
        chat.titles.last.click()
        chat.shows("One?", "First.")
        expect(chat.box).to_have_value("")
        chat.titles.first.click()
        chat.shows("Two?", "Second.")
        expect(chat.box).to_have_value("Unsent")


def test_rename_export_and_delete(chat, script):
    def exported(name):
        with chat.page.expect_download() as download:
            chat.press(name)
        return Path(download.value.path()).read_text("utf-8")

    chat.talk(script, "One?", "First.")
    script("Again.")
    chat.press("Regenerate")
    chat.shows("One?", "Again.")
    chat.press("Options for One?")
    chat.page.get_by_label("Rename").fill("<b>北京</b>")
    expect(chat.titles).to_have_text(["<b>北京</b>"])
    chat.photograph("options")
    assert exported("Export Markdown") == "# <b>北京</b>\n\n## You\n\nOne?\n\n## model\n\nAgain.\n"
    assert [turn["content"] for turn in json.loads(exported("Export JSON"))["turns"]] == ["One?", "First.", "Again."]

    chat.press("Delete")
    chat.press("Cancel")
    chat.page.reload()
    chat.shows("One?", "Again.")
    address = chat.page.url
    chat.press("Options for <b>北京</b>")
    chat.press("Delete")
    chat.press("Delete")
    chat.shows()
    expect(chat.titles).to_have_count(0)
    reopened = Chat(chat.page.context, address)
    expect(reopened.box).to_be_enabled()
    reopened.shows()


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
    chat.press("New chat")
    chat.shows()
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


def test_neither_a_second_tab_nor_reset_loses_the_settings(chat, open_chat, script):
    other = open_chat(beside=chat)
    other.press("Settings")
    chat.press("Settings")
    typed = {"System prompt": "Be brief.", "API key": "secret", "Temperature": "0.25"}
    for label, text in typed.items():
        chat.page.locator("#settings").get_by_label(label).fill(text)
    other.page.get_by_label("Theme").select_option("dark")
    expect(chat.page.locator("html")).to_have_attribute("data-theme", "dark")
    chat.page.reload()
    chat.talk(script, "One?", "First.")
    assert chat.history() == ["Be brief.", "One?"]
    assert chat.sent[-1]["temperature"] == 0.25

    chat.press("Settings")
    chat.press("Reset sampling")
    chat.page.reload()
    for label, text in (typed | {"Temperature": ""}).items():
        expect(chat.page.locator("#settings").get_by_label(label)).to_have_value(text)


def test_two_tabs_share_one_conversation(chat, open_chat, script):
    chat.talk(script, "One?", "First.")
    other = open_chat(chat.page.url, beside=chat)
    other.talk(script, "Two?", "Second.")
    chat.shows("One?", "First.", "Two?", "Second.")


def test_switching_models(open_chat):
    def ask(question, model):
        chat.say(question)
        expect(chat.page.locator(".assistant:not(.growing) .model").last).to_have_text(model)
        expect(chat.page.locator(".figures").last).to_contain_text("3 tokens")
        assert chat.sent[-1]["model"] == model

    other = str(fixture_path("models/qwen2/model.gguf"))
    models = Models(model=TINY, more_models=(other,), options=TINY_OPTIONS, defaults={"max_tokens": 3, "seed": 1})
    with Catalog(models) as catalog, in_thread(catalog) as server:
        chat = open_chat(server.url)
        switcher = chat.page.get_by_label("Model")
        expect(switcher.locator("option")).to_have_text(["llama/model", "qwen2/model"])
        ask("One?", "llama/model")
        switcher.select_option("qwen2/model")
        ask("Two?", "qwen2/model")
        assert chat.history()[0] == "One?"

        chat.press("New chat")
        chat.shows()
        expect(switcher).to_have_value("qwen2/model")
        switcher.select_option("llama/model")
        ask("Three?", "llama/model")
        chat.page.reload()
        chat.page.get_by_role("link", name="One?").click()
        expect(switcher).to_have_value("qwen2/model")
