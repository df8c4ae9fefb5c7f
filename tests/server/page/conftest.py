import pytest

from ovenbird.server.openai.chat import ChatRequest
from tests.server.page.browsing import DESKTOP, Chat, launching
from tests.server.serving import TEMPLATE, serving, variant
from tests.support import fixture_path


@pytest.fixture(scope="package")
def playwright():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright


@pytest.fixture(scope="package")
def browser(playwright):
    kind, options = launching(playwright)
    with kind.launch(**options) as browser:
        yield browser


@pytest.fixture(scope="package")
def several(tmp_path_factory):
    """A server of real tiny models, each named for what it does, that write three tokens."""
    folder = tmp_path_factory.mktemp("models")
    sources = {"sees": "vision/gemma3", "hears": "audio-models/qwen3-asr"}
    paths = [folder / "reads.gguf"]
    variant(paths[0], {"tokenizer.chat_template": TEMPLATE, "llama.context_length": 2048})
    for name, source in sources.items():
        (folder / name).mkdir()
        paths.append(folder / name / f"{name}.gguf")
        paths[-1].write_bytes(fixture_path(f"{source}/model.gguf").read_bytes())
        (folder / name / "mmproj.gguf").write_bytes(fixture_path(f"{source}/mmproj.gguf").read_bytes())
    options = {"threads": 1, "draft": "off"}
    with serving(*paths, options=options, defaults={"max_tokens": 3, "ignore_eos": True}) as server:
        yield server


@pytest.fixture
def sent(monkeypatch):
    """The bodies of the chat requests that reach any server in this process."""
    bodies = []
    parse = ChatRequest.parse.__func__

    def recording(kind, body):
        if kind is ChatRequest:
            bodies.append(body)
        return parse(kind, body)

    monkeypatch.setattr(ChatRequest, "parse", classmethod(recording))
    return bodies


@pytest.fixture
def open_chat(browser, server, sent, tmp_path):
    """Opens the page in a new profile, or `beside` another tab."""
    chats = []

    def open_chat(url=server.url, beside=None, **device):
        context = beside.page.context if beside else browser.new_context(**DESKTOP | device)
        chats.append(Chat(context, url, tmp_path, sent))
        return chats[-1]

    yield open_chat
    for context in {chat.page.context for chat in chats}:
        context.close()
    assert not [problem for chat in chats for problem in chat.problems]


@pytest.fixture
def chat(open_chat):
    return open_chat()
