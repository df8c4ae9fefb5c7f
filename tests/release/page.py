"""What the chat page of a release stored in a browser, and what it exported."""

import json
import shutil

from ovenbird.server.catalog import Catalog
from ovenbird.server.config import Models
from tests.server.page.browsing import BROWSER, OFFLINE, Chat, expect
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
        context = playwright.chromium.launch(executable_path=BROWSER, args=OFFLINE).new_context()
        chat = Chat(context, server.url)
        _ask(chat, "Which bird builds with mud?", "The hornero.")
        chat.box.fill("And its eggs")

        chat.press("New chat")
        with chat.page.expect_file_chooser() as chooser:
            chat.press("Attach images")
        chooser.value.set_files(PICTURE)
        expect(chat.page.locator("#composer img")).to_have_count(1)
        _ask(chat, "What is this?", "A drawing.")
        chat.answer_in_place_of_the_server("Some **shapes**.")
        chat.press("Regenerate")
        chat.shows("What is this?", "Some shapes.")

        chat.press("Options for What is this?")
        with chat.page.expect_download() as download:
            chat.press("Export JSON")
        shutil.copyfile(download.value.path(), folder / "page-export.json")
        (stored,) = context.storage_state(indexed_db=True)["origins"]
        del stored["origin"]
        (folder / "page-storage.json").write_text(json.dumps(stored, indent=1) + "\n", "utf-8")


def storage_of(release, url):
    """Playwright's `storage_state` for a browser that used the release's page at `url`."""
    stored = json.loads((release / "page-storage.json").read_text("utf-8"))
    return {"cookies": [], "origins": [{"origin": url, **stored}]}


def _ask(chat, question, reply):
    chat.answer_in_place_of_the_server(reply)
    chat.say(question)
    chat.shows(question, reply)
