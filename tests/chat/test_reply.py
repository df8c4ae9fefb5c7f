import json
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ovenbird.chat.formats import known
from ovenbird.chat.formats.known import THINK
from ovenbird.chat.formats.reply_format import PLAIN, ReplyFormat
from ovenbird.chat.formats.writing import write_calls
from ovenbird.chat.reply.parser import ReplyParser
from ovenbird.chat.reply.reader import ReplyReader
from ovenbird.chat.tools import Toolset
from ovenbird.results import ToolCall
from tests.chat.styles import model
from tests.vocabulary.toys import TOOLS, TOY

HERMES = (known.HERMES,)
LLAMA3 = known.LLAMA3.calls
MISTRAL = known.MISTRAL.calls
MISTRAL_LIST = (replace(known.GRANITE3, opener="[TOOL_CALLS]["),)
QWEN35, GEMMA, PYTHON = (model(style).format().calls for style in ("tagged", "gemma", "python"))
SYNTAXES = [HERMES, QWEN35, LLAMA3, MISTRAL, MISTRAL_LIST, GEMMA, PYTHON]
THINKING = ReplyFormat(reasoning=THINK)
OSLO, NOW = ("weather", {"city": 'O"s}\nlo <b>', "days": 3}), ("now", {})
ARGUMENTS = json.dumps(OSLO[1])


def calling(syntax, **settings):
    return replace(THINKING, calls=syntax, toolset=Toolset.parse(TOOLS, **settings))


def joined(deltas):
    """What a client puts together from the stream."""
    calls = []
    for piece in (piece for delta in deltas for piece in delta.tool_calls):
        if piece.id:
            assert piece.index == len(calls)
            calls.append(ToolCall(piece.id, piece.name, ""))
        calls[piece.index] = replace(calls[piece.index], arguments=calls[piece.index].arguments + piece.arguments)
    return "".join(delta.text for delta in deltas), "".join(delta.reasoning for delta in deltas), tuple(calls)


def parse(layout, pieces):
    parser = ReplyParser(layout)
    result = joined([*map(parser.push, pieces), parser.finish()])
    assert set(parser.tool_calls) <= set(result[2])  # the others were withdrawn
    return (*result[:2], parser.tool_calls)


def read(tokens, *arguments, **keywords):
    reader, deltas = ReplyReader(TOY, *arguments, **keywords), []
    for token in tokens:
        if not reader.stopped:
            deltas.append(reader.push(token))
    deltas.append(reader.finish())
    assert "".join(delta.text for delta in deltas) == reader.text
    return reader


WEATHER_JSON = f'{{"name": "weather", "arguments": {ARGUMENTS}'
WEATHER_TAGS = '<parameter=city>\nO"s}\nlo <b>\n</parameter>\n<parameter=days>\n3\n</parameter>\n'
NOW_TAGS = "<tool_call>\n<function=now>\n</function>\n</tool_call>"
CASES = [
    (HERMES, f'So.\n<tool_call>\n{WEATHER_JSON}}}\n</tool_call>\n<tool_call>{{"name": "now"}}\n', "So.", [OSLO, NOW]),
    (HERMES, f'<tool_call>{{"arguments": {ARGUMENTS}, "name": "weather"}}</tool_call>\nDone', "Done", [OSLO]),
    (HERMES, '<tool_call>{"name": "now", "arguments": "{}"}', "", [NOW]),
    (HERMES, '<tool_call>{"name": "now", "arguments": {}\n</tool_call>', "", [NOW]),
    (
        HERMES,
        '<tool_call>{"name": "now", "arguments": {"a": }}',
        '<tool_call>{"name": "now", "arguments": {"a": }}',
        [],
    ),
    (HERMES, "Write <tool_call> and {then} <tool_ ", "Write <tool_call> and {then} <tool_ ", []),
    (HERMES, '<tool_call>{"name": 5}</tool_call>', '<tool_call>{"name": 5}</tool_call>', []),
    (QWEN35, f"<tool_call>\n<function=weather>\n{WEATHER_TAGS}</function>\n</tool_call>\n{NOW_TAGS}", "", [OSLO, NOW]),
    (QWEN35, f"So.\n\n{NOW_TAGS}", "So.", [NOW]),
    (
        LLAMA3,
        f'{{"name": "weather", "parameters": {ARGUMENTS}}}; {{"name": "now", "parameters": {{}}}}',
        "",
        [OSLO, NOW],
    ),
    (LLAMA3, '<|python_tag|>{"type": "function", "name": "now", "parameters": {}}', "", [NOW]),
    (LLAMA3, ' {"name": "Ada", "parameters": {}}', ' {"name": "Ada", "parameters": {}}', []),
    (MISTRAL_LIST, f'[TOOL_CALLS] [{WEATHER_JSON}, "id": "abcdefghi"}}, {{"name": "now"}}]', "", [OSLO, NOW]),
    (MISTRAL, f"So.[TOOL_CALLS]weather[CALL_ID]a1[ARGS]{ARGUMENTS}[TOOL_CALLS]now[ARGS]{{}}", "So.", [OSLO, NOW]),
]


@pytest.mark.parametrize(("syntax", "reply", "text", "calls"), CASES, ids=range(len(CASES)))
def test_calls(syntax, reply, text, calls):
    reply = "<think>\nPerhaps <tool_call>?\n</think>\n\n" + reply
    whole = parse(calling(syntax), [reply])
    assert parse(calling(syntax), reply) == whole
    assert whole[:2] == (text, "Perhaps <tool_call>?")
    assert [(call.name, json.loads(call.arguments)) for call in whole[2]] == calls
    assert len({call.id for call in whole[2]}) == len(calls)


@pytest.mark.parametrize("arguments", ['{"a": "\\ud800"}', '"\\ud800"', '{"a": NaN}', '{"a": 1e999}'])
def test_arguments_that_cannot_be_sent_as_json_stay_text(arguments):
    reply = f'<tool_call>{{"arguments": {arguments}, "name": "now"}}</tool_call>'
    assert parse(calling(HERMES), [reply]) == (reply, "", ())


def test_without_parallel_calls_there_is_one():
    assert len(parse(calling(LLAMA3, parallel_tool_calls=False), [write_calls(LLAMA3[0], [NOW]) * 2])[2]) == 1


@pytest.mark.parametrize(
    ("layout", "reply", "expected"),
    [
        (THINKING, "\n<think> a\nb </think>\n\n c ", (" c ", "a\nb")),
        (THINKING, "<think>cut sh", ("", "cut sh")),
        (THINKING, " a <think>b</think>", (" a <think>b</think>", "")),
        (THINKING, "<thin", ("<thin", "")),
        (replace(THINKING, reasoning_open=True), "a</think>b", ("b", "a")),
        (replace(THINKING, leading_space=True), "  a", (" a", "")),
        (PLAIN, "<think>a</think>", ("<think>a</think>", "")),
    ],
)
def test_reasoning(layout, reply, expected):
    assert parse(layout, [reply])[:2] == parse(layout, reply)[:2] == expected


FRAGMENTS = [
    *'{}[]",:\\ \n<a1', *THINK, '"name"', '"arguments"', '"now"', "[ARGS]", "</tool_call>", "</function>",
    *("<function=weather>", "<parameter=city>", "<parameter=days>", "</parameter>", '{"name": "now", "arguments": {'),
    *(part for syntax in SYNTAXES for part in (syntax[-1].opener, write_calls(syntax[0], [OSLO]))),
]  # fmt: skip
REPLIES = st.lists(st.sampled_from(FRAGMENTS), max_size=14).map("".join)


@settings(max_examples=500)
@given(st.sampled_from(SYNTAXES), REPLIES, st.integers(1, 7))
def test_any_text_parses_alike_under_any_split(syntax, reply, step):
    whole = parse(calling(syntax), [reply])
    assert parse(calling(syntax), [reply[at : at + step] for at in range(0, len(reply), step)]) == whole
    if not whole[2] and "<think>" not in reply:
        assert whole[0] == reply


def test_characters_spread_over_tokens():
    reader = ReplyReader(TOY)
    assert [reader.push(byte).text for byte in "한🦙".encode()] == ["", "", "한", "", "", "", "🦙"]
    assert [reader.push(byte).text for byte in b"\xffa\xf0"] == ["\ufffd", "a", ""]
    assert reader.finish().text == ""


def test_control_tokens_give_no_text_but_can_be_stops_or_markup():
    tokens = TOY.encode("a<s>b<|user|>c", parse_special=True)
    assert (read(tokens).text, read(tokens, stop=["<|user|>"]).text) == ("abc", "ab")
    assert (
        read(TOY.encode(write_calls(MISTRAL[0], [NOW]), parse_special=True), calling(MISTRAL)).tool_calls[0].name
        == "now"
    )


def test_a_stop_that_starts_inside_a_token():
    assert read(TOY.encode("hello there"), stop=["lo th"]).text == "hel"
    assert read(TOY.encode("hello t"), stop=["lo th"]).text == "hello t"


def test_call_ids_follow_the_prompt():
    tokens = TOY.encode(write_calls(known.HERMES, [NOW]))
    ids = [read(tokens, calling(HERMES), prompt=prompt).tool_calls[0].id for prompt in ([1], [1], [2])]
    assert ids[0] == ids[1] != ids[2]


def test_a_reply_read_in_two_goes_equals_one():
    tokens = TOY.encode("<think>a </b 🦙</think>\n\n<t é EN \n" + write_calls(known.HERMES, [OSLO]))
    whole = read(tokens, calling(HERMES), ["END"])
    assert whole.reasoning_tokens == tokens.index(TOY.find("</think>")) + 1
    for cut in [*range(tokens.index(TOY.find("<tool_call>")) - 1), *range(len(tokens) - 20, len(tokens))]:
        first = read(tokens[:cut], calling(HERMES), ["END"])
        second = read(tokens[cut:], calling(HERMES), ["END"], earlier=tokens[:cut])
        assert (first.text + second.text, first.reasoning + second.reasoning) == (whole.text, whole.reasoning)
        assert second.tool_calls == whole.tool_calls
