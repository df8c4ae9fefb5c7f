"""The page as a user handles it."""

import json
import os
import shutil
from pathlib import Path

from tests.server.serving import PATIENCE

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
FIREFOX = os.environ.get("OVENBIRD_FIREFOX")  # the program to test in, in place of Chromium
OTHER_NAME = "chat.test"  # for 127.0.0.1
OFFLINE = [  # Chromium's flags
    "--disable-quic",
    "--disable-background-networking",
    "--no-proxy-server",
    f"--host-resolver-rules=MAP {OTHER_NAME} 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
DESKTOP = {"viewport": {"width": 1200, "height": 800}}
PHONE = {"viewport": {"width": 360, "height": 740}} | ({} if FIREFOX else {"has_touch": True, "is_mobile": True})
SCREENSHOT_STYLE = "YjaKGiklmzC6wjXA513HAMmzus8VE61X"  # the hash of what Playwright tries to add, in Firefox
CHAT_ROUTE = "**/v1/chat/completions"
KEEP_THE_NEXT_FILE = """() => {
  window.nextFile = new Promise((resolve) => (URL.createObjectURL = (file) => (resolve(file), "data:,")));
}"""


def launching(playwright):
    """The browser's type and the options that start it. It must reach nothing but the test's own servers."""
    if FIREFOX:
        preferences = {
            "network.dns.disabled": True,
            "network.dns.localDomains": OTHER_NAME,
            "network.proxy.type": 0,
            "network.captive-portal-service.enabled": False,
            "network.connectivity-service.enabled": False,
        }
        options = {"channel": "moz-firefox", "executable_path": FIREFOX, "firefox_user_prefs": preferences}
        return playwright.firefox, options
    assert CHROMIUM, "these tests need Chromium on the PATH"
    return playwright.chromium, {"executable_path": CHROMIUM, "args": ["--disable-gpu", *OFFLINE]}


def expect(locator):
    from playwright import sync_api

    sync_api.expect.set_options(timeout=PATIENCE * 1000)
    return sync_api.expect(locator)


def paste(field, text):
    """In Firefox, Playwright's `fill` presses a key for each character."""
    expect(field).to_be_editable()
    field.evaluate("(field, value) => Object.assign(field, { value }).dispatchEvent(new Event('input'))", text)


def exported(title, *texts, **fields):
    """A conversation as the page exports it, with questions and replies by turns."""
    turns = [
        {"id": f"t{index}", "parent": f"t{index - 1}" if index else None, "created": index, "content": text}
        | ({"role": "assistant", "ending": "stop"} if index % 2 else {"role": "user"})
        for index, text in enumerate(texts)
    ]
    return {
        "version": 2,
        "id": title.encode().hex(),
        "title": title,
        "updated": 1,
        "settings": {},
        "turns": turns,
    } | fields


class Chat:
    """One tab. `sent` has the chat requests that servers got, and `problems` what no test should cause."""

    def __init__(self, context, url, folder, sent=()):
        self.page = page = context.new_page()
        self.sent = sent
        self.problems = problems = []
        self.fetched = []
        self.box = page.get_by_label("Message", exact=True)
        self.editor = page.get_by_label("Edit the message")
        self.alert = page.get_by_role("alert")
        self.obstacle = page.locator("#obstacle")
        self.titles = page.locator("#conversations a span")
        self.switcher = page.locator("#model")
        self._folder = folder
        page.set_default_timeout(PATIENCE * 1000)
        page.on("pageerror", lambda error: SCREENSHOT_STYLE in str(error) or problems.append(error))
        page.on("console", lambda message: "Content Security Policy" in message.text and problems.append(message.text))
        page.on("request", self._note)
        page.goto(url)

    def _note(self, request):
        self.fetched.append(request.url)
        if not request.url.startswith(("http://127.0.0.1:", f"http://{OTHER_NAME}:", "data:", "blob:")):
            self.problems.append(request.url)

    def button(self, name, turn=None):
        place = self.page if turn is None else self.page.locator(".turn").nth(turn)
        return place.get_by_role("button", name=name, exact=True)

    def press(self, name, turn=None):
        self.button(name, turn).click()

    def field(self, label):
        return self.page.locator("dialog[open]").get_by_label(label)

    def say(self, text):
        paste(self.box, text)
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
            expect(self.page.locator(".assistant:not(.growing):last-child .text")).to_have_text(reply)

    def is_answered_by(self, model):
        expect(self.page.locator(".assistant:not(.growing):last-child .model")).to_have_text(model)

    def start_new(self):
        self.press("New chat")
        expect(self.page.locator("#welcome")).to_be_visible()

    def open(self, title):
        self.titles.get_by_text(title, exact=True).click()
        expect(self.page.locator("[aria-current] span")).to_have_text(title)

    def choose(self, model):
        self.switcher.click()
        self.page.locator("#models button").filter(has_text=model).click()

    def configure(self, values):
        self.press("Settings")
        for label, text in values.items():
            paste(self.field(label), text)
        self.press("Save")

    def attach(self, files, picker="#picker"):
        """`files` has the content of each name."""
        expect(self.box).to_be_enabled()
        for name, content in files.items():
            (self._folder / name).write_bytes(content)
        self.page.locator(picker).set_input_files([self._folder / name for name in files])

    def import_(self, content):
        self.attach(
            {"chats.json": content if isinstance(content, bytes) else json.dumps(content).encode()}, "#import-picker"
        )
        expect(self.alert).to_contain_text("mported")

    def load(self, *texts):
        """Shows a conversation with these turns."""
        self.import_(exported("Example", *texts))
        self.page.evaluate("id => location.hash = id", b"Example".hex())
        expect(self.page.locator(".turn").last).to_be_visible()

    def download(self, button):
        if FIREFOX:  # Playwright does not hear of its downloads.
            self.page.evaluate(KEEP_THE_NEXT_FILE)
            self.press(button)
            return self.page.evaluate("window.nextFile.then((file) => file.text())")
        with self.page.expect_download() as download:
            self.press(button)
        return Path(download.value.path()).read_text("utf-8")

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

    def photograph(self, name, showing=None):
        """At both sizes and in both themes, if OVENBIRD_SCREENSHOTS names a folder."""
        if not (folder := os.environ.get("OVENBIRD_SCREENSHOTS")):
            return
        own = self.page.viewport_size
        devices = {"phone": PHONE} if own == PHONE["viewport"] else {"desktop": DESKTOP, "phone": PHONE}
        for device, options in devices.items():
            self.page.set_viewport_size(options["viewport"])
            if showing:
                showing.evaluate("one => one.scrollIntoView({ block: 'center' })")
            for theme in ("dark", "light"):
                self.page.emulate_media(color_scheme=theme)
                self.page.screenshot(path=Path(folder, f"{name}-{device}-{theme}.png"), animations="disabled")
        self.page.set_viewport_size(own)
