"""Documents, pictures and sound in a message."""

import base64
import io

import pytest
from PIL import Image

from tests.formats.pdfs import pdf
from tests.server.page.browsing import expect
from tests.support import fixture_path

pytestmark = pytest.mark.peers

HAND_OVER = """(box, [kind, bytes]) => {
  const data = new DataTransfer();
  data.items.add(new File([new Uint8Array(bytes)], `${kind}.png`, { type: "image/png" }));
  // Firefox empties the clipboard of a ClipboardEvent that a script makes.
  const event = new Event(kind, { bubbles: true, cancelable: true });
  box.dispatchEvent(Object.assign(event, { clipboardData: data, dataTransfer: data }));
}"""


def png(width, height=40):
    Image.new("RGB", (width, height), "teal").save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def picture_part(content):
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{base64.b64encode(content).decode()}"}}


def types_in(content):
    return [part["type"] for part in content]


@pytest.fixture
def seeing(open_chat, several):
    chat = open_chat(several.url)
    chat.choose("sees")
    return chat


def test_text_code_and_a_pdf_join_the_message_with_their_sizes(chat, engine, script):
    files = {"notes.txt": "Größe\r\n".encode("utf-8-sig"), "nest.ts": b"let a = 1;", "survey.pdf": pdf("Mud", "Clay")}
    texts = {"notes.txt": "Größe\n", "nest.ts": "let a = 1;", "survey.pdf": "[Page 1]\nMud\n\n[Page 2]\nClay"}
    framed = [f"[File: {name}]\n\n{text}\n\n[End of {name}]\n\n" for name, text in texts.items()]
    sizes = [f"{len(engine.tokenizer.encode(text))} tokens" for text in framed]
    chat.attach(files)
    expect(chat.page.locator("#attachments small")).to_have_text(sizes)
    chat.photograph("documents")
    chat.press("Open survey.pdf")
    expect(chat.page.locator("#viewer pre")).to_have_text(texts["survey.pdf"])
    chat.photograph("document-open")
    chat.press("Close")

    chat.talk(script, "Sum up.", "Nests.", "Sure?", "Yes.")
    assert chat.history()[0] == "".join(framed) + "Sum up."
    assert len([url for url in chat.fetched if url.endswith("/extract")]) == len(files)
    chat.page.reload()
    expect(chat.page.locator(".user small")).to_have_text(sizes)
    chat.photograph("documents-sent")


def test_a_file_that_cannot_be_read_says_why_and_holds_its_message_back(chat):
    chat.attach({"fake.png": b"not an image"})
    expect(chat.alert).to_contain_text("fake.png is not a picture")
    held = []
    chat.page.route("**/extract", lambda route: held.append(route))
    chat.attach({"report.docx": b"PK\3\4\xff"})
    chat.say("Sum up.")
    expect(chat.page.locator("#attachments")).to_contain_text("Reading…")
    while not held:
        chat.page.wait_for_timeout(20)
    held[0].continue_()
    expect(chat.alert).to_contain_text("The file 'report.docx' is not UTF-8 text or a PDF")
    expect(chat.box).to_be_editable()
    expect(chat.box).to_have_value("Sum up.")
    chat.photograph("unreadable-file")
    assert not chat.sent


def test_attached_pasted_and_dropped_pictures_are_sent_and_kept(seeing):
    chat = seeing
    pictures = [png(width) for width in (50, 60, 70)]
    chat.attach({"attach.png": pictures[0]})
    chat.box.evaluate(HAND_OVER, ["paste", list(pictures[1])])
    chat.box.evaluate(HAND_OVER, ["drop", list(pictures[2])])
    chat.attach({"mistake.png": png(80)})
    chat.press("Remove mistake.png")
    expect(chat.page.locator("#attachments small")).to_contain_text(["tokens"] * 3)
    chat.page.reload()

    chat.say("What are these?")
    chat.is_answered_by("sees")
    assert chat.history() == [[*map(picture_part, pictures), {"type": "text", "text": "What are these?"}]]
    expect(chat.page.locator("#attachments img")).to_have_count(0)
    chat.page.reload()
    expect(chat.page.locator(".user img")).to_have_count(3)


def test_large_photos_are_scaled_down_and_stay_with_their_message(seeing):
    chat = seeing
    chat.say("Elsewhere")
    chat.is_answered_by("sees")
    chat.start_new()
    # Reading waits until the other conversation is open.
    chat.page.evaluate("""() => {
      const decode = createImageBitmap, allowed = new Promise((resolve) => (window.allow = resolve));
      window.createImageBitmap = (file) => allowed.then(() => decode(file));
    }""")
    chat.attach({f"{index}.png": png(4096, 100) for index in range(3)})
    chat.say("Photos")
    chat.open("Elsewhere")
    chat.box.fill("Typed here")
    chat.page.evaluate("allow()")
    while len(chat.sent) < 2:
        chat.page.wait_for_timeout(20)
    [content] = chat.history()
    assert types_in(content) == ["image_url"] * 3 + ["text"]
    with Image.open(io.BytesIO(base64.b64decode(content[0]["image_url"]["url"].partition(",")[2]))) as photo:
        assert (photo.format, photo.size) == ("JPEG", (2048, 50))
    expect(chat.page.locator(".attachment")).to_have_count(0)
    expect(chat.box).to_have_value("Typed here")
    chat.open("Photos")
    chat.is_answered_by("sees")
    expect(chat.page.locator(".user img")).to_have_count(3)


def test_a_picture_and_then_a_model_that_cannot_see(seeing):
    chat = seeing
    chat.attach({"first.png": fixture_path("vision/gemma3/first.png").read_bytes()})
    chat.say("What is this?")
    chat.is_answered_by("sees")
    chat.choose("reads")
    expect(chat.obstacle).to_contain_text("reads cannot see first.png.")
    expect(chat.button("Switch to sees")).to_be_visible()
    chat.photograph("cannot-see")
    chat.say("And now?")
    chat.alert.get_by_role("button", name="Go on without it").click()
    chat.is_answered_by("reads")
    assert chat.history()[0] == "[A picture is left out here, because you cannot see pictures.]\n\nWhat is this?"
    expect(chat.page.locator(".figures").last).to_contain_text("without 1 attachment")
    expect(chat.obstacle).to_be_hidden()

    chat.choose("sees")
    chat.say("Look again.")
    chat.is_answered_by("sees")
    assert types_in(chat.history()[0]) == ["image_url", "text"]


def test_a_scan_waits_for_a_model_that_sees_and_is_not_dropped(open_chat, several):
    chat = open_chat(several.url)
    chat.attach({"scan.pdf": pdf(None)})
    expect(chat.obstacle).to_contain_text("reads cannot see the scanned pages of scan.pdf.")
    chat.say("What does it say?")
    expect(chat.alert.get_by_role("button")).to_have_text(["Switch to sees", "Go on without it"])
    chat.photograph("scan")
    assert not chat.sent
    chat.choose("sees")
    chat.say("Well?")
    chat.is_answered_by("sees")
    assert types_in(chat.history()[0]) == ["text", "image_url", "text"]


def test_sound_goes_to_a_model_that_hears(open_chat, several):
    chat = open_chat(several.url)
    clip = fixture_path("audio-models/qwen3-asr/clip.wav").read_bytes()
    chat.attach({"clip.wav": clip})
    expect(chat.obstacle).to_contain_text("reads cannot hear clip.wav.")
    chat.press("Switch to hears")
    expect(chat.page.locator("#attachments small")).to_contain_text("tokens")
    chat.say("")
    chat.is_answered_by("hears")
    audio = {"data": base64.b64encode(clip).decode(), "format": "wav"}
    assert chat.history() == [[{"type": "input_audio", "input_audio": audio}]]
    chat.press("Open clip.wav")
    expect(chat.page.locator("audio")).to_be_visible()
