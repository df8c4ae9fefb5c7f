"""The page as a user handles it."""

import json
import os
import shutil
from pathlib import Path

from tests.server.serving import PATIENCE

BROWSER = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
# The browser must reach nothing but the test's own server.
OFFLINE = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
PHONE = {"viewport": {"width": 360, "height": 740}, "has_touch": True, "is_mobile": True}
CHAT_ROUTE = "**/v1/chat/completions"


def expect(locator):
    from playwright import sync_api

    sync_api.expect.set_options(timeout=PATIENCE * 1000)
    return sync_api.expect(locator)


class Chat:
    """One tab. `sent` has the requests that it made, and `problems` what no test should cause."""

    def __init__(self, context, url):
        self.page = page = context.new_page()
        self.sent = []
        self.problems = problems = []
        self.box = page.get_by_label("Message", exact=True)
        self.editor = page.get_by_label("Edit the message")
        self.alert = page.get_by_role("alert")
        self.titles = page.locator("#conversations a")
        page.set_default_timeout(PATIENCE * 1000)
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda message: "Content Security Policy" in message.text and problems.append(message.text))
        page.on("request", self._note)
        page.goto(url)

    def _note(self, request):
        if not request.url.startswith(("http://127.0.0.1:", "data:")):
            self.problems.append(request.url)
        if request.method == "POST":
            self.sent.append(request.post_data_json)

    def button(self, name, turn=None):
        place = self.page if turn is None else self.page.locator(".turn").nth(turn)
        return place.get_by_role("button", name=name, exact=True)

    def press(self, name, turn=None):
        self.button(name, turn).click()

    def say(self, text):
        self.page.get_by_label("Model").wait_for()
        self.box.fill(text)
        self.press("Send")

    def shows(self, *texts):
        """Waits until these are the turns, and no reply is being written."""
        expect(self.page.locator(".turn .text")).to_have_text(list(texts))
        expect(self.button("Send")).to_be_visible()

    def talk(self, script, *texts):
        """Questions and their replies, by turns."""
        for question, reply in zip(texts[::2], texts[1::2], strict=True):
            script(reply)
            self.say(question)
            expect(self.page.locator(".turn .text").last).to_have_text(reply)
            expect(self.button("Send")).to_be_visible()

    def history(self):
        """The contents of the messages in the last request."""
        return [message["content"] for message in self.sent[-1]["messages"]]

    def answer_in_place_of_the_server(self, text):
        chunk = {"choices": [{"delta": {"content": text}, "finish_reason": "stop"}]}
        body = f": keep-alive\n\ndata: {json.dumps(chunk)}\n\ndata: [DONE]\n\n"
        self.page.route(CHAT_ROUTE, lambda route: route.fulfill(body=body, content_type="text/event-stream"))

    def cut_the_connection(self):
        self.page.route(CHAT_ROUTE, lambda route: route.abort())

    def mend_the_connection(self):
        self.page.unroute(CHAT_ROUTE)

    def photograph(self, name):
        if folder := os.environ.get("OVENBIRD_SCREENSHOTS"):
            self.page.screenshot(path=Path(folder, f"{name}.png"), animations="disabled")
