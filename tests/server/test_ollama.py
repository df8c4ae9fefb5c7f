"""The official `ollama` client."""

import json
import math

import numpy as np
import ollama
import pydantic
import pytest

from ovenbird.server.config import parse_duration
from ovenbird.server.ollama.chat import OllamaChatRequest
from tests.server.dialects import messages_in
from tests.server.serving import HELLO, TEMPLATE, TWO_CALLS, WEATHER

TOOLS = [{"type": "function", "function": WEATHER}]
GREEDY = {"temperature": 0, "num_predict": 8}


def whole(server, **fields):
    return server.ollama.chat(**{"model": "model", "messages": HELLO} | fields)


def streamed(server, **fields):
    """The last part, with the message that all the parts make."""
    parts = list(whole(server, stream=True, **fields))
    assert [part.done for part in parts] == [False] * (len(parts) - 1) + [True]
    last = parts[-1]
    last.logprobs = [entry for part in parts for entry in part.logprobs or ()]
    last.message = ollama.Message(
        role=last.message.role,
        content="".join(part.message.content for part in parts),
        thinking="".join(part.message.thinking or "" for part in parts),
        tool_calls=[call for part in parts for call in part.message.tool_calls or ()],
    )
    return last


both_ways = pytest.mark.parametrize("ask", [whole, streamed])


@both_ways
def test_a_reply_is_the_engines(server, engine, ask):
    settings = {"temperature": 1.2, "top_k": 20, "repeat_penalty": 1.3, "seed": 3}
    answer = ask(server, options={**settings, "num_predict": 8, "num_ctx": 512, "mirostat": 0})
    expected = engine.chat(HELLO, max_tokens=8, **settings)
    assert (answer.message.role, answer.message.content, answer.done_reason) == ("assistant", expected.text, "length")
    assert (answer.prompt_eval_count, answer.eval_count) == (expected.usage.prompt_tokens, 8)
    assert answer.total_duration > answer.prompt_eval_duration + answer.eval_duration > 0


def test_it_streams_lines_unless_told_not_to(server):
    response = server.http.post("/api/chat", json={"model": "model:latest", "messages": HELLO, "options": GREEDY})
    lines = [json.loads(line) for line in response.text.splitlines()]
    assert response.headers["content-type"] == "application/x-ndjson"
    assert len(lines) > 2
    assert {line["model"] for line in lines} == {"model:latest"}


@both_ways
def test_thinking_text_and_two_calls_go_out_and_come_back(server, script, ask):
    script(f"<think>Hmm.</think>Checking.{TWO_CALLS}")
    answer = ask(server, tools=TOOLS, think=True)
    message = answer.message
    assert (message.thinking, message.content, answer.done_reason) == ("Hmm.", "Checking.", "stop")
    assert [call.function.arguments for call in message.tool_calls] == [{"city": "Oslo"}, {"city": "Lima"}]
    script("Wet.")
    results = [{"role": "tool", "tool_name": "weather", "content": "rain"}] * 2
    assert ask(server, messages=[*HELLO, message, *results], tools=TOOLS).message.content == "Wet."


def test_results_are_paired_with_calls_by_name_and_order():
    calls = [{"function": {"name": name, "arguments": {}}} for name in ("a", "b", "a")]
    results = [{"role": "tool", "content": "", "tool_name": name} for name in ("b", "a", None)]
    reply, *tools = messages_in(OllamaChatRequest, messages=[{"role": "assistant", "tool_calls": calls}, *results])
    assert [tool["tool_call_id"] for tool in tools] == [reply["tool_calls"][index]["id"] for index in (1, 0, 2)]
    assert [tool["name"] for tool in tools] == ["b", "a", "a"]


@both_ways
def test_a_call_that_is_cut_short_is_left_out(server, engine, script, ask):
    script(TWO_CALLS)
    answer = ask(server, tools=TOOLS, options={"num_predict": len(engine.tokenizer.encode(TWO_CALLS)) - 20})
    assert (len(answer.message.tool_calls), answer.done_reason) == (1, "length")


@both_ways
def test_formats(server, ask):
    class Verdict(pydantic.BaseModel):
        guilty: bool

    Verdict.model_validate_json(ask(server, format=Verdict.model_json_schema(), options={"seed": 0}).message.content)
    assert ask(server, format="json", options=GREEDY).message.content.lstrip().startswith("{")


@both_ways
def test_logprobs(server, engine, ask):
    expected = engine.chat(HELLO, max_tokens=8, temperature=0, logprobs=2).logprobs
    entries = ask(server, options=GREEDY, logprobs=True, top_logprobs=2).logprobs
    assert [entry.logprob for entry in entries] == pytest.approx([one.logprob for one in expected], abs=1e-3)
    assert {len(entry.top_logprobs) for entry in entries} == {2}


def test_images_go_before_the_text():
    (message,) = messages_in(OllamaChatRequest, messages=[{"role": "user", "content": "What?", "images": ["AAAA"]}])
    assert message["content"] == [
        {"type": "image_url", "image_url": {"url": "data:image/*;base64,AAAA"}},
        {"type": "text", "text": "What?"},
    ]


def test_generate_uses_the_template_unless_it_is_raw(server, engine):
    answer = server.ollama.generate("model", "Hello", system="Hush", options=GREEDY)
    pieces = server.ollama.generate("model", "Hello", system="Hush", options=GREEDY, stream=True)
    expected = engine.chat([{"role": "system", "content": "Hush"}, *HELLO], max_tokens=8, temperature=0)
    assert answer.response == "".join(piece.response for piece in pieces) == expected.text
    rendered = "system: Hush\nuser: Hello\nassistant:"
    completion = server.client.completions.create(model="model", prompt=rendered, max_tokens=8, temperature=0)
    assert server.ollama.generate("model", rendered, raw=True, options=GREEDY).response == completion.choices[0].text


def test_generate_goes_on_from_its_context(server):
    first = server.ollama.generate("model", "Hello", options=GREEDY)
    second = server.ollama.generate("model", "And?", context=first.context, options=GREEDY)
    assert len(first.context) == first.prompt_eval_count + first.eval_count
    assert second.context[: len(first.context)] == first.context


def test_embeddings_are_the_engines(server, engine):
    answer = server.ollama.embed("model", ["one", "two"])
    np.testing.assert_allclose(answer.embeddings, engine.embed(["one", "two"]), atol=1e-4)
    assert answer.prompt_eval_count == 2 * len(engine.embedding_tokens("one"))
    assert server.ollama.embed("model", "one").embeddings == [server.ollama.embeddings("model", "one").embedding]


def test_embed_truncates_unless_told_not_to(server):
    assert server.ollama.embed("model", "z" * 3000).prompt_eval_count == 2048
    with pytest.raises(ollama.ResponseError, match="context holds"):
        server.ollama.embed("model", "z" * 3000, truncate=False)


def test_descriptions(server, engine):
    (listed,) = server.ollama.list().models
    (running,) = server.ollama.ps().models
    shown = server.ollama.show("model")
    assert (listed.model, listed.details.family, listed.details.quantization_level) == ("model", "llama", "F16")
    assert (running.digest, running.context_length) == (listed.digest, 2048)
    assert running.size == engine.stats().memory_bytes
    assert (shown.template, shown.capabilities) == (TEMPLATE, ["completion", "tools"])
    assert shown.modelinfo["llama.context_length"] == 2048
    assert server.http.head("/").status_code == server.http.get("/api/version").status_code == 200


@both_ways
@pytest.mark.parametrize(
    ("fields", "status", "cause"),
    [
        ({"model": "owner/other"}, 404, "model: 'owner/other' is not served"),
        ({"options": {"temperature": -1}}, 400, "options.temperature: it must be"),
        ({"options": {"mirostat": 2}}, 400, "options.mirostat: "),
        ({"options": {"regex": "("}}, 400, "options.regex: "),
        ({"format": {"$ref": "other.json"}}, 400, "format: "),
        ({"keep_alive": "a while"}, 400, "keep_alive: "),
        ({"messages": [{"role": "user", "content": "z" * 3000}]}, 400, "messages: "),
    ],
)
def test_errors(server, ask, fields, status, cause):
    with pytest.raises(ollama.ResponseError) as refusal:
        ask(server, **fields)
    assert refusal.value.status_code == status
    assert refusal.value.error.startswith(cause)


def test_a_failure_in_a_stream_is_an_error_line(server, engine):
    with pytest.raises(ollama.ResponseError, match="forbids every token"):
        streamed(server, options={"logit_bias": [[token, False] for token in range(engine.vocabulary_size)]})


@pytest.mark.parametrize(
    ("value", "seconds"),
    [(0, 0), (1.5, 1.5), ("30", 30), ("10m", 600), ("1h30m", 5400), ("250ms", 0.25), (-1, math.inf), ("-1m", math.inf)],
)
def test_durations(value, seconds):
    assert parse_duration(value) == seconds


def test_a_salt_among_the_options_keeps_prompts_apart(server):
    def cached(salt):
        options = {"cache_salt": salt, "num_predict": 1}
        body = {"prompt": "A secret. " * 20, "stream": False, "options": options}
        return server.http.post("/api/generate", json=body).json()["prompt_eval_cached_count"]

    assert [cached(salt) > 0 for salt in ("mine", "mine", "yours")] == [False, True, False]
