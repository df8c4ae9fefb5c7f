import pytest

from tests.server.page.browsing import BROWSER, OFFLINE, Chat


@pytest.fixture(scope="module")
def launcher():
    from playwright.sync_api import sync_playwright

    assert BROWSER, "these tests need Chromium on the PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium


@pytest.fixture(scope="module")
def browser(launcher):
    return launcher.launch(executable_path=BROWSER, args=OFFLINE)


@pytest.fixture
def open_chat(browser, server):
    """Opens the page in a new profile, or `beside` another tab."""
    chats = []

    def open_chat(url=server.url, beside=None, **device):
        chats.append(Chat(beside.page.context if beside else browser.new_context(**device), url))
        return chats[-1]

    yield open_chat
    for chat in chats:
        chat.page.context.close()
    assert not [problem for chat in chats for problem in chat.problems]


@pytest.fixture
def chat(open_chat):
    return open_chat()
