"""Markdown, formulas, code, the reasoning panel, scrolling and the keyboard."""

import pytest

from tests.server.page.browsing import expect

pytestmark = pytest.mark.peers

EXAMPLE = r"""<think>They want an example.</think>## The spread of a sample
For values \(x_1, \dots, x_n\) with mean $\bar{x}$, the **standard deviation** is

$$
s = \sqrt{\frac{1}{n-1} \sum_{i=1}^{n} (x_i - \bar{x})^2}
$$

```python
def spread(values: list[float]) -> float:
    mean = sum(values) / len(values)  # the first of two passes
    return (sum((x - mean) ** 2 for x in values) / (len(values) - 1)) ** 0.5
```

1. Use `statistics.stdev`, as [the manual](https://docs.example/stdev) *suggests*.
   - It is exact.

| Nests | Mean | Spread |
|---|--:|--:|
| Clay | 4.2 kg | 0.6 kg |

> snake_case_names and 2 * 3 * 4 stay as they are."""
RENDERED = {
    "**N**ational, **x**2**, 这是**重点**内容": (
        "<p><strong>N</strong>ational, <strong>x**2</strong>, 这是<strong>重点</strong>内容</p>"
    ),
    "3. a\n4. ~~b~~ &amp; c": '<ol start="3"><li>a</li><li><s>b</s> &amp; c</li></ol>',
    "one\ntwo": "<p>one<br>two</p>",
    r"_a_ __b c__ \*d\* \$5 \[1\] e\_f": "<p><em>a</em> <strong>b c</strong> *d* $5 [1] e_f</p>",
    "`$a$` and `\\(b\\)`": "<p><code>$a$</code> and <code>\\(b\\)</code></p>",
    "*" * 20_000 + "deep" + "*" * 20_000: "<p>" + "<strong>" * 99 + "deep" + "</strong>" * 99 + "</p>",
}
UNCHANGED = [
    "x**2 + y**2 and (a+b)**2 - c**(1/2) and 2*3*4",
    r"v_{i} + w_{j}, and \hat{v}_{i} + w_{j} or (a+b)_1 + c_",
    "__init__.py, obj.__dict__ and if __name__ == '__main__'",
    r"C:\Users\me\.config, \\server\share\_old, C:\a\*.txt and C:\b\*.md",
    r"Match \d+\.\d+ or \. or ..\.git",
    "It costs $5 and $10, or $5-$10; $1,000/month ($12,000/year).",
    "From 5 $ to 10 $, US$5 or US$ 6, rated $$ or $$$.",
    "Set $HOME/$USER, $PATH:$HOME and ${A}${B}.",
    r"\(\frac{a}{\) and \(\unknown{x}\) are wrong, and \(x_1 + y_2 is open",
]
FORMULAS = {
    r"Half is \(\frac{x}{2}\).": [r"\frac{x}{2}"],
    r"$v_{i} + w_{j}$ costs $5, and $a*b*c$ or $ x^2 $ $3": ["v_{i} + w_{j}", "a*b*c", "x^2"],
    "$$\na\n=\nb\n- c\n$$": ["a\n=\nb\n- c"],
    "So: \\[\na \\\\\n=\n+ c\n\\] and on": ["a \\\\\n=\n+ c"],
    "1. Then\n   $$\n   a\n   - c\n   $$\n2. **$b$**": ["a\n- c", "b"],
    "\\begin{align}\na &= b\n\\end{align}": ["\\begin{align}\na &= b\n\\end{align}"],
    "```math\nx < y\n```": ["x < y"],
    "| a | b |\n|-|-|\n| $|x|$ | $P(a|b)$ |\n| $5 | $6 |": ["|x|", "P(a|b)"],
}
HOSTILE = r"""<img src=x onerror="document.title='run'"><script>document.title='run'</script>
[a](javascript:document.title='run') ![b](https://images.example/b.png) [c](https://c.example/"onclick="x)
\(\href{https://d.example}{d}\) \(\includegraphics{https://e.example/e.png}\) \(\text{<i>}\ref{f}\)
\begin{equation}g\label{draft}\end{equation}
```html
</code></pre><i onclick="x">&lt;</span>
```"""


def replies_to(chat, texts):
    chat.load(*(turn for text in texts for turn in ("?", text)))
    return chat.page.locator(".markdown")


def test_markdown_that_is_easily_mangled_needs_no_library(chat):
    links = "[bird](https://a.example/Ovenbird_(family)), (https://b.example/x_y_z). See setup.py."
    replies = replies_to(chat, [*RENDERED, "So:\n\n    if a:\n        b(*c, *d)", links])
    assert replies.evaluate_all("all => all.map(one => one.innerHTML)")[: len(RENDERED)] == list(RENDERED.values())
    assert replies.locator("pre").text_content() == "if a:\n    b(*c, *d)"
    addresses = replies.locator("a").evaluate_all("links => links.map(link => link.href)")
    assert addresses == ["https://a.example/Ovenbird_(family)", "https://b.example/x_y_z"]
    assert not [url for url in chat.fetched if "temml" in url or "highlight" in url]


def test_formulas_are_typeset_and_nothing_else_loses_a_sign(chat):
    replies = replies_to(chat, [*UNCHANGED, *FORMULAS])
    expect(replies.locator("mfrac")).to_have_count(1)
    assert replies.all_text_contents()[: len(UNCHANGED)] == UNCHANGED
    sources = "all => all.map(one => [...one.querySelectorAll('math annotation')].map(tex => tex.textContent.trim()))"
    assert replies.evaluate_all(sources) == [[]] * len(UNCHANGED) + list(FORMULAS.values())
    expect(replies.locator("h2, h3, ul, em")).to_have_count(0)
    assert replies.last.locator("td").all_text_contents()[2:] == ["$5", "$6"]


def test_text_never_becomes_html(chat):
    chat.load(HOSTILE, HOSTILE)
    reply = chat.page.locator(".markdown")
    expect(reply.locator(".hljs-name").first).to_be_attached()
    expect(reply.locator("math").first).to_be_attached()
    assert HOSTILE.splitlines()[0] in reply.text_content()
    assert reply.locator("pre").text_content() == HOSTILE.splitlines()[-2]
    assert chat.page.locator(".user .text").text_content() == HOSTILE
    assert chat.page.title() == "Ovenbird"
    assert chat.page.locator("#turns .text :is(img, script, b, i, [onclick], [id])").count() == 0
    assert reply.locator("[href]:not(use)").evaluate_all("links => links.map(link => link.protocol)") == ["https:"] * 2


def test_code_is_copied_while_it_grows_and_a_stopped_fence_is_closed_in_the_export(chat, engine, script, gate):
    opening = "```python\nx = 12"
    code = chat.page.locator("pre code")
    script(f"{opening}34567")
    chat.say("Code?")
    gate.allow(len(engine.tokenizer.encode(opening)))
    expect(code.locator(".hljs-number")).to_have_text("12")
    chat.page.evaluate("() => { navigator.clipboard.writeText = async (text) => { window.copied = text; }; }")
    chat.button("Copy the code").hover()
    chat.page.mouse.down()
    gate.allow(len(engine.tokenizer.encode(f"{opening}34")))
    expect(code).to_have_text("x = 1234")
    chat.page.mouse.up()
    assert chat.page.evaluate("window.copied") == "x = 1234"
    chat.photograph("streaming")

    chat.press("Stop")
    chat.box.fill("More?")
    chat.answer_in_place_of_the_server("No.")
    chat.press("Send")
    expect(chat.page.locator(".assistant:not(.growing)")).to_have_count(2)
    chat.press("Options for Code?")
    sections = ["# Code?", "## You", "Code?", "## model", f"{opening}34\n```", "## You", "More?", "## model", "No.\n"]
    assert chat.download("Export Markdown") == "\n\n".join(sections)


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


def test_a_rich_reply_has_every_part_in_both_themes(chat, script):
    page = chat.page
    expect(page.locator("#welcome")).to_contain_text("Context of 2,048")
    chat.photograph("empty")
    script(EXAMPLE)
    chat.say("How do I measure the spread of a sample?")
    found = {
        "h3": "The spread of a sample",
        "li > code": "statistics.stdev",
        "strong": "standard deviation",
        "em": "suggests",
        "pre": EXAMPLE.split("```")[1].removeprefix("python"),
        ".hljs-title": "spread",
        "ol ul li": "It is exact.",
        "td.align-right:last-child": "0.6 kg",
        "blockquote": "snake_case_names and 2 * 3 * 4 stay as they are.",
    }
    for selector, text in found.items():
        expect(page.locator(f".markdown {selector}")).to_have_text(text)
    expect(page.locator(".display msqrt")).to_be_visible()
    expect(chat.button("Send")).to_be_visible()
    chat.photograph("reply")
    colours = set()
    for theme in ("light", "dark"):
        chat.press("Settings")
        chat.field("Theme").select_option(theme)
        chat.press("Save")
        colours.add(page.locator(".hljs-title").evaluate("title => getComputedStyle(title).color"))
        colours.add(page.locator("body").evaluate("body => getComputedStyle(body).backgroundColor"))
    assert len(colours) == 4


def test_a_long_conversation_opens_at_its_end_and_a_reader_is_left_where_they_are(chat, script, gate):
    chat.load(*(f"Turn {index}" for index in range(60)))
    expect(chat.page.locator(".turn")).to_have_count(40)
    expect(chat.page.get_by_text("Turn 59")).to_be_in_viewport()
    script("1\n\n" * 10)
    chat.say("Count.")
    gate.allow(10)
    expect(chat.page.locator(".growing .markdown p").last).to_be_in_viewport()
    chat.page.locator("main").evaluate("main => { main.scrollTop = 0; }")
    expect(chat.page.locator(".turn")).to_have_count(62)
    gate.open()
    expect(chat.button("Send")).to_be_visible()
    expect(chat.page.get_by_text("Turn 20")).to_be_in_viewport()
    chat.press("Go to the end")
    expect(chat.page.locator(".markdown p").last).to_be_in_viewport()
