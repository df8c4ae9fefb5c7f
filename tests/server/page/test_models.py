"""Choosing a model, getting one, and waiting for one."""

import re
import threading
from pathlib import Path

import pytest

from ovenbird.server.opener import Opener
from tests.loading.stand_ins import machine, registry  # noqa: F401 (fixtures)
from tests.server.page.browsing import expect
from tests.server.serving import PATIENCE, TINY, TINY_OPTIONS, in_thread, serving, variant

pytestmark = pytest.mark.peers


def test_the_switcher_says_what_each_can_do_and_a_conversation_keeps_its_own(open_chat, several):
    chat = open_chat(several.url)
    chat.switcher.click()
    expect(chat.page.locator("#models .badges")).to_contain_text(["Text only", "Sees pictures", "Hears"])
    chat.photograph("models")
    chat.press("Close")
    chat.say("One?")
    chat.is_answered_by("reads")
    chat.choose("sees")
    chat.say("Two?")
    chat.is_answered_by("sees")
    assert (chat.sent[-1]["model"], chat.history()[0]) == ("sees", "One?")

    chat.start_new()
    expect(chat.switcher).to_have_text("sees")
    chat.choose("reads")
    chat.open("One?")
    held = []
    chat.page.route("**/v1/models", lambda route: held.append(route))
    chat.page.reload()
    chat.say("Before the list is here?")
    expect(chat.page.locator(".waiting:visible")).to_contain_text("Waiting for the server")
    assert len(chat.sent) == 2
    while len(chat.sent) == 2:
        if held:
            held.pop().continue_()
        chat.page.wait_for_timeout(20)
    assert chat.sent[-1]["model"] == "sees"


def test_after_a_restart_the_list_follows_and_no_other_model_answers_unasked(open_chat, catalog, script):
    with in_thread(catalog) as first:
        chat = open_chat(first.url)
        chat.talk(script, "One?", "First.")
    chat.say("Two?")
    expect(chat.alert).to_contain_text("cannot be reached")
    with serving(TINY, alias="other") as second, in_thread(second.catalog, port=first.port):
        expect(chat.obstacle).to_contain_text("The server no longer has model.")
        chat.press("Try again")
        expect(chat.alert).to_contain_text("The server no longer has model.")
        chat.photograph("model-gone")
        assert len(chat.sent) == 1
        script("Second.")
        chat.press("Switch to other")
        chat.is_answered_by("other")


@pytest.mark.usefixtures("machine")
def test_an_empty_server_gives_the_command_to_copy(open_chat):
    with serving() as server:
        chat = open_chat(server.url)
        expect(chat.page.locator("#first-model figure code")).to_contain_text("ovenbird pull ")
        expect(chat.button("Copy the command")).to_be_visible()
        expect(chat.button("Download")).to_be_hidden()
        chat.photograph("no-model")


def test_a_managed_server_pulls_a_first_model_with_progress(open_chat, registry, monkeypatch, script):  # noqa: F811
    registry.add("library/bird:latest", model=Path(TINY).read_bytes().ljust(8 << 20, b"\0"))
    # The download stalls halfway, and tries again each second.
    monkeypatch.setattr("ovenbird.loading.ollama.registry.SILENCE_SECONDS", 1)
    monkeypatch.setattr("ovenbird.loading.ollama.registry.RETRY_SECONDS", (0,) * PATIENCE)
    with serving(options=TINY_OPTIONS, manage=True) as server:
        chat = open_chat(server.url)
        welcome = chat.page.locator("#first-model")
        name = welcome.get_by_label("Name of the model")
        name.fill("absent")
        chat.press("Download")
        expect(welcome).to_contain_text("The download failed")

        registry.stalled = (max(registry.blobs, key=lambda digest: len(registry.blobs[digest])),)
        name.fill("bird")
        chat.press("Download")
        expect(welcome.locator(".running")).to_contain_text(re.compile(r"[0-4] of 8 MiB"))  # Reports are thinned.
        chat.photograph("pulling")
        chat.press("Cancel")
        expect(welcome.locator(".running")).to_be_hidden()
        registry.stalled = ()
        chat.press("Download")
        expect(chat.switcher).to_contain_text("bird")
        chat.talk(script, "Hi.", "Hello.")


def test_a_load_says_what_it_waits_for(open_chat, tmp_path, monkeypatch, script):
    may_load = threading.Event()
    load = Opener.open
    monkeypatch.setattr(Opener, "open", lambda *arguments: may_load.wait(PATIENCE) and load(*arguments))
    with serving(variant(tmp_path / "slow.gguf", {}), TINY) as server:
        chat = open_chat(server.url)
        script("Hello.")
        chat.say("Hi.")
        try:
            expect(chat.page.locator(".waiting")).to_contain_text(re.compile(r"Loading slow… \d+ s"))
            chat.photograph("loading")
        finally:
            may_load.set()
        chat.shows("Hi.", "Hello.")


def test_a_long_prompt_shows_its_progress_and_the_speed_is_the_servers(chat, script, gate):
    script("123")
    chat.say("zq " * 600)
    gate.allow(1)
    expect(chat.page.locator(".waiting")).to_contain_text(re.compile(r"Reading the conversation… \d\d?%"))
    chat.photograph("reading")
    gate.open()
    expect(chat.page.locator(".figures")).to_contain_text("tokens/s")
    chunks = [
        '{"choices": [{"delta": {"content": "Yes"}}]}',
        '{"choices": [{"delta": {"content": "."}, "finish_reason": "stop"}], "timings": {"predicted_ms": 250}}',
        "[DONE]",
    ]
    chat.page.route("**/completions", lambda route: route.fulfill(body="".join(f"data: {one}\n\n" for one in chunks)))
    chat.say("Short?")
    expect(chat.page.locator(".figures").last).to_have_text("2 tokens · 4.0 tokens/s")
