"""Conversations that the page of an earlier release stored or exported open whole."""

import json

import pytest

from tests.release.stored import WITH_A_PAGE
from tests.server.page.browsing import expect

pytestmark = pytest.mark.peers
each_release = pytest.mark.parametrize("release", WITH_A_PAGE, ids=lambda folder: folder.name)

# The database stays open, as it does in a tab with that release's page.
FILL_THE_STORAGE = """async ({ localStorage: items, indexedDB: [{ name, version, stores }] }) => {
  for (const item of items) localStorage.setItem(item.name, item.value);
  const request = indexedDB.open(name, version);
  request.onupgradeneeded = () => {
    for (const { name, keyPath, indexes, records } of stores) {
      const store = request.result.createObjectStore(name, { keyPath });
      for (const index of indexes) store.createIndex(index.name, index.keyPath);
      for (const { key, value } of records) store.put(value, key);
    }
  };
  await new Promise((resolve) => (request.onsuccess = resolve));
  window.database = request.result;
}"""


def shows_the_picture_and_both_branches(chat):
    chat.open("What is this?")
    chat.shows("What is this?", "Some shapes.")
    expect(chat.page.locator(".turn img")).to_have_js_property("naturalWidth", 350)
    chat.press("Previous version")
    chat.shows("What is this?", "A drawing.")


@each_release
def test_stored_conversations_keep_their_branches_pictures_drafts_and_settings(open_chat, server, script, release):
    stored = json.loads((release / "page-storage.json").read_text("utf-8"))
    settings = {"system": "Be brief.", "temperature": ".5", "top_k": ""}  # These applied to every conversation.
    stored["localStorage"] += [{"name": f"ovenbird.{name}", "value": value} for name, value in settings.items()]
    old_tab = open_chat(f"{server.url}/page/bird.svg")
    old_tab.page.evaluate(FILL_THE_STORAGE, stored)
    chat = open_chat(beside=old_tab)
    expect(chat.alert).to_contain_text("An older version of this page is open in another tab.")
    old_tab.page.close()
    expect(chat.titles).to_have_text(["What is this?", "Which bird builds with mud?"])
    shows_the_picture_and_both_branches(chat)

    chat.open("Which bird builds with mud?")
    chat.shows("Which bird builds with mud?", "The hornero.")
    expect(chat.box).to_have_value("And its eggs")
    chat.talk(script, "And its eggs?", "White.")
    assert chat.history() == ["Be brief.", "Which bird builds with mud?", "The hornero.", "And its eggs?"]
    assert chat.sent[-1]["temperature"] == 0.5


@each_release
def test_an_export_imports_whole(chat, release):
    chat.import_((release / "page-export.json").read_bytes())
    shows_the_picture_and_both_branches(chat)


def test_the_first_version_knew_its_branch_by_a_leaf(chat):
    export = json.loads((WITH_A_PAGE[0] / "page-export.json").read_text("utf-8"))
    chat.import_(export | {"leaf": export["turns"][1]["id"]})
    chat.open("What is this?")
    chat.shows("What is this?", "A drawing.")
