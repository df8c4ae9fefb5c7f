"""A request that is malformed, or asks for what cannot be done, gets a 4xx that names its field."""

import copy

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ovenbird.server import limits
from tests.server.serving import HELLO, WEATHER, events

CHAT, COMPLETIONS, RESPONSES, EMBEDDINGS = "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/embeddings"
GOOD = {
    CHAT: {"messages": HELLO, "max_tokens": 1},
    COMPLETIONS: {"prompt": "a", "max_tokens": 1},
    RESPONSES: {"input": "a", "max_output_tokens": 1},
    EMBEDDINGS: {"input": "a"},
    "/tokenize": {"content": "a"},
    "/detokenize": {"tokens": [5]},
}
TOOLS = [{"type": "function", "function": WEATHER}]
IMAGE = {"type": "image_url", "image_url": {"url": "cat.png"}}


def schema_format(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}}


@pytest.mark.parametrize(
    ("path", "fields", "param", "cause"),
    [
        (CHAT, {"messages": None}, "messages", "required"),
        (CHAT, {"messages": []}, "messages", "at least 1"),
        (CHAT, {"messages": HELLO * (limits.MESSAGES + 1)}, "messages", "at most 10000"),
        (CHAT, {"messages": [{"role": "robot", "content": "a"}]}, "messages[0].role", "'user'"),
        (CHAT, {"messages": [*HELLO, {"role": "user"}]}, "messages[1]", "needs content"),
        (CHAT, {"messages": [{"role": "user", "content": 5}]}, "messages[0].content", "string"),
        (CHAT, {"messages": [{"role": "user", "content": [IMAGE]}]}, "messages[0].content[0].image_url.url", "data:"),
        (
            CHAT,
            {"messages": [{"role": "user", "content": [{"type": "hologram"}]}]},
            "messages[0].content[0].type",
            "'text'",
        ),
        (CHAT, {"messages": [{"role": "user", "content": "z" * 3000}]}, "messages", "context holds"),
        (CHAT, {"messages": [{"role": "user", "content": "z" * 200_000}]}, "messages", "200,000 characters"),
        (CHAT, {"temperature": "hot"}, "temperature", "number"),
        (CHAT, {"temperature": -1}, "temperature", "from 0"),
        (CHAT, {"max_tokens": 1.5}, "max_tokens", "whole number"),
        (CHAT, {"max_completion_tokens": 1 << 70}, "max_completion_tokens", ""),
        (CHAT, {"n": limits.CHOICES + 1}, "n", "64"),
        (CHAT, {"stop": ["a"] * 257}, "stop", "256"),
        (CHAT, {"logit_bias": {"word": 1}}, "logit_bias", "token ids"),
        (CHAT, {"logit_bias": {"99999": 1}}, "logit_bias", "vocabulary"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs", "logprobs"),
        (CHAT, {"modalities": ["text", "audio"]}, "modalities", "cannot honour"),
        (CHAT, {"web_search_options": {}}, "web_search_options", "cannot honour"),
        (CHAT, {"mirostat": 2}, "mirostat", "cannot honour"),
        (CHAT, {"repetition_penalty": 0}, "repetition_penalty", "a number from"),
        (CHAT, {"keep_alive": "soon"}, "keep_alive", "duration"),
        (CHAT, {"guided_regex": "("}, "guided_regex", ""),
        (CHAT, {"n": 40, "max_tokens": 400, "logprobs": True, "top_logprobs": 20}, "logprobs", "250,000"),
        (CHAT, {"lora": "adapter.gguf"}, "lora", "cannot honour"),
        (CHAT, {"tools": [{"type": "web_search"}]}, "tools[0].type", "'function'"),
        (CHAT, {"tools": TOOLS * 2}, "tools", "two functions"),
        (CHAT, {"tool_choice": "required"}, "tool_choice", "no tools"),
        (CHAT, {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "x"}}}, "tool_choice", "'x'"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "response_format", "needs the field"),
        (CHAT, schema_format({"$ref": "other.json"}), "response_format", "other.json"),
        (CHAT, schema_format({"title": "z" * limits.SCHEMA_BYTES}), "response_format.json_schema.schema", "262,144"),
        (CHAT, {"regex": "("}, "regex", ""),
        (COMPLETIONS, {"prompt": []}, "prompt", "at least 1"),
        (COMPLETIONS, {"prompt": [[5], []]}, "prompt", "empty"),
        (COMPLETIONS, {"prompt": [99999]}, "prompt", "99"),
        (COMPLETIONS, {"prompt": ["a"] * 33, "n": 2}, "prompt", "64"),
        (COMPLETIONS, {"prompt": ["a", "z" * 3000]}, "prompt", "context holds"),
        (COMPLETIONS, {"suffix": "end"}, "suffix", "fill-in-the-middle"),
        (COMPLETIONS, {"best_of": 2}, "best_of", "cannot honour"),
        (RESPONSES, {"previous_response_id": "resp_1"}, "previous_response_id", "not found"),
        (RESPONSES, {"background": True}, "background", "cannot honour"),
        (RESPONSES, {"tools": [{"type": "function"}]}, "tools[0].name", "required"),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "a"}]}, "input[0].id", "not found"),
        (RESPONSES, {"input": [{"type": "computer_call", "id": "a"}]}, "input[0].type", "'function_call'"),
        (
            RESPONSES,
            {"input": [{"type": "function_call", "call_id": "c", "name": "f"}]},
            "input[0].arguments",
            "required",
        ),
        (RESPONSES, {"text": {"format": {"type": "json_schema", "schema": {"not": {}}}}}, "text", "not"),
        (EMBEDDINGS, {"input": ["a", ""]}, "input", "text 1 is empty"),
        (EMBEDDINGS, {"input": ["a"] * 20 + ["z" * 3000]}, "input", "text 20"),
        (EMBEDDINGS, {"input": ["a"] * 2049}, "input", "2,048"),
        (EMBEDDINGS, {"input": "z" * 200_000}, "input", "200,000 characters"),
        (EMBEDDINGS, {"dimensions": 9999}, "dimensions", "from 1 to"),
        ("/tokenize", {"content": 1}, "content", "string"),
        ("/detokenize", {"tokens": [99999]}, "tokens", "99"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_field_and_cause_are_named(server, path, fields, param, cause):
    for streaming in [{}, {"stream": True}] if path in (CHAT, COMPLETIONS, RESPONSES) else [{}]:
        response = server.http.post(path, json=GOOD[path] | fields | streaming)
        error = response.json()["error"]
        assert (response.status_code, error["type"], error["param"]) == (400, "invalid_request_error", param)
        assert error["message"].startswith(f"{param}: ")
        assert cause in error["message"]
    assert server.is_idle()


def test_an_overflow_has_openais_code(server):
    response = server.http.post(COMPLETIONS, json={"prompt": "z" * 3000})
    assert response.json()["error"]["code"] == "context_length_exceeded"


@pytest.mark.parametrize(
    "body", [b"", b"{", b"[]", b"\xff", b'{"prompt": "\\ud83d"}', b'{"prompt": "a", "top_p": NaN}', b"[" * 100_000]
)
def test_a_body_that_is_not_a_json_object(server, body):
    response = server.http.post(COMPLETIONS, content=body)
    assert response.status_code == 400
    assert "JSON" in response.json()["error"]["message"]


@pytest.mark.parametrize(("path", "status"), [("/v1/files", 404), (CHAT, 405), ("/page/%2e%2e/app.py", 404)])
def test_wrong_routes_have_openais_error_body(server, path, status):
    response = server.http.get(path)
    assert (response.status_code, response.json()["error"]["type"]) == (status, "invalid_request_error")


@pytest.mark.parametrize("path", [CHAT, RESPONSES])
def test_a_failure_of_the_engine_is_reported_without_its_detail(server, engine, monkeypatch, caplog, path):
    def fail(*arguments):
        raise RuntimeError("private detail")

    monkeypatch.setattr(engine._runner.driver.program, "run", fail)
    whole, streamed = (server.http.post(path, json=GOOD[path] | {"stream": stream}) for stream in (False, True))
    last = events(streamed)[-1]
    assert (whole.status_code, whole.json()["error"]["type"]) == (500, "server_error")
    assert last.get("response", last)["error"]["message"] == whole.json()["error"]["message"]
    assert "private detail" in caplog.text
    assert "private detail" not in whole.text + streamed.text


CALL = {"id": "c", "type": "function", "function": {"name": "weather", "arguments": "{}"}}
RICH = {
    CHAT: {
        "messages": [
            {"role": "assistant", "tool_calls": [CALL]},
            {"role": "tool", "tool_call_id": "c", "content": "a"},
        ],
        "tools": TOOLS,
        "tool_choice": "required",
        "logit_bias": {"5": 1},
        "chat_template_kwargs": {"messages": 1},
        "seed": 1,
    },
    COMPLETIONS: {"prompt": [[5], [6]], "echo": True, "stop": ["a"], "grammar": 'root ::= "a"', "top_k": 1},
    RESPONSES: {
        "input": [{"role": "user", "content": [{"type": "input_text", "text": "a"}]}],
        "text": {"format": {"type": "json_schema", "schema": WEATHER["parameters"]}},
    },
    EMBEDDINGS: {"input": [[5]], "encoding_format": "base64"},
}
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=4), inner, max_size=2),
    max_leaves=4,
)


def slots(node):
    keys = node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ()
    return [slot for key in keys for slot in [(node, key), *slots(node[key])]]


@settings(max_examples=200)
@given(st.sampled_from(sorted(RICH)), st.data())
def test_no_damaged_request_is_a_server_error(server, path, data):
    body = copy.deepcopy(RICH[path])
    places = slots(body)
    node, key = places[data.draw(st.integers(0, len(places) - 1))]
    node[key] = data.draw(JSON)
    assert server.http.post(path, json=GOOD[path] | body).status_code in (200, 400)
