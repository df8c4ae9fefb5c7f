"""Images in a message. The reply is scripted, so these check what the page sends."""

import base64

import pytest

from tests.server.page.browsing import expect

pytestmark = pytest.mark.peers

DRAW = """([width, height]) => {
  const canvas = Object.assign(document.createElement("canvas"), { width, height });
  const context = canvas.getContext("2d");
  context.fillStyle = "teal";
  context.fillRect(0, 0, width / 2, height);
  return canvas.toDataURL("image/png");
}"""
HAND_OVER = """(box, [kind, bytes]) => {
  const data = new DataTransfer();
  data.items.add(new File([new Uint8Array(bytes)], `${kind}.png`, { type: "image/png" }));
  const options = { bubbles: true, cancelable: true, clipboardData: data, dataTransfer: data };
  box.dispatchEvent(kind === "paste" ? new ClipboardEvent(kind, options) : new DragEvent(kind, options));
}"""


def content_of(url):
    return base64.b64decode(url.partition(",")[2])


def attach(chat, name, content):
    with chat.page.expect_file_chooser() as chooser:
        chat.press("Attach images")
    chooser.value.set_files({"name": name, "mimeType": "image/png", "buffer": content})


def test_attached_pasted_and_dropped_images_are_sent_and_kept(chat):
    urls = [chat.page.evaluate(DRAW, [width, 40]) for width in (50, 60, 70, 80)]
    attach(chat, "attach.png", content_of(urls[0]))
    chat.box.evaluate(HAND_OVER, ["paste", list(content_of(urls[1]))])
    chat.box.evaluate(HAND_OVER, ["drop", list(content_of(urls[2]))])
    attach(chat, "mistake.png", content_of(urls[3]))
    chat.press("Remove mistake.png")
    expect(chat.page.locator("#attachments img")).to_have_count(3)
    chat.photograph("attachments")
    chat.page.reload()

    chat.answer_in_place_of_the_server("Three flags.")
    chat.say("What are these?")
    chat.shows("What are these?", "Three flags.")
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls[:3]]
    assert chat.history() == [[*parts, {"type": "text", "text": "What are these?"}]]
    expect(chat.page.locator("#attachments img")).to_have_count(0)

    chat.page.reload()
    chat.say("Sure?")
    chat.shows("What are these?", "Three flags.", "Sure?", "Three flags.")
    assert chat.history()[0][:3] == parts
    assert chat.page.locator(".user img").evaluate_all("all => all.map(one => one.naturalWidth)") == [50, 60, 70]
    chat.photograph("images")


def test_a_large_image_is_scaled_down_and_another_file_is_refused(chat):
    attach(chat, "notes.png", b"not an image")
    expect(chat.alert).to_contain_text("notes.png is not an image")
    attach(chat, "wide.png", content_of(chat.page.evaluate(DRAW, [4096, 100])))
    chat.answer_in_place_of_the_server("A stripe.")
    chat.say("")
    chat.shows("", "A stripe.")
    [[part]] = chat.history()
    assert part["image_url"]["url"].startswith("data:image/jpeg;base64,")
    assert chat.page.locator(".user img").evaluate("image => [image.naturalWidth, image.naturalHeight]") == [2048, 50]
