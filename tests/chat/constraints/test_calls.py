"""The grammar of calls allows what the model's template writes, and nothing that would be a malformed call."""

import json

import jsonschema
import numpy as np
import pytest

from ovenbird import OptionError
from ovenbird.chat.reply.reader import ReplyReader
from tests.chat.styles import END, NO_TEXT_BESIDE_CALLS, ONE_CALL, STYLES, decoded, model
from tests.vocabulary.toys import TOOLS, WEATHER

every_style = pytest.mark.parametrize("style", STYLES)

OSLO = ("weather", {"city": "Oslo", "days": 3})
NOW = ("now", {})
STRICT = [TOOLS[0]["function"] | {"strict": True}]
CLOSERS = ['"', "'", "}", "]", ")", "</think>", "<|/mind|>", "<channel|>", "<|end|>", '<|"|>', END]
CLOSERS += ["\n</parameter>", "</v>", "</arg>"]


def sample(speaker, format, seed):
    """The reply of a model that writes at random, and now and then tries to close what is open."""
    constraint = speaker.compiler.compile(format)
    reader = ReplyReader(speaker.vocabulary, format)
    draw = np.random.default_rng(seed)
    wanted = []
    for _ in range(4000):
        if not wanted and draw.random() < 0.5:
            wanted = speaker.encode(str(draw.choice(CLOSERS)))
        logits = draw.random(len(speaker.vocabulary), np.float32)
        logits[speaker.vocabulary.eos] += 0.5
        if wanted:
            logits[wanted.pop(0)] = 2
        constraint.mask(logits)
        constraint.accept(token := int(logits.argmax()))
        reader.push(token)
        if constraint.done:
            reader.finish(complete=True)
            return reader
    pytest.fail("the reply never ended")


@every_style
@pytest.mark.parametrize("choice", ["required", "weather"])
def test_a_required_call_always_fits_its_tool(style, choice):
    format = model(style).format(choice)
    for seed in range(5):
        reply = sample(model(style), format, seed)
        assert reply.tool_calls
        assert not reply.text
        for name, arguments in decoded(reply):
            assert choice in ("required", name)
            jsonschema.validate(arguments, WEATHER if name == "weather" else {"maxProperties": 0})


@every_style
def test_a_free_model_may_talk_or_call(style):
    speaker = model(style)
    format = speaker.format()
    assert speaker.allows(format, speaker.says("Hello <b> {"))
    assert speaker.allows(format, speaker.says("", [OSLO], reasoning=f"{format.calls[0].opener} or not?"))
    if style not in NO_TEXT_BESIDE_CALLS:
        assert speaker.allows(format, speaker.says("Let me see.", [OSLO]))
    if style != "python":
        assert not speaker.allows(format, speaker.says("", [OSLO]).partition("Oslo")[0])
    if style not in ("python", "llama3", "harmony"):
        assert not speaker.allows(format, speaker.says("", [("tides", {})]))


@every_style
def test_a_strict_tool_is_held_to_its_schema(style):
    speaker = model(style)
    wrong = speaker.says("", [("weather", {"city": "Oslo", "days": 33})])
    assert speaker.allows(speaker.format(), wrong)
    assert not speaker.allows(speaker.format(tools=STRICT), wrong)
    assert speaker.allows(speaker.format(tools=STRICT), speaker.says("", [OSLO]))
    assert speaker.allows(speaker.format(tools=STRICT), speaker.says("Hello"))


@pytest.mark.parametrize("style", [style for style in STYLES if style not in ONE_CALL])
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_parallel_calls(style, choice):
    speaker = model(style)
    two = speaker.says("", [OSLO, NOW], "Hm")
    assert speaker.allows(speaker.format(choice), two)
    assert len(speaker.read(two, speaker.format(choice, parallel=False)).tool_calls) == 1
    if (style, choice) != ("python", "auto"):
        assert not speaker.allows(speaker.format(choice, parallel=False), two)


@every_style
def test_a_required_call_may_be_the_last_after_a_newline(style):
    assert model(style).allows(model(style).format("required"), model(style).says("", [OSLO]) + "\n")


@every_style
def test_with_a_schema_and_tools_the_reply_is_one_or_the_other(style):
    speaker = model(style)
    schema = {"type": "object", "properties": {"name": {"type": "string"}}}
    answer = speaker.says('{"name": "Ada"}', reasoning="Hm")
    assert speaker.allows(speaker.format(), answer, json_schema=schema)
    assert speaker.read(answer).text == '{"name": "Ada"}'
    assert speaker.allows(speaker.format(), speaker.says("", [OSLO], "Hm"), json_schema=schema)
    assert not speaker.allows(speaker.format(), speaker.says("Hello"), json_schema=schema)


@every_style
@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize(
    ("keywords", "value"),
    [
        ({"minLength": 1}, '"São"'),
        ({"maxLength": 9}, " 12\n"),
        ({"pattern": "^[0-9]+$"}, "123"),
        ({"format": "date"}, "2026-01-31"),
        ({"enum": ["null", "São"]}, "null"),
        ({"type": ["string", "integer"], "pattern": "^a"}, "a b"),
    ],
    ids=lambda value: "+".join(value) if isinstance(value, dict) else "",
)
def test_a_string_arrives_as_written_whatever_its_keywords(style, choice, keywords, value):
    speaker = model(style)
    parameters = {"properties": {"text": {"type": "string"} | keywords}, "required": ["text"]}
    format = speaker.format(choice, tools=[{"name": "note", "parameters": parameters}])
    reply = speaker.says("", [("note", {"text": value})])
    assert speaker.allows(format, reply)
    assert decoded(speaker.read(reply, format)) == [("note", {"text": value})]


@pytest.mark.parametrize("style", ["hermes", "mistral", "python", "harmony"])
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_an_escape_in_a_call_is_the_character(style, choice):
    speaker = model(style)
    reply = speaker.says("", [("weather", {"city": "São", "days": 3})]).replace("ã", json.dumps("ã")[1:-1])
    assert speaker.allows(speaker.format(choice), reply)
    assert decoded(speaker.read(reply))[0][1]["city"] == "São"


def test_a_regex_cannot_describe_a_required_call():
    with pytest.raises(OptionError, match="regex cannot be used with"):
        model("hermes").compiler.compile(model("hermes").format("required"), regex="a")
