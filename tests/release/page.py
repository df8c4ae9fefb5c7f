"""What the chat page of a release stored in a browser, and what it exported."""

import json

from ovenbird.server.catalog import Catalog
from ovenbird.server.config import Models
from tests.server.page.browsing import Chat, expect, launching
from tests.server.serving import TINY, TINY_OPTIONS, in_thread
from tests.support import fixture_path

PICTURE = fixture_path("vision/gemma3/first.png")


def pin_page(folder):
    """Two conversations: one with a picture and two branches, and one with a draft."""
    from playwright.sync_api import sync_playwright

    with (
        sync_playwright() as playwright,
        Catalog(Models(model=TINY, options=TINY_OPTIONS)) as catalog,
        in_thread(catalog) as server,
    ):
        kind, options = launching(playwright)
        context = kind.launch(**options).new_context()
        chat = Chat(context, server.url, folder)
        _ask(chat, "Which bird builds with mud?", "The hornero.")
        chat.box.fill("And its eggs")

        chat.start_new()
        chat.page.locator("#picker").set_input_files(PICTURE)
        expect(chat.page.locator("#composer img")).to_have_count(1)
        chat.press("Go on without it")
        _ask(chat, "What is this?", "A drawing.")
        chat.answer_in_place_of_the_server("Some **shapes**.")
        chat.press("Regenerate")
        chat.shows("What is this?", "Some shapes.")

        chat.press("Options for What is this?")
        (folder / "page-export.json").write_text(chat.download("Export JSON"), "utf-8")
        (stored,) = context.storage_state(indexed_db=True)["origins"]
        del stored["origin"]
        (folder / "page-storage.json").write_text(json.dumps(stored, indent=1) + "\n", "utf-8")


def _ask(chat, question, reply):
    chat.answer_in_place_of_the_server(reply)
    chat.say(question)
    chat.shows(question, reply)
