"""Everything can be used on a small screen."""

import base64
import io

import pytest
from PIL import Image

from tests.server.page.browsing import PHONE, expect, exported

pytestmark = pytest.mark.peers

FITS = "one => one.scrollWidth <= one.clientWidth && one.scrollHeight <= one.clientHeight + 1"


def test_two_models_of_one_publisher_can_be_told_apart(open_chat):
    names = [f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M")]
    models = [{"id": name, "capabilities": ["chat"], "context_length": 8192} for name in names]
    chat = open_chat(**PHONE)
    chat.page.route("**/v1/models", lambda route: route.fulfill(json={"data": models}))
    chat.page.reload()
    chat.choose("360M")
    expect(chat.switcher).to_have_text("SmolLM2-360M-Instruct")
    assert chat.switcher.locator("span").evaluate(FITS)
    chat.switcher.click()
    assert all(name.evaluate(FITS) for name in chat.page.locator("#models button").all())
    chat.photograph("publisher")


def test_a_wide_picture_a_wide_table_and_a_long_edit(open_chat):
    def darkness_of_its_right_edge():
        with Image.open(io.BytesIO(table.screenshot())) as shot:
            return 255 - shot.convert("L").getpixel((shot.width - 2, 3))

    Image.linear_gradient("L").resize((1600, 200)).save(file := io.BytesIO(), "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    rows = [["Species", "Material", "Entrance", "Chambers", "Weight", "Latitude"], ["-"] * 6, ["Hornero"] * 6]
    conversation = exported(
        "Wide", "A long question.\n" * 60, "\n".join("|".join(row) for row in rows), "Look.", "Grey."
    )
    picture = {
        "id": "a",
        "kind": "picture",
        "name": "wide.png",
        "parts": [{"type": "image_url", "image_url": {"url": url}}],
    }
    conversation["turns"][2]["attachments"] = [picture]
    chat = open_chat(**PHONE)
    chat.import_(conversation)
    chat.press("Conversations")
    chat.titles.click()

    shown = chat.page.locator(".user img")
    expect(shown).to_be_visible()
    assert shown.evaluate("image => image.clientWidth / image.clientHeight") == pytest.approx(8, rel=0.05)
    assert chat.page.locator("main").evaluate("main => main.scrollWidth <= main.clientWidth")
    table = chat.page.locator(".table")
    with_more = darkness_of_its_right_edge()
    chat.photograph("wide")
    table.evaluate("table => { table.scrollLeft = table.scrollWidth; }")
    assert with_more > darkness_of_its_right_edge() + 20

    chat.press("Open wide.png")
    chat.page.locator("#viewer img").click()
    assert chat.page.locator("#viewer img").evaluate("image => image.clientWidth") == 1600
    chat.photograph("picture-open")
    chat.press("Close")

    chat.press("Edit", turn=0)
    chat.photograph("long-edit")
    expect(chat.button("Save")).to_be_in_viewport(ratio=1)
    chat.page.set_viewport_size({"width": 360, "height": 420})  # as the keyboard leaves it
    expect(chat.button("Save")).to_be_in_viewport(ratio=1)


def test_everything_is_44_pixels_or_more(open_chat, script):
    def check_controls():
        controls = chat.page.locator(":is(button, select, input:not([type=checkbox]), .check, summary, nav a):visible")
        sizes = controls.evaluate_all("all => all.map(one => Math.min(one.offsetWidth, one.offsetHeight))")
        assert min(sizes) >= 44

    chat = open_chat(**PHONE)
    script("<think>Hm.</think>```\ncode\n```")
    chat.attach({"notes.txt": b"Mud"})
    chat.say("One?")
    expect(chat.page.locator(".assistant:not(.growing) pre")).to_be_visible()
    chat.press("Regenerate")
    chat.press("Previous version")
    check_controls()
    chat.press("Settings")
    check_controls()
    chat.press("Cancel")
    chat.press("Conversations")
    check_controls()
    chat.photograph("drawer")
    chat.start_new()
    expect(chat.titles).to_be_hidden()
