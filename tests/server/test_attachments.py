"""Files and pictures in a conversation, in each dialect."""

import base64
import threading

import pytest

from ovenbird.formats.document import Document
from ovenbird.server import attachments, generate
from ovenbird.server.attachments import UNSEEN_PICTURE, file_part, readable
from tests.formats.pdfs import pdf
from tests.server.dialects import CHAT, MESSAGES, OLLAMA, RESPONSES, request, tool_exchange
from tests.support import fixture_path

PICTURE = base64.b64encode(fixture_path("vision/gemma3/first.png").read_bytes()).decode()
LATER = [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": "Why?"}]

each_dialect = pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])


def file(path, content):
    data = base64.b64encode(content).decode()
    fields = {"filename": "nest.pdf", "file_data": f"data:application/pdf;base64,{data}"}
    source = {"type": "base64", "media_type": "application/pdf", "data": data}
    return {
        CHAT: {"type": "file", "file": fields},
        RESPONSES: {"type": "input_file", **fields},
        MESSAGES: {"type": "document", "title": "nest.pdf", "source": source},
    }[path]


def picture(path):
    url = f"data:image/png;base64,{PICTURE}"
    return {
        CHAT: {"type": "image_url", "image_url": {"url": url}},
        RESPONSES: {"type": "input_image", "image_url": url},
        MESSAGES: {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PICTURE}},
    }[path]


def from_the_user(path, part):
    return [{"role": "user", "content": [part]}]


def from_a_tool(path, part):
    return [{"role": "user", "content": "Read it."}, *tool_exchange(path, "1", "read", {}, [part])]


@pytest.fixture
def post(server):
    def post(path, turns, **fields):
        return server.http.post(path, json=request(path, turns, **fields))

    return post


@pytest.fixture
def prompt_of(post, engine, monkeypatch):
    """The prompt that the model got for a request."""
    seen = []
    close = generate.Replies.close
    monkeypatch.setattr(generate.Replies, "close", lambda replies: (seen.append(replies), close(replies)))

    def prompt_of(path, turns, **fields):
        response = post(path, turns, **fields)
        assert response.status_code == 200, response.text
        return engine.tokenizer.decode(seen[-1].prompt_tokens[0])

    return prompt_of


@each_dialect
@pytest.mark.parametrize("turns", [from_the_user, from_a_tool])
def test_the_model_reads_a_pdfs_text(prompt_of, path, turns):
    assert "nest.pdf\n[Page 1]\nMud\n\n[Page 2]\nClay" in prompt_of(path, turns(path, file(path, pdf("Mud", "Clay"))))


@each_dialect
def test_a_scan_is_refused_once_and_is_a_note_from_then_on(post, prompt_of, path):
    turns = from_the_user(path, file(path, pdf(None)))
    refusal = post(path, turns)
    assert refusal.status_code == 400
    assert "'nest.pdf' has no text, so it is probably a scan" in refusal.json()["error"]["message"]
    assert "left out here, because the file 'nest.pdf' has no text" in prompt_of(path, turns + LATER)


@each_dialect
def test_a_picture_for_a_model_that_cannot_see_is_an_error_only_in_the_newest_question(post, prompt_of, path):
    assert post(path, from_the_user(path, picture(path))).status_code == 400
    assert UNSEEN_PICTURE in prompt_of(path, from_the_user(path, picture(path)) + LATER)
    assert UNSEEN_PICTURE in prompt_of(path, from_a_tool(path, picture(path)))


def test_the_same_in_ollamas_dialect(post, prompt_of):
    turns = [{"role": "user", "content": "What?", "images": [PICTURE]}]
    assert post(OLLAMA, turns).status_code == 400
    assert f"{UNSEEN_PICTURE}\nWhat?" in prompt_of(OLLAMA, turns + LATER)


def test_a_model_that_sees_keeps_every_picture():
    turns = from_the_user(CHAT, picture(CHAT)) + LATER
    assert readable(turns, can_see=True, salt="") == turns


def test_counting_tokens_reads_the_pdf_too(post):
    turns = from_the_user(MESSAGES, file(MESSAGES, pdf("Straw")))
    usage = post(MESSAGES, turns).json()["usage"]
    counted = post(f"{MESSAGES}/count_tokens", turns).json()["input_tokens"]
    assert counted == usage["input_tokens"] + usage["cache_read_input_tokens"]


def test_a_pdf_is_parsed_once_for_each_client_and_off_the_event_loop(post, monkeypatch):
    threads = []
    from_bytes = Document.from_bytes

    def recording(*arguments):
        threads.append(threading.current_thread().name)
        return from_bytes(*arguments)

    monkeypatch.setattr(Document, "from_bytes", recording)
    turns = from_the_user(CHAT, file(CHAT, pdf("Only here")))
    post(CHAT, turns)
    post(CHAT, turns + LATER)
    assert len(threads) == 1
    post(CHAT, turns, cache_salt="another")
    assert [name.startswith("ovenbird") for name in threads] == [True, True]


def test_past_the_limit_of_a_request_the_oldest_files_are_left_out(monkeypatch):
    monkeypatch.setattr(attachments, "MAX_FILE_CHARACTERS", 7)
    turns = [{"role": "user", "content": [file_part("TXVk", None)]}] * 3
    oldest, *others = (turn["content"][0]["text"] for turn in readable(turns, can_see=False, salt=""))
    assert "over the limit of 7 characters" in oldest
    assert others == ["Mud", "Mud"]


@pytest.mark.parametrize(
    ("path", "part", "cause"),
    [
        (CHAT, {"type": "file", "file": {"file_id": "file-1"}}, "must come as file_data"),
        (RESPONSES, {"type": "input_file", "file_id": "file-1"}, "must come as file_data"),
        (RESPONSES, {"type": "input_file", "file_data": "/notes.pdf"}, "not in base64"),
        (MESSAGES, {"type": "document", "source": {"type": "url", "url": "notes.pdf"}}, "must come as a data: URL"),
    ],
)
def test_a_file_must_bring_its_content(post, path, part, cause):
    refusal = post(path, from_the_user(path, part))
    assert refusal.status_code == 400
    assert cause in refusal.json()["error"]["message"]
