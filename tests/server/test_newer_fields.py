"""Requests that refer to earlier responses, change their tools on the way, or call custom tools in a chat."""

import openai
import pytest

from ovenbird.server import limits
from ovenbird.server.anthropic.messages import MessagesRequest
from tests.server.dialects import messages_in
from tests.server.serving import HELLO, TWO_CALLS, WEATHER, events

GREEDY = {"model": "model", "temperature": 0, "max_output_tokens": 16}
AGAIN = {"role": "user", "content": "And?"}


def test_an_earlier_response_or_its_items_stand_for_themselves(server, script):
    create = server.client.responses.create
    tools = [{"type": "function", **WEATHER}]
    script(f"<think>Hmm.</think>Checking.{TWO_CALLS}")
    first = create(model="model", input="Hello", instructions="For this turn only.", tools=tools)
    results = [{"type": "function_call_output", "call_id": call.call_id, "output": "rain"} for call in first.output[2:]]
    references = [{"type": "item_reference", "id": first.output[0].id}, *({"id": item.id} for item in first.output[1:])]
    spelled_out = create(input=[*HELLO, *first.output, *results], **GREEDY)
    referring = create(input=[*HELLO, *references, *results], **GREEDY)
    with server.client.responses.stream(input=results, previous_response_id=first.id, **GREEDY) as stream:
        chained = stream.get_final_response()
    length = spelled_out.usage.input_tokens
    for answer in (referring, chained):
        assert (answer.usage.input_tokens, answer.usage.input_tokens_details.cached_tokens) == (length, length - 1)
    third = create(input=[AGAIN], previous_response_id=chained.id, **GREEDY)
    whole = create(input=[*HELLO, *first.output, *results, *spelled_out.output, AGAIN], **GREEDY)
    assert third.usage.input_tokens == whole.usage.input_tokens


def test_responses_are_kept_within_bounds_and_for_their_own_user(server, monkeypatch):
    def ask(**fields):
        return server.client.responses.create(**{"model": "model", "input": "Hi", "max_output_tokens": 1} | fields)

    def is_kept(response, **fields):
        try:
            return bool(ask(previous_response_id=response.id, store=False, **fields))
        except openai.BadRequestError as error:
            assert error.code == "previous_response_not_found"
            return False

    mine = ask(user="me")
    assert [is_kept(mine, user="me"), is_kept(mine, user="you"), is_kept(ask(store=False))] == [True, False, False]
    monkeypatch.setattr(limits, "KEPT_RESPONSE_BYTES", 3000)
    oldest, used = ask(), ask()
    assert is_kept(oldest)
    newest = ask()
    assert list(map(is_kept, (oldest, used, newest))) == [True, False, True]
    monkeypatch.setattr(limits, "BODY_BYTES", 5000)
    with pytest.raises(openai.BadRequestError, match="with what it refers to"):
        ask(input=[{"id": newest.output[0].id}] * 20)


def test_a_configuration_update_changes_the_tools_and_the_format(server):
    def tool(name):
        return {"type": "function", "name": name, "parameters": WEATHER["parameters"]}

    def called(*updates):
        items = [{"type": "configuration_update", "tools": update} for update in updates]
        body = {
            "input": [*HELLO, *items],
            "tools": [tool("a")],
            "tool_choice": "required",
            "parallel_tool_calls": False,
        }
        return server.http.post("/v1/responses", json=body | {"seed": 0}).json()["output"][-1]["name"]

    first = {"type": "function", "name": "a"}
    assert called({"add": [{"definition": tool("b")}], "remove": [first]}) == "b"
    assert called({"replace": [{"definition": tool("c")}]}) == "c"
    assert called({"replace": []}, {"add": [{"reference": first}]}) == "a"
    answer = {"type": "json_schema", "name": "n", "schema": {"const": True}}
    update = {"type": "configuration_update", "text": {"format": answer}, "reasoning": {"effort": "none"}}
    response = server.client.responses.create(model="model", input=[update, *HELLO], reasoning={"effort": "high"})
    assert (response.output_text.strip(), response.reasoning.effort) == ("true", "none")


def test_a_chat_calls_custom_tools(server, script):
    grammar = {"type": "grammar", "grammar": {"syntax": "regex", "definition": 'say "[ab]"'}}
    tools = [
        {"type": "custom", "custom": {"name": "shell", "format": grammar}},
        {"type": "function", "function": WEATHER},
    ]
    said = '<tool_call>\n{"name": "shell", "arguments": {"input": "say \\"b\\""}}\n</tool_call>' + TWO_CALLS
    script(said)
    message = server.chat(tools=tools, max_tokens=None).choices[0].message
    custom, function, _ = message.tool_calls
    assert (custom.type, custom.custom.input, function.function.name) == ("custom", 'say "b"', "weather")
    script(said)
    chunks = events(server.http.post("/v1/chat/completions", json={"messages": HELLO, "tools": tools, "stream": True}))
    deltas = [call for chunk in chunks for call in chunk["choices"][0]["delta"].get("tool_calls", ())]
    assert (deltas[0]["custom"], deltas[1]["index"]) == ({"name": "shell", "input": 'say "b"'}, 1)
    results = [{"role": "tool", "tool_call_id": call.id, "content": "done"} for call in message.tool_calls]
    choice = {"type": "custom", "custom": {"name": "shell"}}
    forced = server.chat(messages=[*HELLO, message, *results], tools=tools, tool_choice=choice, max_tokens=None, seed=0)
    assert forced.choices[0].message.tool_calls[0].custom.input in ('say "a"', 'say "b"')


def test_anthropics_tools_come_and_go_and_a_fetched_page_is_read(server):
    def tool(name):
        return {"name": name, "input_schema": WEATHER["parameters"]}

    changes = [
        {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": tool("b")}},
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "a"}},
    ]
    turns = [*HELLO, {"role": "system", "content": changes}]
    choice = {"type": "any", "disable_parallel_tool_use": True}
    body = {"messages": turns, "tools": [tool("a")], "tool_choice": choice, "seed": 0}
    assert server.http.post("/v1/messages", json=body).json()["content"][-1]["name"] == "b"
    assert messages_in(MessagesRequest, messages=turns) == HELLO

    document = {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "Clay nests."}}
    page = {"type": "web_fetch_result", "url": "https://birds.example", "content": document}
    failure = {"type": "web_fetch_tool_result_error", "error_code": "too_many_requests"}
    blocks = [{"type": "web_fetch_tool_result", "tool_use_id": "a", "content": content} for content in (page, failure)]
    turns = [*HELLO, {"role": "assistant", "content": blocks}, AGAIN]
    assert server.http.post("/v1/messages", json={"messages": turns, "max_tokens": 1}).status_code == 200
    read = str(messages_in(MessagesRequest, messages=turns)[1])
    assert "Clay nests." in read and "too_many_requests" in read


@pytest.mark.parametrize(
    ("path", "body"),
    [("/completion", {"prompt": "Hi"}), ("/v1/completions", {"prompt": "Hi"}), ("/v1/responses", {"input": "Hi"})],
)
def test_return_progress(server, path, body):
    answer = events(server.http.post(path, json=body | {"stream": True, "return_progress": True, "max_tokens": 2}))
    last = [event["prompt_progress"] for event in answer if "prompt_progress" in event][-1]
    assert last["processed"] == last["total"] > 0


def test_repeat_last_n(server, engine):
    def said(**options):
        body = {"prompt": [favourite] + [5] * 70, "n_predict": 1, "temperature": 0, "return_tokens": True}
        return server.http.post("/completion", json=body | options).json()["tokens"]

    favourite = next(
        token for token in range(engine.vocabulary_size) if engine.logits([token] + [5] * 70)[-1].argmax() == token != 5
    )
    chosen = [said(repeat_penalty=1000, repeat_last_n=window) == [favourite] for window in (0, 64, 70, 71, -1)]
    assert chosen == [True, True, True, False, False]
