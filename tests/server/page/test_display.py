"""Markdown, the reasoning panel, the keyboard and small screens."""

import pytest

from tests.server.page.browsing import PHONE, expect

pytestmark = pytest.mark.peers

EXAMPLE = """<think>They want an example.</think>## Counting words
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
|---|--:|
| the | 12 |

> snake_case_names and 2 * 3 * 4 stay as they are."""
RENDERED = {
    "x**2 + y**2 and (a+b)**2 - c**(1/2) and 2*3*4": "<p>x**2 + y**2 and (a+b)**2 - c**(1/2) and 2*3*4</p>",
    "**N**ational, **x**2**, 这是**重点**内容": (
        "<p><strong>N</strong>ational, <strong>x**2</strong>, 这是<strong>重点</strong>内容</p>"
    ),
    "3. a\n4. ~~b~~ &amp; c": '<ol start="3"><li>a</li><li><s>b</s> &amp; c</li></ol>',
    "one\ntwo": "<p>one<br>two</p>",
}
HOSTILE = """<img src=x onerror="document.title='run'"><script>document.title='run'</script>
[a](javascript:document.title='run') ![b](https://images.example/b.png) [c](https://c.example/"onclick="x)
```<b>
</code></pre><i>
```"""


def reply_of(chat, text):
    count = chat.page.locator(".assistant").count()
    chat.answer_in_place_of_the_server(text)
    chat.say(text)
    expect(chat.page.locator(".assistant:not(.growing)")).to_have_count(count + 1)
    return chat.page.locator(".markdown").last


def test_markdown_that_is_easily_mangled(chat):
    assert {text: reply_of(chat, text).inner_html() for text in RENDERED} == RENDERED
    assert reply_of(chat, "So:\n\n    if a:\n        b(*c, *d)").locator("pre").inner_text() == "if a:\n    b(*c, *d)"
    reply = reply_of(chat, "[bird](https://a.example/Ovenbird_(family)), (https://b.example/x_y_z). See setup.py.")
    addresses = reply.locator("a").evaluate_all("links => links.map(link => link.href)")
    assert addresses == ["https://a.example/Ovenbird_(family)", "https://b.example/x_y_z"]
    assert reply_of(chat, "*" * 20_000 + "deep" + "*" * 20_000).inner_text() == "deep"


def test_text_never_becomes_html(chat):
    assert HOSTILE.splitlines()[0] in reply_of(chat, HOSTILE).inner_text()
    assert chat.page.locator(".user .text").inner_text() == HOSTILE
    assert chat.page.title() == "Ovenbird"
    assert chat.page.locator(":is(#turns, #conversations) :is(img, script, b, i, [onclick])").count() == 0
    assert chat.page.locator("#turns a").evaluate_all("links => links.map(link => link.protocol)") == ["https:"] * 2


def test_the_reasoning_panel_is_open_only_while_the_model_thinks(chat, engine, script, gate):
    panel = chat.page.locator(".reasoning").first
    script("<think>1234567890</think>Done.")
    chat.say("Think.")
    gate.allow(len(engine.tokenizer.encode("<think>123")))
    expect(panel).to_contain_text("Thinking…")
    expect(panel.get_by_text("123")).to_be_visible()
    chat.photograph("thinking")
    gate.open()
    chat.shows("Think.", "Done.")
    expect(panel.get_by_text("1234567890")).to_be_hidden()
    chat.page.reload()
    panel.get_by_text("Reasoning").click()
    chat.talk(script, "Sure?", "Yes.")
    expect(panel.get_by_text("1234567890")).to_be_visible()
    expect(chat.page.locator(".reasoning").last).to_be_hidden()
    assert chat.history() == ["Think.", "Done.", "Sure?"]


def test_focus_returns_to_the_box(chat, script):
    chat.talk(script, "One?", "First.")
    script("Again.")
    chat.button("Regenerate").press("Enter")
    chat.shows("One?", "Again.")
    expect(chat.box).to_be_focused()
    for turn, name in [(1, "Cancel"), (1, "Save"), (0, "Save")]:
        chat.button("Edit", turn).press("Enter")
        expect(chat.editor).to_be_focused()
        chat.button(name).press("Enter")
        expect(chat.box).to_be_focused()


@pytest.mark.parametrize("device", ["desktop", "phone"])
def test_a_rich_reply_fits_in_both_themes(open_chat, script, device):
    chat = open_chat(**PHONE if device == "phone" else {"viewport": {"width": 1280, "height": 900}})
    page = chat.page
    chat.photograph(f"{device}-empty")
    script(EXAMPLE)
    chat.say("How do I count words in Python?")
    found = {
        "h3": "Counting words",
        "p > code": "Counter",
        "strong": "collections",
        "em": "suggests",
        "pre": EXAMPLE.split("```")[1].removeprefix("python"),
        "ol ul li": "on white space",
        "td.align-right": "12",
        "blockquote": "snake_case_names and 2 * 3 * 4 stay as they are.",
    }
    for selector, text in found.items():
        expect(page.locator(f".markdown {selector}")).to_have_text(text)
    expect(chat.button("Send")).to_be_visible()
    backgrounds = set()
    for theme in ("light", "dark"):
        page.emulate_media(color_scheme=theme)
        assert page.locator("main").evaluate("main => main.scrollWidth <= main.clientWidth")
        assert page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]
        backgrounds.add(page.locator("body").evaluate("body => getComputedStyle(body).backgroundColor"))
        chat.photograph(f"{device}-{theme}")
    assert len(backgrounds) == 2


def test_everything_on_a_phone_is_44_pixels_or_more(open_chat, script):
    def check_controls(name):
        controls = chat.page.locator(":is(button, select, input, summary, nav a):visible")
        sizes = controls.evaluate_all("all => all.map(one => Math.min(one.offsetWidth, one.offsetHeight))")
        assert min(sizes) >= 44
        chat.photograph(f"phone-{name}")

    chat = open_chat(**PHONE)
    script("<think>Hm.</think>```\ncode\n```")
    chat.say("One?")
    expect(chat.page.locator(".assistant:not(.growing) pre")).to_be_visible()
    chat.press("Regenerate")
    expect(chat.button("Previous version")).to_be_visible()
    chat.press("Previous version")
    check_controls("turns")
    chat.press("Settings")
    check_controls("settings")
    chat.press("Done")
    chat.press("Conversations")
    check_controls("drawer")
    chat.press("New chat")
    chat.shows()
    expect(chat.titles).to_be_hidden()
