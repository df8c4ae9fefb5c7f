import json
import re

import pydantic
import pytest

from ovenbird.server.openai import ResponseRequest
from tests.server.dialects import messages_in
from tests.server.serving import HELLO, TWO_CALLS, WEATHER

TOOLS = [{"type": "function", **WEATHER}]


def whole(server, **fields):
    return server.client.responses.create(**{"model": "model", "input": "Hello"} | fields)


def streamed(server, **fields):
    """The last event's response, once it is clear that the events before it build the same."""
    with server.client.responses.stream(**{"model": "model", "input": "Hello"} | fields) as stream:
        events = list(stream)
    response = events[-1].response
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (events[0].type, events[-1].type) == ("response.created", f"response.{response.status}")
    for index, item in enumerate(response.output):
        own = [event for event in events if getattr(event, "output_index", None) == index]
        assert (own[0].type, own[-1].type) == ("response.output_item.added", "response.output_item.done")
        text = getattr(item, "arguments", None) or getattr(item, "input", None) or item.content[0].text
        assert "".join(getattr(event, "delta", "") for event in own) == text
    return response


both_ways = pytest.mark.parametrize("ask", [whole, streamed])


@both_ways
def test_a_response_is_the_engines(server, engine, ask):
    response = ask(server, instructions="Hush", max_output_tokens=8, temperature=0, metadata={"a": "b"})
    expected = engine.chat([{"role": "system", "content": "Hush"}, *HELLO], max_tokens=8, temperature=0)
    assert response.output_text == expected.text
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (response.usage.input_tokens, response.usage.output_tokens) == (expected.usage.prompt_tokens, 8)
    assert (response.instructions, response.metadata) == ("Hush", {"a": "b"})


@both_ways
def test_reasoning_text_and_two_calls_are_four_items(server, script, ask):
    script(f"<think>Hmm.</think>Checking.{TWO_CALLS}")
    response = ask(server, tools=TOOLS)
    reasoning, _, *calls = response.output
    assert (response.status, reasoning.content[0].text, response.output_text) == ("completed", "Hmm.", "Checking.")
    assert [json.loads(call.arguments)["city"] for call in calls] == ["Oslo", "Lima"]
    assert calls[0].call_id != calls[1].call_id


def test_output_items_go_back_in_as_one_turn(server, script):
    script(f"<think>Hmm.</think>Checking.{TWO_CALLS}")
    output = whole(server, tools=TOOLS).output
    results = [{"type": "function_call_output", "call_id": call.call_id, "output": "rain"} for call in output[2:]]
    items = [*HELLO, *(item.model_dump() for item in output), *results]

    _, reply, *tools = messages_in(ResponseRequest, input=items)
    assert (reply["reasoning_content"], reply["content"]) == ("Hmm.", "Checking.")
    assert [call["id"] for call in reply["tool_calls"]] == [tool["tool_call_id"] for tool in tools]
    script("Wet.")
    assert whole(server, input=items, tools=TOOLS).output_text == "Wet."


@both_ways
def test_a_named_call(server, ask):
    (call,) = ask(server, tools=TOOLS, tool_choice={"type": "function", "name": "weather"}, temperature=0).output
    assert json.loads(call.arguments)["city"] in ("Oslo", "Lima")


@both_ways
def test_logprobs(server, script, ask):
    script("tea ☕")
    part = ask(server, include=["message.output_text.logprobs"], top_logprobs=2).output[0].content[0]
    assert b"".join(bytes(entry.bytes) for entry in part.logprobs).decode() == "tea ☕"
    assert {len(entry.top_logprobs) for entry in part.logprobs} == {2}


@both_ways
def test_an_empty_reply_is_still_a_message(server, script, ask):
    script("")
    assert [(item.type, item.content[0].text) for item in ask(server).output] == [("message", "")]


def test_the_clients_parse_helper(server):
    class Verdict(pydantic.BaseModel):
        guilty: bool

    response = server.client.responses.parse(model="model", input="Hello", text_format=Verdict, temperature=0)
    assert isinstance(response.output_parsed, Verdict)


def test_truncation_drops_the_oldest_turns(server):
    old = [{"role": "user", "content": "z" * 3000}, {"role": "assistant", "content": "So?"}]
    assert whole(server, input=[*old, *HELLO], truncation="auto", max_output_tokens=1).usage.input_tokens < 100


def calling(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


@both_ways
@pytest.mark.parametrize(("syntax", "definition"), [("lark", 'start: "ls " /[ab]{3}/'), ("regex", "ls [ab]{3}")])
def test_a_custom_tools_input_follows_its_grammar(server, script, ask, syntax, definition):
    tools = [
        {"type": "custom", "name": "sh", "format": {"type": "grammar", "syntax": syntax, "definition": definition}}
    ]
    script(calling("sh", input="rm -rf"))
    call = ask(server, tools=tools, max_output_tokens=200, parallel_tool_calls=False, extra_body={"seed": 1}).output[0]
    assert (call.type, call.name) == ("custom_tool_call", "sh")
    assert re.fullmatch("ls [ab]{3}", call.input)


def test_a_grammar_that_cannot_be_enforced_is_refused(server):
    tools = [
        {"type": "custom", "name": "sh", "format": {"type": "grammar", "syntax": "lark", "definition": "start: ("}}
    ]
    refusal = server.http.post("/v1/responses", json={"input": "Hello", "tools": tools})
    assert (refusal.status_code, refusal.json()["error"]["param"]) == (400, "tools")


def test_a_call_that_the_engine_withdraws_is_no_output(server, script):
    script(calling("weather", city="Atlantis"))
    with server.client.responses.stream(model="model", input="Hello", tools=TOOLS) as stream:
        done = [event.item for event in stream if event.type == "response.output_item.done"]
        response = stream.get_final_response()
    assert {(call.status, call.arguments) for call in done if call.type != "message"} == {("incomplete", "")}
    assert {item.type for item in response.output} == {"message"}
    assert response.output_text == calling("weather", city="Atlantis")
