"""Every way to send a picture gives transformers' continuation, or the engine's own reply."""

import base64
import json

import ollama
import openai
import pytest

from ovenbird.cli import chat as chat_command
from tests.cli.invoking import invoke
from tests.media.cases import asking, conversation, data_url, seeing_engine
from tests.server.serving import serving
from tests.support import fixture_path

MODEL = fixture_path("vision/qwen35/model.gguf")
DRAWING = fixture_path("vision/qwen35/first.png")
ENCODED = base64.b64encode(DRAWING.read_bytes()).decode()
CONTINUATION = json.loads(fixture_path("vision/qwen35/case.json").read_text("utf-8"))["continuation"]
SHORT = {"temperature": 0, "max_tokens": 8}


@pytest.fixture(scope="module")
def server():
    with serving(MODEL, options={"threads": 1}) as server:
        yield server


@pytest.fixture(scope="module")
def expected():
    with seeing_engine() as engine:
        return engine.chat(asking(DRAWING), **SHORT)


def test_openai_chat(server):
    assert server.chat(messages=conversation("qwen35"), **SHORT).choices[0].message.content == CONTINUATION


def test_openai_responses(server, expected):
    image = {"type": "input_image", "image_url": data_url(DRAWING.read_bytes()), "detail": "auto"}
    turn = {"role": "user", "content": [image, {"type": "input_text", "text": "What is this?"}]}
    response = server.client.responses.create(model="model", input=[turn], temperature=0, max_output_tokens=16)
    assert response.output_text.startswith(expected.text)
    assert response.usage.input_tokens == expected.usage.prompt_tokens


def test_anthropic(server, expected):
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ENCODED}}
    messages = [{"role": "user", "content": [image, {"type": "text", "text": "What is this?"}]}]
    message = server.anthropic.messages.create(
        model="model", messages=messages, max_tokens=8, extra_body={"temperature": 0}
    )
    assert message.content[0].text == expected.text
    counted = server.anthropic.messages.count_tokens(model="model", messages=messages)
    assert counted.input_tokens == expected.usage.prompt_tokens


def test_ollama(server, expected):
    options = {"temperature": 0, "num_predict": 8}
    messages = [ollama.Message(role="user", content="What is this?", images=[ollama.Image(value=DRAWING)])]
    assert server.ollama.chat("model", messages, options=options).message.content == expected.text
    assert server.ollama.generate("model", "What is this?", images=[DRAWING], options=options).response == expected.text
    assert "vision" in server.ollama.show("model").capabilities


@pytest.mark.parametrize(
    "part", [{"type": "image", "image": str(DRAWING)}, {"type": "image_url", "image_url": {"url": str(DRAWING)}}]
)
def test_a_request_cannot_name_a_file(server, part):
    with pytest.raises(openai.BadRequestError):
        server.chat(messages=[{"role": "user", "content": [part]}])


def test_run_and_chat(expected, monkeypatch):
    flags = ("--temperature", 0, "--max-tokens", 8)
    assert invoke("run", MODEL, "What is this?", "--image", DRAWING, *flags).stdout.strip() == expected.text
    monkeypatch.setattr(chat_command, "_read_lines", lambda history: [f"/image {DRAWING}", "What is this?"])
    assert expected.text in invoke("chat", MODEL, *flags).stdout


def test_batch(tmp_path):
    body = {"messages": conversation("qwen35"), **SHORT}
    line = {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": body}
    (tmp_path / "in.jsonl").write_text(json.dumps(line))
    invoke("batch", MODEL, tmp_path / "in.jsonl", "-o", tmp_path / "out.jsonl")
    answer = json.loads((tmp_path / "out.jsonl").read_text("utf-8"))["response"]["body"]
    assert answer["choices"][0]["message"]["content"] == CONTINUATION
