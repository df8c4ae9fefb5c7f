"""Conversations that the page of an earlier release stored open whole."""

import pytest

from tests.release.page import storage_of
from tests.release.stored import WITH_A_PAGE
from tests.server.page.browsing import expect

pytestmark = pytest.mark.peers


@pytest.mark.parametrize("release", WITH_A_PAGE, ids=lambda folder: folder.name)
def test_stored_conversations_keep_their_branches_pictures_and_drafts(open_chat, server, release):
    chat = open_chat(storage_state=storage_of(release, server.url))
    expect(chat.titles).to_have_text(["What is this?", "Which bird builds with mud?"])

    chat.titles.first.click()
    chat.shows("What is this?", "Some shapes.")
    expect(chat.page.locator(".turn img")).to_have_count(1)
    chat.press("Previous version")
    chat.shows("What is this?", "A drawing.")

    chat.titles.last.click()
    chat.shows("Which bird builds with mud?", "The hornero.")
    expect(chat.box).to_have_value("And its eggs")
