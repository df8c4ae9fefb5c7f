"""Whatever a template writes for a turn comes back as that turn, with no record of its format in the source."""

import json
import random

import pytest

from ovenbird.chat.formats.writing import write_calls
from ovenbird.chat.reply.parser import ReplyParser
from tests.chat.styles import (
    ASK,
    NO_REASONING,
    NO_TEXT_BESIDE_CALLS,
    ONE_CALL,
    STYLES,
    Model,
    arguments,
    calls,
    decoded,
    model,
    template,
    usual,
)  # fmt: skip
from tests.chat.test_reply import joined
from tests.vocabulary.toys import CHATML, TOOLS

every_style = pytest.mark.parametrize("style", STYLES)

OSLO = ("weather", {"city": 'O"s}\nlo <b> \\n é', "code": "007", "days": 3, "flags": [True, False], "note": None})
NOW = ("now", {})
WORDS = [
    "a",
    " ",
    "\n",
    "é",
    "🦙",
    '"',
    "'",
    "\\",
    "<",
    ">",
    "</",
    "[",
    "]",
    "{",
    "}",
    ", ",
    "(",
    ")",
    "=",
    "7",
    "null",
]


def random_turn(style, draw):
    def text():
        return "x" + "".join(draw.choices(WORDS, k=draw.randrange(12))) + "x"

    def call():
        values = {"city": text(), "days": draw.randrange(1, 10), "flags": [True] * draw.randrange(3)}
        values["other"] = {"inner": [text(), 1.5, None]}
        return draw.choice([NOW, ("weather", {key: value for key, value in values.items() if draw.random() < 0.8})])

    made = [call() for _ in range(draw.randrange(2 if style in ONE_CALL else 4))]
    content = text() if not made or (style not in NO_TEXT_BESIDE_CALLS and draw.random() < 0.5) else ""
    return content, made, text() if style not in NO_REASONING and draw.random() < 0.5 else ""


@every_style
def test_random_turns_in_random_pieces_come_back(style):
    draw = random.Random(style)
    speaker = model(style)
    format = speaker.format()
    for _ in range(60):
        content, made, reasoning = random_turn(style, draw)
        reply = speaker.says(content, made, reasoning)
        cuts = sorted(draw.choices(range(len(reply)), k=draw.randrange(len(reply))))
        parser = ReplyParser(format)
        deltas = [parser.push(reply[start:stop]) for start, stop in zip([0, *cuts], [*cuts, None], strict=True)]
        text, thought, streamed = joined([*deltas, parser.finish()])
        assert (text, thought) == (content, reasoning), reply
        assert streamed == parser.tool_calls
        assert decoded(parser) == made, reply


@every_style
def test_a_reply_cut_at_any_token_and_continued_is_the_unbroken_one(style):
    speaker = model(style)
    format = speaker.format()
    tokens = speaker.encode(speaker.says("So <b> é", [("weather", {"city": "é<"})], "Hm </b"))
    unbroken = speaker.read(tokens, format).whole
    for cut in range(len(tokens)):
        first = speaker.read(tokens[:cut], format, complete=False)
        second = speaker.read(tokens[cut:], format, earlier=tokens[:cut])
        assert (second.before, second.whole) == (first.whole, unbroken)
        assert "|" not in first.text


@every_style
def test_the_prompt_is_the_templates_own(style):
    assert "You can call" not in model(style).prompt([ASK], TOOLS)


@every_style
def test_what_is_written_is_read(style):
    format = model(style).format()
    closed = format.reasoning.closer * format.reasoning_open
    for spelling in format.calls:
        assert decoded(model(style).read(closed + write_calls(spelling, [OSLO, NOW]))) == [OSLO, NOW]


@pytest.mark.parametrize("style", [style for style in STYLES if style != "python"])
def test_arguments_arrive_before_the_call_ends(style):
    reply = model(style).says("", [OSLO])
    parser = ReplyParser(model(style).format())
    (piece,) = parser.push(reply[: reply.index("lo <b>")]).tool_calls
    assert (piece.name, piece.arguments[:11]) == ("weather", '{"city": "O')


@every_style
def test_an_unfinished_call_is_a_call_only_if_the_reply_may_go_on(style):
    reply = model(style).says("", [OSLO]).partition("lo <b>")[0]
    assert len(model(style).read(reply, complete=False).tool_calls) == (style != "python")
    ended = model(style).read(reply, complete=True)
    assert not ended.tool_calls
    assert "weather" in ended.text


@every_style
def test_a_call_of_an_unknown_tool_stays_text(style):
    reader = model(style).read(model(style).says("", [("tides", {"city": "Oslo"})]))
    assert not reader.tool_calls
    assert "tides" in reader.text


@every_style
def test_a_call_that_breaks_its_strict_schema_stays_text(style):
    format = model(style).format(tools=[TOOLS[0]["function"] | {"strict": True}])
    assert not model(style).read(model(style).says("", [("weather", {"city": "Oslo"})]), format).tool_calls


@pytest.mark.parametrize("style", ["hermes", "tagged", "gemma", "python"])
@pytest.mark.parametrize("is_closed", [False, True])
def test_a_call_inside_the_reasoning_counts_if_nothing_follows(style, is_closed):
    speaker = model(style)
    opener, closer = speaker.format().reasoning
    reply = f"{opener}\nHm.\n{speaker.says('', [OSLO])}" + f"\n{closer}\n" * is_closed
    reader = speaker.read(reply)
    assert (reader.reasoning, reader.text, decoded(reader)) == ("Hm.", "", [OSLO])
    assert speaker.allows(speaker.format(), reply)
    talk = speaker.read(reply + f"\n{closer}" * (not is_closed) + "No.")
    assert (talk.text, talk.tool_calls) == ("No.", ())
    assert "weather" in talk.reasoning


def test_gemma_4s_own_call():
    reader = model("gemma").read('<|tool_call>call:weather{city:<|"|>Oslo<|"|>}<tool_call|>')
    assert (reader.text, decoded(reader)) == ("", [("weather", {"city": "Oslo"})])


@pytest.mark.parametrize(
    ("written", "city"),
    [
        (r"'it\'s\n\u00e3\ud83e\udd99 C:\d'", "it's\nã🦙 C:\\d"),
        ('"a", ', "a"),
        ("'it's \\n'", "it's \\n"),
        ('"f("x", y=1)\n"', 'f("x", y=1)\n'),
    ],
)
def test_python_strings_with_and_without_escapes(written, city):
    assert decoded(model("python").read(f"<|py|>[weather(city={written})]<|/py|>")) == [("weather", {"city": city})]


@pytest.mark.parametrize(
    ("teaching", "tokens", "reply"),
    [
        ("Reply with <|tool_call|> and a list.", [], '<|tool_call|>[{"name": "now", "arguments": {}}]'),
        ("", ["<|tool_call_start|>", "<|tool_call_end|>"], "<|tool_call_start|>[now()]<|tool_call_end|>"),
    ],
    ids=["granite3", "lfm2"],
)
def test_a_template_that_lists_tools_and_leaves_calls_to_the_model(teaching, tokens, reply):
    speaker = Model(teaching + template("\n{{ m.content }}", "\n"), tokens)
    (call,) = speaker.read(reply).tool_calls
    history = [ASK, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "noon"}]
    prompt = speaker.prompt(history, TOOLS)
    assert reply in prompt
    assert "You can call" not in prompt


@pytest.mark.parametrize(
    "source", [CHATML, usual(calls("{{ c.name }} " + arguments("--{{ v }}--{{ k }}")))], ids=["none", "unreadable"]
)
def test_any_other_template_is_taught_hermes(source):
    speaker = Model(source)
    assert '<tool_call>\n{"name": "TOOL_NAME"' in speaker.prompt([ASK], TOOLS)
    assert json.dumps(TOOLS[0]) not in speaker.prompt([ASK], TOOLS)
    assert decoded(speaker.read('<tool_call>{"name": "now", "arguments": {}}</tool_call>')) == [NOW]


def test_a_templates_source_does_not_decide_its_format():
    decoy = "{# <tool_call> [TOOL_CALLS] <function= <think> #}"
    assert Model(decoy + STYLES["wrapped"]).format().calls == model("wrapped").format().calls
