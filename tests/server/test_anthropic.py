"""The official `anthropic` client, which checks every answer against its types."""

import anthropic
import pydantic
import pytest

from ovenbird.server.anthropic.messages import MessagesRequest
from tests.server.dialects import messages_in
from tests.server.serving import HELLO, TWO_CALLS, WEATHER, in_thread

TOOLS = [{"name": "weather", "input_schema": WEATHER["parameters"]}]
ASKING = {"model": "model", "messages": HELLO, "max_tokens": 8}
GREEDY = {"extra_body": {"temperature": 0}}


def whole(server, **fields):
    return server.anthropic.messages.create(**ASKING | fields)


def streamed(server, **fields):
    """The message that the client puts together, once it is clear that the events came in their order."""
    with server.anthropic.messages.stream(**ASKING | fields) as stream:
        kinds = [event.type for event in stream if event.type.startswith(("message_", "content_block_s"))]
        message = stream.get_final_message()
    blocks = ["content_block_start", "content_block_stop"] * len(message.content)
    assert kinds == ["message_start", *blocks, "message_delta", "message_stop"]
    return message


both_ways = pytest.mark.parametrize("ask", [whole, streamed])


def prompt_tokens(usage):
    return usage.input_tokens + usage.cache_read_input_tokens + usage.cache_creation_input_tokens


@both_ways
def test_a_message_is_the_engines(server, engine, ask):
    message = ask(server, system=[{"type": "text", "text": "Hush"}], **GREEDY)
    expected = engine.chat([{"role": "system", "content": "Hush"}, *HELLO], max_tokens=8, temperature=0)
    assert [(block.type, block.text) for block in message.content] == [("text", expected.text)]
    assert (message.stop_reason, message.usage.output_tokens) == ("max_tokens", 8)
    assert prompt_tokens(message.usage) == expected.usage.prompt_tokens


@both_ways
@pytest.mark.parametrize(
    ("stops", "text", "reason", "sequence"),
    [([], "one, two", "end_turn", None), (["zz", ", t"], "one", "stop_sequence", ", t")],
)
def test_why_it_stopped(server, script, ask, stops, text, reason, sequence):
    script("one, two")
    message = ask(server, max_tokens=50, stop_sequences=stops)
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == (text, reason, sequence)


def test_a_reply_that_fills_the_context(server):
    long = [{"role": "user", "content": "z" * 2020}]
    message = whole(server, messages=long, max_tokens=100, extra_body={"ignore_eos": True})
    assert message.stop_reason == "model_context_window_exceeded"


@both_ways
def test_thinking_text_and_two_calls_go_out_and_come_back(server, script, ask):
    script(f"<think>Hmm.</think>Checking.{TWO_CALLS}")
    message = ask(server, tools=TOOLS, max_tokens=300, thinking={"type": "enabled", "budget_tokens": 100})
    thinking, text, *calls = message.content
    assert (thinking.thinking, text.text, message.stop_reason) == ("Hmm.", "Checking.", "tool_use")
    assert [(call.name, call.input) for call in calls] == [("weather", {"city": city}) for city in ("Oslo", "Lima")]

    results = [{"type": "tool_result", "tool_use_id": call.id, "content": "rain"} for call in calls]
    turns = [
        *HELLO,
        {"role": "assistant", "content": [block.model_dump() for block in message.content]},
        {"role": "user", "content": [*results, {"type": "text", "text": "So?"}]},
    ]
    _, reply, *tools, last = messages_in(MessagesRequest, messages=turns)
    assert (reply["reasoning_content"], reply["content"], last["content"]) == ("Hmm.", "Checking.", "So?")
    assert [call["id"] for call in reply["tool_calls"]] == [tool["tool_call_id"] for tool in tools]
    script("Wet.")
    assert (
        ask(server, messages=[*HELLO, {"role": "assistant", "content": message.content}, turns[2]], tools=TOOLS)
        .content[0]
        .text
        == "Wet."
    )


@both_ways
@pytest.mark.parametrize("choice", [{"type": "any"}, {"type": "tool", "name": "weather"}])
def test_a_demanded_call_is_made(server, ask, choice):
    tools = [*TOOLS, {"type": "web_search_20250305", "name": "web_search"}]
    choice = choice | {"disable_parallel_tool_use": True}
    (call,) = ask(server, tools=tools, tool_choice=choice, max_tokens=300, **GREEDY).content
    assert (call.name, call.input["city"]) in {("weather", "Oslo"), ("weather", "Lima")}


class Verdict(pydantic.BaseModel):
    guilty: bool


def test_a_schema(server):
    fields = {"max_tokens": 200, "output_format": Verdict, **GREEDY}
    parsed = server.anthropic.messages.parse(**ASKING | fields).parsed_output
    assert isinstance(parsed, Verdict)
    assert streamed(server, **fields).parsed_output == parsed


@both_ways
def test_a_last_assistant_turn_is_continued(server, engine, ask):
    messages = [*HELLO, {"role": "assistant", "content": "Well"}]
    expected = engine.chat(messages, max_tokens=8, temperature=0, continue_final_message=True)
    assert expected.usage.prompt_tokens != engine.chat(messages, max_tokens=0).usage.prompt_tokens
    message = ask(server, messages=messages, **GREEDY)
    assert (message.content[0].text, prompt_tokens(message.usage)) == (expected.text, expected.usage.prompt_tokens)


def test_count_tokens_is_what_a_message_takes(server):
    asking = {"model": "model", "messages": HELLO, "system": "Hush", "tools": TOOLS}
    assert server.anthropic.messages.count_tokens(**asking).input_tokens == prompt_tokens(whole(server, **asking).usage)


def test_count_tokens_counts_past_the_context(server):
    long = [{"role": "user", "content": "z" * 3000}]
    assert server.anthropic.messages.count_tokens(model="model", messages=long).input_tokens > 3000


@pytest.mark.parametrize(
    ("fields", "options", "budget"),
    [
        ({}, {"enable_thinking": False}, None),
        ({"thinking": {"type": "disabled"}}, {"enable_thinking": False}, None),
        ({"thinking": {"type": "enabled", "budget_tokens": 9}}, {"enable_thinking": True}, 9),
        (
            {"thinking": {"type": "adaptive"}, "output_config": {"effort": "low"}},
            {"enable_thinking": True, "reasoning_effort": "low"},
            None,
        ),
    ],
)
def test_a_model_thinks_only_when_asked_to(fields, options, budget):
    settings = MessagesRequest.parse({"messages": HELLO} | fields).settings({})
    assert (settings["template_options"], settings.get("reasoning_budget")) == (options, budget)


def test_images_and_documents_become_parts():
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
    document = {"type": "document", "title": "Notes", "source": {"type": "text", "data": "Bees"}}
    (message,) = messages_in(MessagesRequest, messages=[{"role": "user", "content": [image, document]}])
    assert message["content"] == [
        {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}},
        {"type": "text", "text": "Notes"},
        {"type": "text", "text": "Bees"},
    ]


def saying(*blocks):
    return {"messages": [{"role": "user", "content": list(blocks)}]}


@both_ways
@pytest.mark.parametrize(
    ("fields", "status", "kind", "cause"),
    [
        ({"model": "owner/other"}, 404, "not_found_error", "not served"),
        ({"messages": []}, 400, "invalid_request_error", "messages: "),
        ({"tools": [{"name": "f"}]}, 400, "invalid_request_error", "tools[0].input_schema"),
        ({"tool_choice": {"type": "tool", "name": "f"}}, 400, "invalid_request_error", "tool_choice: 'f'"),
        (saying({"type": "text", "text": "z" * 3000}), 400, "invalid_request_error", "prompt is too long"),
        (saying({"type": "image", "source": {"type": "url", "url": "cat.png"}}), 400, "invalid_request_error", "data:"),
    ],
)
def test_errors(server, ask, fields, status, kind, cause):
    with pytest.raises(anthropic.APIStatusError) as refusal:
        ask(server, **fields)
    body = refusal.value.body
    assert (refusal.value.status_code, body["type"], body["error"]["type"]) == (status, "error", kind)
    assert cause in body["error"]["message"]


def test_a_failure_in_a_stream_is_an_error_event(server, engine):
    everything = dict.fromkeys(map(str, range(engine.vocabulary_size)), False)
    with pytest.raises(anthropic.APIStatusError, match="forbids every token"):
        streamed(server, extra_body={"logit_bias": [[int(token), bias] for token, bias in everything.items()]})


def test_the_key_has_a_header_of_its_own(catalog):
    with in_thread(catalog, api_key="secret") as server:
        with pytest.raises(anthropic.AuthenticationError) as refusal:
            whole(server)
        assert refusal.value.body["error"]["type"] == "authentication_error"
        assert server.anthropic.with_options(api_key="secret").messages.create(**ASKING).usage.output_tokens


def test_models(server):
    (model,) = server.anthropic.models.list()
    assert (model.id, model.max_input_tokens) == ("model", 2048)
    assert server.anthropic.models.retrieve("model") == model
