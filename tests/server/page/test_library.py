"""Search, export and import."""

import json

import pytest

from tests.server.page.browsing import expect, exported
from tests.server.page.test_attachments import png

pytestmark = pytest.mark.peers


def test_export_and_import_are_a_round_trip(open_chat, several):
    chat = open_chat(several.url)
    chat.choose("sees")
    chat.configure({"System prompt": "Be brief."})
    chat.attach({"nest.png": png(50), "notes.txt": b"Mud"})
    expect(chat.page.locator("#attachments small")).to_contain_text(["tokens"] * 2)
    chat.say("One?")
    chat.is_answered_by("sees")
    chat.press("Regenerate")
    chat.press("Previous version")
    chat.press("Options for One?")
    one = chat.download("Export JSON")
    chat.press("Cancel")
    chat.start_new()
    chat.say("Two?")
    chat.is_answered_by("sees")
    everything = chat.download("Export all")

    chat.page.locator("#conversations li").filter(has_text="One?").hover()
    chat.press("Options for One?")
    chat.press("Delete")
    chat.press("Delete")
    expect(chat.titles).to_have_text(["Two?"])
    chat.import_(one.encode("utf-8-sig"))
    chat.open("One?")
    expect(chat.page.locator(".branches span:visible")).to_have_text("1 / 2")
    expect(chat.page.locator(".user img")).to_be_visible()

    elsewhere = open_chat(several.url)
    elsewhere.import_(everything.encode())
    expect(elsewhere.titles).to_have_text(["Two?", "One?"])
    elsewhere.photograph("imported")
    elsewhere.attach({"again.json": everything.encode()}, "#import-picker")
    expect(elsewhere.alert).to_contain_text("All of that is here already.")
    assert json.loads(elsewhere.download("Export all")) == json.loads(everything)


def test_a_flawed_file_adds_nothing_and_says_why(chat):
    def with_turn(**fields):
        conversation = exported("Bad", "One?", "First.")
        conversation["turns"][0] |= fields
        return json.dumps([exported("Good", "One?"), conversation])

    remote = {"type": "image_url", "image_url": {"url": "https://images.example/a.png"}}
    causes = {
        with_turn()[:-9]: "cut short",
        '{"messages": []}': "not a JSON export of this page",
        '{"version": 3}': "a newer Ovenbird",
        with_turn(parent="t1"): "follows one that is missing",
        with_turn(content=7): "turns[0].content is missing or wrong",
        with_turn(attachments=[{"id": "a", "kind": "picture", "name": "a", "parts": [remote]}]): "image_url.url",
    }
    for index, (content, cause) in enumerate(causes.items()):
        chat.attach({f"{index}.json": content.encode()}, "#import-picker")
        expect(chat.alert).to_contain_text(f"{index}.json cannot be imported")
        expect(chat.alert).to_contain_text(cause)
    chat.page.reload()
    expect(chat.page.locator("#list-end")).to_have_text("Your conversations appear here.")


def test_search_finds_any_text_and_leads_to_it(chat, script):
    nests = exported("Nests", "Who builds?", "The João-de-barro builds with mud and straw.", *["More."] * 40)
    nests["turns"].append(
        nests["turns"][1] | {"id": "newer", "created": 99, "content": "Swallows.", "reasoning": "hirundo"}
    )
    notes = {"id": "a", "kind": "document", "name": "notes.txt", "parts": [{"type": "text", "text": "Clay soil"}]}
    soil = exported("Soil", "Read it.", settings={"system": "You are a geologist."}, updated=2)
    soil["turns"][0]["attachments"] = [notes]
    chat.import_([nests, soil, *(exported(f"Other {index}", "Nothing.", updated=3) for index in range(150))])
    chat.page.locator("#list").evaluate("list => { list.scrollTop = list.scrollHeight; }")
    expect(chat.titles).to_have_count(120)

    search = chat.page.get_by_label("Search")
    for query, titles in {
        "CLAY": ["Soil"],
        "hirundo": ["Nests"],
        "geologist": ["Soil"],
        "straw nests": ["Nests"],
    }.items():
        search.fill(query)
        expect(chat.titles).to_have_text(titles)
    search.fill("joao")
    expect(chat.page.locator("#conversations mark")).to_have_text("João")
    chat.open("Nests")
    expect(chat.page.locator(".turn")).to_have_count(42)
    expect(chat.page.locator(".turn").nth(1)).to_be_in_viewport(ratio=1)
    chat.photograph("search")

    search.fill("hornero")
    expect(chat.page.locator("#list-end")).to_have_text("No conversation has that.")
    chat.talk(script, "In Spanish?", "Hornero.")
    expect(chat.titles).to_have_text(["Nests"])
