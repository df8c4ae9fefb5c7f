import json
import re
from dataclasses import replace

import jsonschema
import numpy as np
import pytest

from ovenbird import OptionError
from ovenbird.chat.constraints import ConstraintCompiler
from ovenbird.chat.formats.known import THINK
from ovenbird.chat.formats.reply_format import PLAIN, ReplyFormat
from ovenbird.chat.reply.reader import ReplyReader
from tests.vocabulary.toys import TOY, WEATHER, toy_vocabulary

SIZE = len(TOY) + 5  # models have spare rows
COMPILER = ConstraintCompiler(TOY, SIZE)
THINKING = ReplyFormat(reasoning=THINK, reasoning_expected=True)
NESTED = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "trips": {"type": "array", "items": {"$ref": "#/$defs/trip"}}},
    "required": ["name", "trips"],
    "additionalProperties": False,
    "$defs": WEATHER["$defs"] | {"trip": WEATHER | {"additionalProperties": False}},
}


def sample(layout, seed, **settings):
    """The reply of a model that writes at random, and now and then tries to close what is open."""
    constraint, reader = COMPILER.compile(layout, **settings), ReplyReader(TOY, layout)
    draw, wanted = np.random.default_rng(seed), []
    for _ in range(2000):
        if not wanted and draw.random() < 0.2:
            closer = draw.choice(['"', "}", "]", "</think>", "\n</parameter>", "<|im_end|>"])
            wanted = TOY.encode(str(closer), parse_special=True)
        logits = draw.random(SIZE, np.float32)
        logits[TOY.eos] += 0.2
        logits[wanted[:1]], wanted = 2, wanted[1:]
        constraint.mask(logits)
        constraint.accept(token := int(logits.argmax()))
        if token not in TOY.end_ids:
            reader.push(token)
        if constraint.done:
            reader.finish()
            return reader
    pytest.fail("the reply never ended")


def allows(layout, text, compiler=COMPILER, vocabulary=TOY, **settings):
    """Whether a model that wants to write this, and then stop, is left to do so."""
    constraint, rest = compiler.compile(layout, **settings), text.encode() + b"<|im_end|>"
    while constraint and rest:
        constraint.mask(logits := np.zeros(SIZE, np.float32))
        pieces = {vocabulary.token_bytes(token): token for token in np.flatnonzero(logits == 0).tolist()}
        fitting = [
            piece
            for piece in pieces
            if rest.startswith(piece) and (len(rest) - len(piece) in (0, *range(10, len(rest))))
        ]
        if not fitting:
            return False
        piece = max(fitting, key=len)
        constraint.accept(pieces[piece])
        rest = rest[len(piece) :]
    return True


@pytest.mark.parametrize("layout", [PLAIN, THINKING, replace(THINKING, reasoning_open=True)], ids=range(3))
def test_every_sample_fits_the_schema(layout):
    for seed in range(20):
        jsonschema.validate(json.loads(sample(layout, seed, json_schema=NESTED).text), NESTED)


@pytest.mark.parametrize(
    "settings",
    [
        {"regex": r"(yes|no)/\d{2,4}"},
        {"regex": r"^(yes|no)/\d{2,4}$"},
        {"grammar": '\ufeff# comment\r\nroot ::= word-1 "/" [0-9]{2,4}\r\nword-1 ::= "yes" | "no"'},
        {"grammar": 'start: ("yes" | "no") "/" DIGITS\nDIGITS: /[0-9]{2,4}/'},
    ],
)
def test_regex_gbnf_and_lark(settings):
    texts = {sample(THINKING, seed, **settings).text for seed in range(10)}
    assert len(texts) > 5
    assert all(re.fullmatch(r"(yes|no)/[0-9]{2,4}", text) for text in texts)


def test_reasoning_is_free_and_the_answer_is_not():
    schema = {"type": "integer"}
    assert allows(THINKING, "<think>any {thing}</think>\n\n7", json_schema=schema)
    assert allows(THINKING, "7", json_schema=schema)
    assert allows(replace(THINKING, reasoning_open=True), "any</think>7", json_schema=schema)
    assert not allows(THINKING, "<think>a</think>seven", json_schema=schema)
    assert not allows(THINKING, "<think>no answer", json_schema=schema)
    assert not allows(replace(THINKING, reasoning_expected=False), "<think>a</think>7", json_schema=schema)


def test_json_may_be_indented_but_not_padded_for_ever():
    assert allows(PLAIN, json.dumps({"a": [1, {"b": "é\n"}]}, indent=4, ensure_ascii=False), json_schema={})
    assert not allows(PLAIN, "{" + " " * 200 + "}", json_schema={})
    assert not allows(PLAIN, "{" + "\n" * 200 + "}", json_schema={})


def test_forced_text_that_the_tokenizer_would_change():
    vocabulary = toy_vocabulary(**{"normalizer.nfc": True})
    assert allows(PLAIN, "cafe\u0301!", ConstraintCompiler(vocabulary, SIZE), vocabulary, regex="cafe\u0301!")


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("layout", "settings", "cause"),
    [
        (PLAIN, {"json_schema": {"type": "strin"}}, "json_schema .*type"),
        (PLAIN, {"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "json_schema .*minimum"),
        (PLAIN, {"json_schema": {"type": "string", "pattern": "("}}, "json_schema .*(pattern|regex)"),
        (PLAIN, {"json_schema": {"$ref": "#/$defs/absent"}}, "json_schema .*absent"),
        (PLAIN, {"json_schema": "{"}, "json_schema is not valid JSON"),
        (PLAIN, {"json_schema": nested(120)}, "json_schema is nested more than 100"),
        (PLAIN, {"regex": "(?<=a)b"}, "regex cannot be enforced"),
        (PLAIN, {"regex": "a" * (1 << 21)}, "the limit is 1,048,576"),
        (PLAIN, {"regex": "\ud800"}, "regex"),
        (PLAIN, {"grammar": "root ::= ("}, "grammar is not valid GBNF"),
        (PLAIN, {"grammar": "start: absent"}, "grammar cannot be enforced.*absent"),
        (PLAIN, {"grammar": "start: " + "(" * 100_000}, "grammar cannot be enforced"),
        (PLAIN, {"regex": "a", "json_schema": {}}, "cannot be used together"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_enforced_is_named(layout, settings, cause):
    with pytest.raises(OptionError, match=cause):
        COMPILER.compile(layout, **settings)


def test_nothing_to_enforce():
    assert COMPILER.compile(THINKING) is None


def test_a_token_that_does_not_fit():
    with pytest.raises(OptionError, match="cannot go on under regex"):
        COMPILER.compile(PLAIN, regex="a+").accept(ord("b"))
