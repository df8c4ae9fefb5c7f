import json

import pydantic
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from tests.server.serving import HELLO, TWO_CALLS, WEATHER

TOOLS = [{"type": "function", "function": WEATHER}, {"type": "function", "function": {"name": "clock"}}]


def streamed(server, **fields):
    """The completion that the official client puts together from a stream."""
    state = ChatCompletionStreamState()
    for chunk in server.chat(stream=True, **fields):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot


def whole(server, **fields):
    return server.chat(**fields)


both_ways = pytest.mark.parametrize("ask", [whole, streamed])


@both_ways
@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0},
        {"temperature": 1.5, "top_p": 0.9, "seed": 7},
        {"temperature": 0, "presence_penalty": 1.5, "frequency_penalty": 1, "logit_bias": {"70": 9}},
    ],
)
def test_a_reply_is_the_engines(server, engine, ask, settings):
    expected = engine.chat(HELLO, max_tokens=8, **settings)
    choice = ask(server, **settings).choices[0]
    assert (choice.message.role, choice.message.content) == ("assistant", expected.text)
    assert choice.finish_reason == expected.finish_reason == "length"


def test_sampling_beyond_openais_fields(server, engine):
    settings = {"top_k": 3, "min_p": 0.1, "repeat_penalty": 1.5, "regex": "[a-z]+", "seed": -5}
    assert (
        server.chat(extra_body=settings).choices[0].message.content == engine.chat(HELLO, max_tokens=8, **settings).text
    )


def test_content_parts_and_the_developer_role(server, engine):
    parts = [{"type": "text", "text": "Hel"}, {"type": "text", "text": "lo"}]
    answer = server.chat(
        messages=[{"role": "developer", "content": "Hush"}, {"role": "user", "content": parts}], seed=1
    )
    expected = engine.chat(
        [{"role": "system", "content": "Hush"}, {"role": "user", "content": "Hel\nlo"}], max_tokens=8, seed=1
    )
    assert answer.choices[0].message.content == expected.text


@both_ways
def test_each_of_n_choices_has_its_own_seed(server, engine, ask):
    answer = ask(server, n=3, seed=5, stream_options={"include_usage": True})
    expected = [engine.chat(HELLO, max_tokens=8, seed=seed) for seed in (5, 6, 7)]
    assert [choice.message.content for choice in answer.choices] == [reply.text for reply in expected]
    assert answer.usage.prompt_tokens == expected[0].usage.prompt_tokens
    assert answer.usage.completion_tokens == sum(len(reply.tokens) for reply in expected)


def test_usage_counts_cached_tokens(server):
    messages = [{"role": "user", "content": "Nobody has asked this before. " * 4}]
    fields = {"messages": messages, "max_tokens": None, "max_completion_tokens": 3, "temperature": 0}
    first, second = (server.chat(**fields).usage for _ in range(2))
    assert (first.completion_tokens, first.total_tokens) == (3, first.prompt_tokens + 3)
    assert first.prompt_tokens_details.cached_tokens < 20
    assert second.prompt_tokens_details.cached_tokens == second.prompt_tokens - 1


@pytest.mark.parametrize("include_usage", [False, True])
def test_the_shape_of_a_stream(server, include_usage):
    body = {"messages": HELLO, "max_tokens": 4, "stream": True, "stream_options": {"include_usage": include_usage}}
    response = server.http.post("/v1/chat/completions", json=body | {"ignore_eos": True})
    *events, done, nothing = response.text.split("\n\n")
    chunks = [json.loads(event.removeprefix("data: ")) for event in events]
    assert response.headers["content-type"].startswith("text/event-stream")
    assert (done, nothing) == ("data: [DONE]", "")
    assert len({chunk["id"] for chunk in chunks}) == 1
    if include_usage:
        last = chunks.pop()
        assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 4)
    assert [chunk.get("usage", "absent") for chunk in chunks] == [None if include_usage else "absent"] * len(chunks)
    assert [chunk["choices"][0]["finish_reason"] for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"]


@both_ways
def test_logprobs_are_the_engines(server, engine, ask):
    expected = engine.chat(HELLO, max_tokens=8, temperature=0, logprobs=2).logprobs
    entries = ask(server, temperature=0, logprobs=True, top_logprobs=2).choices[0].logprobs.content
    assert [bytes(entry.bytes) for entry in entries] == [one.bytes for one in expected]
    assert [entry.logprob for entry in entries] == pytest.approx([one.logprob for one in expected], abs=1e-3)
    assert [[top.token for top in entry.top_logprobs] for entry in entries] == [
        [other.text for other in one.alternatives] for one in expected
    ]


@both_ways
def test_logprobs_spell_the_content_without_the_end_token(server, script, ask):
    script("tea ☕")
    choice = ask(server, logprobs=True, max_tokens=50).choices[0]
    assert (
        b"".join(bytes(entry.bytes) for entry in choice.logprobs.content).decode() == choice.message.content == "tea ☕"
    )


@both_ways
def test_a_stop_string(server, script, ask):
    script("one, two, three")
    choice = ask(server, stop=["o, t"], max_tokens=50).choices[0]
    assert (choice.message.content, choice.finish_reason) == ("one, tw", "stop")


@both_ways
def test_two_tool_calls(server, script, ask):
    script(f"Checking.\n{TWO_CALLS}")
    choice = ask(server, tools=TOOLS, max_tokens=300).choices[0]
    calls = choice.message.tool_calls
    assert (choice.message.content.strip(), choice.finish_reason) == ("Checking.", "tool_calls")
    assert [(call.function.name, json.loads(call.function.arguments)) for call in calls] == [
        ("weather", {"city": "Oslo"}),
        ("weather", {"city": "Lima"}),
    ]
    assert calls[0].id != calls[1].id

    results = [{"role": "tool", "tool_call_id": call.id, "content": "rain"} for call in calls]
    script("Wet.")
    follow_up = server.chat(messages=[*HELLO, choice.message.model_dump(), *results], tools=TOOLS)
    assert follow_up.choices[0].message.content == "Wet."


def test_streamed_calls_are_numbered_and_introduced_once(server, script):
    script(TWO_CALLS)
    deltas = [chunk.choices[0].delta for chunk in server.chat(tools=TOOLS, max_tokens=300, stream=True)]
    pieces = [piece for delta in deltas for piece in delta.tool_calls or ()]
    assert [(piece.index, piece.type, piece.function.name) for piece in pieces if piece.id] == [
        (0, "function", "weather"),
        (1, "function", "weather"),
    ]
    assert len(pieces) > 4
    assert not any(delta.content for delta in deltas)


@pytest.mark.parametrize(
    "tool_choice",
    [
        {"type": "function", "function": {"name": "weather"}},
        {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": TOOLS[:1]}},
    ],
)
def test_a_demanded_call_is_made(server, tool_choice):
    answer = server.chat(tools=TOOLS, tool_choice=tool_choice, parallel_tool_calls=False, max_tokens=300, seed=0)
    (call,) = answer.choices[0].message.tool_calls
    assert answer.choices[0].message.content is None
    assert (call.function.name, json.loads(call.function.arguments)["city"]) in {
        ("weather", "Oslo"),
        ("weather", "Lima"),
    }


def test_tool_choice_none_makes_no_call(server, script):
    script(TWO_CALLS)
    assert server.chat(tools=TOOLS, tool_choice="none", max_tokens=300).choices[0].message.tool_calls is None


@both_ways
def test_reasoning_is_kept_apart(server, script, ask):
    script("<think>Hmm, well.</think>Yes.")
    answer = ask(server, max_tokens=50, stream_options={"include_usage": True})
    assert (answer.choices[0].message.reasoning_content, answer.choices[0].message.content) == ("Hmm, well.", "Yes.")
    assert 0 < answer.usage.completion_tokens_details.reasoning_tokens < answer.usage.completion_tokens


def test_the_clients_parse_helper(server):
    class Verdict(pydantic.BaseModel):
        guilty: bool

    answer = server.client.chat.completions.parse(model="model", messages=HELLO, response_format=Verdict, seed=0)
    assert isinstance(answer.choices[0].message.parsed, Verdict)


def test_a_whole_number_may_have_a_point(server):
    assert server.chat(max_tokens=3.0, temperature=0.0).usage.completion_tokens == 3


def test_json_object_begins_an_object(server):
    assert server.chat(response_format={"type": "json_object"}).choices[0].message.content.lstrip().startswith("{")


def test_fields_that_cannot_change_the_answer_are_accepted(server):
    harmless = {"user": "u", "store": False, "metadata": {"a": "b"}, "service_tier": "auto", "prompt_cache_key": "k"}
    neutral = {"modalities": ["text"], "audio": None, "tools": [], "stop": None, "n": None, "verbosity": "medium"}
    assert server.chat(seed=1, **harmless, **neutral).choices == server.chat(seed=1).choices
