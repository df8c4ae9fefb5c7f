"""One reading of a document serves /extract, each dialect and `run --file`."""

import base64
import json

import pytest

from tests.cli.invoking import invoke
from tests.formats.pdfs import pdf
from tests.server.dialects import CHAT, MESSAGES, request
from tests.server.serving import serving
from tests.server.test_attachments import file
from tests.support import fixture_path

PARTLY_SCANNED = pdf("Mud", None)


def extract(server, content):
    return server.http.post("/extract", json={"filename": "nest.pdf", "file_data": base64.b64encode(content).decode()})


def test_extract_gives_parts_or_the_cause(server):
    assert extract(server, b"one\r\ntwo").json() == {"content": [{"type": "text", "text": "one\ntwo"}]}
    refusal = extract(server, PARTLY_SCANNED[:200])
    assert refusal.status_code == 400
    assert "'nest.pdf' is a damaged PDF" in refusal.json()["error"]["message"]


@pytest.fixture(scope="module")
def folder():
    return fixture_path("vision/gemma3")


def test_a_model_that_sees_gets_a_scan_by_every_way(folder, tmp_path):
    def turns(*parts):
        return [{"role": "user", "content": list(parts)}]

    def counted(*parts):
        return server.http.post(f"{CHAT}/input_tokens", json={"messages": turns(*parts)}).json()["input_tokens"]

    name = {"type": "text", "text": "nest.pdf"}
    with serving(folder / "model.gguf", options={"threads": 1, "draft": "off"}) as server:
        text, picture = extract(server, PARTLY_SCANNED).json()["content"]
        assert text["text"] == "[Page 1]\nMud\n\n[Page 2]"
        with_picture = counted(text, picture)
        assert with_picture > counted(text)
        reply = server.chat(messages=turns(file(CHAT, PARTLY_SCANNED)), max_tokens=1)
        body = request(MESSAGES, turns(file(MESSAGES, PARTLY_SCANNED)))
        block = server.http.post(f"{MESSAGES}/count_tokens", json=body)
        assert reply.usage.prompt_tokens == block.json()["input_tokens"] == counted(name, text, picture)

    (path := tmp_path / "nest.pdf").write_bytes(PARTLY_SCANNED)
    command = ["run", str(folder / "model.gguf"), "--file", str(path), "--json", "--max-tokens=1", "--threads=1"]
    assert json.loads(invoke(*command).stdout)["usage"]["prompt_tokens"] == with_picture
