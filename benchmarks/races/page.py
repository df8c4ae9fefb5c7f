"""The chat page with 2,000 conversations, one of 500 turns, against the page with one short conversation.

It needs Playwright and Chromium, and no model: the page's own `fetch` answers, so only the browser is timed.
"""

import json
import random
import shutil
import statistics
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import ovenbird.server
from benchmarks.harness import Result, Setup, alternate, seconds

FOLDER = Path(ovenbird.server.__file__).parent
ADDRESS = "http://127.0.0.1/"  # Playwright answers for it, so nothing is sent there.
CONVERSATIONS = 2000
TURNS = 500
TYPED = "Which bird builds with mud?"
SOUGHT = "the rufous hornero"
RICH = (
    "\n\nSo $x_i^2 + y$ is\n\n$$\\frac{a}{b} = \\sum_i c_i$$\n\n```python\ndef nest(mud):\n    return mud * 2\n```\n\n"
)

# Each reply streams `window.reply` at 200 tokens a second. `delays` are from a key to the frame that shows it.
INSTRUMENTS = """
const model = { id: "model", capabilities: ["chat"], context_length: 8192, loaded: true };
window.fetch = async (path) => {
  if (!path.endsWith("completions")) return Response.json({ data: [model] });
  const event = (delta, finish_reason) => `data: ${JSON.stringify({ choices: [{ delta, finish_reason }] })}\\n\\n`;
  const tokens = window.reply.match(/[^]{1,4}/g);
  const start = (stream) => {
    const timer = setInterval(() => {
      if (tokens.length) return stream.enqueue(event({ content: tokens.shift() }));
      clearInterval(timer);
      stream.enqueue(`${event({}, "stop")}data: [DONE]\\n\\n`);
    }, 5);
  };
  return new Response(new ReadableStream({ start }).pipeThrough(new TextEncoderStream()));
};
window.delays = [];
addEventListener("keydown", ({ timeStamp }) => {
  requestAnimationFrame(() => setTimeout(() => delays.push(performance.now() - timeStamp)));
});
"""
GAPS_BETWEEN_FRAMES = """async () => {
  const frame = () => new Promise(requestAnimationFrame);
  const gaps = [];
  let last = await frame();
  document.getElementById("send").click();
  do {
    const now = await frame();
    gaps.push(now - last);
    last = now;
  } while (document.querySelector(".growing"));
  return gaps;
}"""


def run(setup: Setup) -> Iterator[Result]:
    from playwright.sync_api import sync_playwright

    chance = random.Random(0)
    many = [conversation(chance, f"c{index}", 10) for index in range(CONVERSATIONS - 1)]
    libraries = ([conversation(chance, "shown", TURNS), *many], [conversation(chance, "shown", 2)])
    flags = ["--disable-gpu", "--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
        pages = [page_with(browser, library, (prose(chance, 60) + RICH) * 3) for library in libraries]
        full, empty = alternate(setup.rounds, *(partial(measure, page) for page in pages))
    for work in full[0]:
        ours, peer = ([figures[work] for figures in side] for side in (full, empty))
        yield Result(f"Chat page: {work}", f"{CONVERSATIONS:,} conversations", "ms", ours, peer, "one short one")


def prose(chance: random.Random, words: int) -> str:
    return " ".join("".join(chance.choices("etaoinshrdlu", k=chance.randint(2, 8))) for _ in range(words))


def conversation(chance: random.Random, name: str, count: int) -> dict[str, Any]:
    turns = []
    for index in range(count):
        question = {"role": "user", "content": prose(chance, 20)}
        reply = {"role": "assistant", "content": prose(chance, 120) + RICH, "ending": "stop"}
        place = {"id": f"t{index}", "parent": f"t{index - 1}" if index else None, "created": index}
        turns.append(place | (reply if index % 2 else question))
    return {"version": 2, "id": name, "title": prose(chance, 5), "updated": 0, "settings": {}, "turns": turns}


def page_with(browser: Any, library: list[dict[str, Any]], reply: str) -> Any:
    def serve(route: Any) -> None:
        route.fulfill(path=FOLDER / (route.request.url.removeprefix(ADDRESS) or "page/index.html"))

    page = browser.new_page()
    page.set_default_timeout(300_000)
    page.route("**/*", serve)
    page.add_init_script(f"{INSTRUMENTS}window.reply = {json.dumps(reply)};")
    page.goto(ADDRESS)
    page.wait_for_selector("#draft:enabled")
    file = {"name": "all.json", "mimeType": "application/json", "buffer": json.dumps(library).encode()}
    page.set_input_files("#import-picker", file)
    page.wait_for_selector("#notice >> text=Imported")
    return page


def measure(page: Any) -> dict[str, float]:
    """Milliseconds. A reload comes first, so the search has to read its text each time."""

    def wait_until(condition: str) -> None:
        page.wait_for_function(f"() => {condition}")  # A selector would search the whole page at every frame.

    def slow_key(field: str, text: str) -> float:
        page.focus(field)
        page.keyboard.type(text, delay=40)
        return percentile(page.evaluate("delays.splice(0)"), 95)

    def open_conversation() -> None:
        page.evaluate("location.hash = 'shown'")
        wait_until("document.getElementById('turns').firstChild")

    def search_for_the_first_time() -> None:
        page.fill("#search", "absent")
        wait_until("document.getElementById('list-end').textContent.startsWith('No')")

    page.goto(ADDRESS)
    wait_until("document.querySelector('#conversations a') && document.querySelector('#draft:enabled')")
    figures = {"opening a conversation": 1000 * seconds(open_conversation)}
    figures["a key in the message box, 95th percentile"] = slow_key("#draft", TYPED)
    figures["the first search"] = 1000 * seconds(search_for_the_first_time)
    page.fill("#search", "")
    figures["a key in the search, 95th percentile"] = slow_key("#search", SOUGHT)
    page.fill("#search", "")
    figures["a frame while a reply streams, 95th percentile"] = percentile(page.evaluate(GAPS_BETWEEN_FRAMES), 95)
    return figures


def percentile(values: list[float], rank: int) -> float:
    return statistics.quantiles(values, n=100, method="inclusive")[rank - 1]
