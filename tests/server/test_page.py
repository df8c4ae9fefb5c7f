import os
import re
import shutil
from pathlib import Path

import pytest

from tests.server.serving import PATIENCE, in_thread, wait_until

BROWSER = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
# The browser must reach nothing but the test's own server.
OFFLINE = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
MARKDOWN = """<think>They want an example.</think>## Counting words
Use a `Counter` from **collections**, as [the manual](https://docs.example/counter) *suggests*:

```python
from collections import Counter

def most_common(text: str, count: int = 10) -> list[tuple[str, int]]:
    return Counter(text.lower().split()).most_common(count)
```

1. Split the text.
   - on white space
2. Count the words.

| word | count |
|---|---|
| the | 12 |

> snake_case_names and 2 * 3 * 4 stay as they are."""
HOSTILE = """<img src=x onerror="document.title='run'"><script>document.title='run'</script>
[a](javascript:document.title='run') ![b](https://images.example/b.png) [c](https://c.example/"onclick="x)
```<b>
</code></pre><i>
```"""


def test_the_page_names_no_other_host(server):
    response = server.http.get("/")
    assert "default-src 'none'" in response.headers["Content-Security-Policy"]
    assert "require-trusted-types-for 'script'" in response.headers["Content-Security-Policy"]
    addresses = re.findall(r'(?:src|href)="([^"]+)"', response.text)
    assert addresses
    for address in addresses:
        assert address.startswith("page/")
        assert server.http.get(f"/{address}").status_code == 200


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import expect, sync_playwright

    if not BROWSER:
        pytest.skip("Chromium is not on the PATH")
    expect.set_options(timeout=PATIENCE * 1000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=BROWSER, args=OFFLINE)


class Chat:
    """The page as a user handles it. `sent` has the requests that it made."""

    def __init__(self, page):
        self.page, self.sent = page, []
        page.on("request", lambda request: request.method == "POST" and self.sent.append(request.post_data_json))

    def press(self, name, turn=None):
        place = self.page if turn is None else self.page.locator(".turn").nth(turn)
        place.get_by_role("button", name=name, exact=True).click()

    def say(self, text):
        self.page.get_by_label("Message", exact=True).fill(text)
        self.press("Send")

    def texts(self):
        """Those of all turns, once the reply has ended."""
        self.page.get_by_role("button", name="Send").wait_for()
        return self.page.locator(".turn .text").all_inner_texts()

    def photograph(self, name):
        if folder := os.environ.get("OVENBIRD_SCREENSHOTS"):
            self.page.screenshot(path=Path(folder, f"{name}.png"))


@pytest.fixture
def chat(browser, server):
    page, problems = browser.new_page(), []
    page.set_default_timeout(PATIENCE * 1000)
    page.on("pageerror", problems.append)
    page.on("console", lambda message: "Content Security Policy" in message.text and problems.append(message.text))
    page.on("request", lambda request: request.url.startswith("http://127.0.0.1:") or problems.append(request.url))
    page.goto(server.url)
    yield Chat(page)
    page.close()
    assert not problems


@pytest.mark.peers
def test_a_conversation_with_an_edit_and_a_regeneration(chat, script):
    chat.press("Settings")
    chat.page.get_by_label("System prompt").fill("Be brief.")
    chat.page.get_by_label("Temperature").fill("0.25")
    chat.press("Done")
    for question, answer in [("One?", "First."), ("Two?", "Second.")]:
        script(answer)
        chat.say(question)
        assert chat.texts()[-2:] == [question, answer]
    assert [message["content"] for message in chat.sent[-1]["messages"]] == ["Be brief.", "One?", "First.", "Two?"]
    assert chat.sent[-1]["temperature"] == 0.25
    assert re.fullmatch(r"\d+ tokens · \d+\.\d tokens/s", chat.page.locator(".figures").last.inner_text())

    script("Again.")
    chat.press("Regenerate", turn=3)
    assert chat.texts() == ["One?", "First.", "Two?", "Again."]

    script("Edited.")
    chat.press("Edit", turn=0)
    chat.page.get_by_label("Edit the message").fill("Uno?")
    chat.photograph("edit")
    chat.press("Save")
    assert chat.texts() == ["Uno?", "Edited."]
    chat.page.reload()
    assert chat.texts() == ["Uno?", "Edited."]
    chat.press("New chat")
    assert chat.texts() == []


@pytest.mark.peers
def test_stop_keeps_the_text_and_ends_the_work(chat, server, script, gate):
    from playwright.sync_api import expect

    script("1234567890")
    chat.say("Count.")
    gate.hold_at(4)
    expect(chat.page.locator(".assistant .text")).to_have_text("123")
    chat.photograph("streaming")
    hang_ups = server.metric("ovenbird_requests_total", status="499")
    chat.press("Stop")
    assert chat.texts() == ["Count.", "123"]
    assert chat.page.locator(".figures").inner_text().startswith("stopped")
    wait_until(lambda: server.metric("ovenbird_requests_total", status="499") > hang_ups)
    gate.open()
    wait_until(server.is_idle)
    assert gate.steps == 4


@pytest.mark.peers
def test_markdown_at_every_width_and_theme(chat, script):
    page = chat.page
    chat.photograph("empty")
    script(MARKDOWN)
    chat.say("How do I count words in Python?")
    chat.texts()
    found = {
        "h3": "Counting words",
        "p > code": "Counter",
        "strong": "collections",
        "em": "suggests",
        "ol ul li": "on white space",
        "td:last-child": "12",
        "blockquote": "snake_case_names and 2 * 3 * 4 stay as they are.",
    }
    assert {selector: page.locator(f".markdown {selector}").inner_text() for selector in found} == found
    assert page.locator("pre").inner_text() == MARKDOWN.split("```")[1].removeprefix("python\n").rstrip()
    assert page.locator(".reasoning div").text_content() == "They want an example."

    backgrounds = set()
    for device, width, height in [("desktop", 1280, 900), ("phone", 360, 740)]:
        for theme in ("light", "dark"):
            page.set_viewport_size({"width": width, "height": height})
            page.emulate_media(color_scheme=theme)
            assert page.locator("main").evaluate("main => main.scrollWidth") <= width
            assert page.get_by_role("button", name="Settings").evaluate("b => b.getBoundingClientRect().right") <= width
            backgrounds.add(page.locator("body").evaluate("body => getComputedStyle(body).backgroundColor"))
            chat.photograph(f"{device}-{theme}")
    assert len(backgrounds) == 2
    chat.press("Settings")
    chat.photograph("settings")


@pytest.mark.peers
def test_text_never_becomes_html(chat, script):
    script(HOSTILE)
    chat.say(HOSTILE)
    question, answer = chat.texts()
    assert question == HOSTILE
    assert HOSTILE.splitlines()[0] in answer
    assert chat.page.title() == "Ovenbird"
    assert chat.page.locator("#turns :is(img, script, b, i, [onclick])").count() == 0
    assert chat.page.locator("#turns a").evaluate_all("links => links.map(link => link.protocol)") == ["https:"] * 2


@pytest.mark.peers
def test_the_page_asks_for_the_key_and_shows_errors(chat, catalog, script):
    with in_thread(catalog, api_key="secret") as server:
        chat.page.goto(server.url)
        chat.page.get_by_label("API key").fill("secret")
        chat.press("Done")
        script("Hello.")
        chat.say("Hi.")
        assert chat.texts() == ["Hi.", "Hello."]
        chat.say("z" * 3000)
        chat.texts()
        assert "context holds" in chat.page.get_by_role("alert").inner_text()
        chat.photograph("error")
