"""What a schema allows is compared with Python's jsonschema and with pydantic, neither of which judges our replies."""

import datetime
import decimal
import enum
import ipaddress
import json
import pathlib
import random
import re
import uuid
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
from pydantic import BaseModel, Field

from ovenbird import OptionError
from ovenbird.chat.constraints import matcher
from ovenbird.chat.constraints.grammar import Grammar
from ovenbird.chat.constraints.notation import GEMMA, PYTHON
from ovenbird.chat.formats.reply_format import PLAIN
from tests.chat.constraints.writers import COMPILER, accepts, babble

STRING = {"type": "string"}
INTEGER = {"type": "integer"}


class Person(BaseModel):
    name: str
    age: int


class Colour(enum.Enum):
    RED = "red"
    GREEN = "green"


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = Field(ge=1, le=9)


class Dog(BaseModel):
    kind: Literal["dog"]
    friends: list["Dog"] = Field([], max_length=1)


def fits(schema, value, **style):
    return accepts(json.dumps(value, **style), json_schema=schema)


def record(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


@pytest.mark.parametrize(
    ("kind", "example"),
    [
        (Person, {"name": "Ada", "age": 36}),
        (pathlib.Path, "/tmp/a b"),
        (pydantic.SecretStr, "hunter2"),
        (set[Colour], ["green", "red"]),
        (tuple[int, bool], [1, True]),
        (dict[str, int], {"a": 1, "b": 2}),
        (dict[Colour, bool], {"green": True, "red": False}),
        (dict[Annotated[str, Field(pattern="^k[0-9]$")], bool], {"k1": True}),
        (Annotated[Cat | Dog, Field(discriminator="kind")], {"kind": "dog", "friends": [{"kind": "dog"}]}),
        (Person | None, None),
        (datetime.date, "2024-02-29"),
        (datetime.datetime, "2024-12-31T23:59:59.5+01:00"),
        (uuid.UUID, "123e4567-e89b-12d3-a456-426614174000"),
        (pydantic.UUID4, "123e4567-e89b-42d3-a456-426614174000"),
        (ipaddress.IPv4Address, "10.0.0.255"),
        (ipaddress.IPv6Address, "fe80::1"),
        (Annotated[decimal.Decimal, Field(ge=0, le=9)], 1.25),
        (Annotated[float, Field(gt=0, lt=1)], 0.25),
        (Annotated[str, Field(pattern=r"^\p{Lu}\p{Ll}{1,3}$")], "Éva"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_pydantic_writes(kind, example):
    adapter = pydantic.TypeAdapter(kind)
    schema = adapter.json_schema()
    assert fits(schema, example)
    assert fits(schema, example, indent=2, ensure_ascii=False)
    for seed in range(4):
        text = babble(seed, json_schema=schema)
        if "\\p" not in schema.get("pattern", ""):  # which Python's re does not know
            jsonschema.validate(json.loads(text), schema)
        if "Decimal" not in str(kind):  # whose schema leaves a string unbounded
            adapter.validate_json(text)


DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}
EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
SAFE = 9007199254740991


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "object", "propertyNames": STRING, "additionalProperties": INTEGER}, [{"a": 1}], [{"a": "b"}]),
        ({"propertyNames": {"maxLength": 2}}, [{"ab": 1}], [{"abc": 1}]),
        ({"type": "string", "format": "email", "pattern": EMAIL}, ["a.b@c.de"], [".a@c.de", "a..b@c.de"]),
        ({"pattern": r"^(?=.*\d)(?=.*[A-Z]).{3,5}$"}, ["a1B"], ["a1b", "aBc"]),
        ({"pattern": r"^a|(^b$|c$)"}, ["ax", "b", "xc"], ["xa", "bx", "cx"]),
        ({"pattern": r"^[\w-.]+\Z"}, ["a-b.c"], ["a/b", "é"]),
        ({"pattern": r"(?i)^ab{$"}, ["aB{"], ["ac{"]),
        ({"type": "integer", "minimum": -SAFE, "maximum": SAFE}, [-5, SAFE], [1.5, 10**17]),
        ({"type": "number", "minimum": 0, "maximum": 1.7976931348623157e308}, [0, 2.5], [-1]),
        ({"type": "number", "minimum": 0, "exclusiveMinimum": True}, [0.5], [0]),
        ({"type": "array", "maxItems": SAFE, "items": {"type": "string", "maxLength": SAFE}}, [["a"]], [[1]]),
        (DRAFT_7 | {"items": [STRING, {"$ref": "#/items/0"}], "additionalItems": False}, [["a", "b"]], [["a", 1]]),
        (record(a={"anyOf": [{"not": {}}, STRING]}), [{}, {"a": "b"}], [{"a": 1}]),
        (record(a={"type": "string", "nullable": True, "description": None}), [{"a": None}], [{"a": 1}]),
        (record(a={"type": "string", "required": True, "examples": "x"}), [{"a": ""}], [{}]),
        (record(a={"$ref": "#"}), [{"a": {"a": {}}}], [{"a": {"b": 1}}]),
        ({"$ref": "#n", "$defs": {"x": {"$anchor": "n", "type": "null"}}}, [None], [1]),
        ({"$id": "urn:a", "items": {"$ref": "#/$defs/a%20b"}, "$defs": {"a b": INTEGER}}, [[1]], [["a"]]),
        ({"oneOf": [{"type": "string", "maxLength": 2}, {"type": "string", "minLength": 2}]}, ["a", "abc"], [1]),
        (
            record(a=STRING, b=STRING) | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
            [{"a": ""}, {"b": ""}],
            [{}, {"a": "", "b": ""}],
        ),
        ({"type": "string", "not": {"enum": ["no"]}}, ["n", "not"], ["no"]),
        ({"type": "string", "enum": ["a", None, "bb"], "minLength": 2}, ["bb"], ["a", None]),
        ({"enum": [1.0, [1, "a"], {"k": None}]}, [1, [1, "a"], {"k": None}], [2, [1], {}]),
        (record(a=True, b=True, c=True) | {"minProperties": 2, "maxProperties": 2}, [{"a": 1, "c": 1}], [{"b": 1}]),
        ({"minProperties": 1, "maxProperties": 2, "type": "object"}, [{"a": 1}], [{}, dict.fromkeys("abc")]),
        ({"items": {"enum": ["a", "b"]}, "uniqueItems": True, "minItems": 1}, [["b", "a"]], [[], ["a", "a"]]),
        (
            {"items": {"enum": [*range(64)]}, "uniqueItems": True, "maxItems": 3},
            [[], [63, 6, 3]],
            [[6, 1, 6], [*range(4)]],
        ),
        ({"type": "number", "exclusiveMinimum": 0}, [1e-05, 1.5e20], [-1e-05, 0]),
        ({"type": "number", "minimum": -1, "maximum": 1}, [1e-05, -1e-05], [1e20, -1e20]),
        # An object that lists properties, and is silent on others, is closed: over all the parts that describe it.
        (Person.model_json_schema(), [{"name": "", "age": 1}], [{"name": "", "age": 1, "job": ""}]),
        ({"allOf": [record(a=INTEGER), record(b=INTEGER)]}, [{"a": 1, "b": 2}], [{"a": 1, "c": 2}]),
        (record(["b"], a=INTEGER), [{"a": 1, "b": []}], [{"a": 1}]),
        (record(a=INTEGER) | {"additionalProperties": True}, [{"a": 1, "c": 2}], [{"a": ""}]),
        (record(a=INTEGER) | {"if": {}, "then": record(b=INTEGER)}, [{"a": 1, "b": 2}], [{"c": 2}]),
        (record(a=record(), b={"type": "object"}), [{"a": {"x": 1}, "b": {"y": 2}}], [{"c": 1}]),
        (record(), [{}], [{"a": 1}]),
    ],
)
def test_what_zod_and_mcp_servers_write(schema, good, bad):
    assert [value for value in good if not fits(schema, value)] == []
    assert [value for value in bad if fits(schema, value)] == []
    for value in good:
        COMPILER.compile(PLAIN, json_schema=schema).check(json.dumps(value))


@pytest.mark.parametrize(
    "keywords",
    [{}, {"minLength": 7, "maxLength": 7}, {"pattern": "^S[^x]+$"}, {"pattern": r"\p{Ll}o"}, {"format": "path"}],
)
@pytest.mark.parametrize("text", [r'"S\u00e3o\/\ud83d\udc26\n\""', r'"S\u00E3o/🐦\u000a\u0022"', r'"São/🐦\n\""'])
def test_a_string_may_be_written_with_any_escapes(keywords, text):
    value = json.loads(text)
    for schema in (STRING | keywords, {"enum": [value, "Sao"]}, {"const": value}):
        assert accepts(text, json_schema=schema)
    assert accepts(f"{{{text}: 1}}", json_schema={"properties": {value: INTEGER}})


def test_an_escape_is_held_to_the_pattern_too():
    draw = random.Random(0)
    for _ in range(15):
        low = draw.choice([0x20, 0xA0, 0xE000, 0x10000, 0x1F000]) + draw.randrange(2000)
        high = low + draw.randrange(5000)
        schema = {"pattern": rf"^[\u{{{low:x}}}-\u{{{high:x}}}]$"}
        for code in (low - 1, low, draw.randint(low, high), high, high + 1):
            assert fits(schema, chr(code)) == (low <= code <= high)
    assert not accepts(r'"\ud83d"', json_schema=STRING)
    assert accepts(r'"http:\/\/a.b\/?c=1\u0026d"', json_schema={"type": "string", "format": "uri"})


def test_random_patterns_mean_what_they_do_to_python():
    draw = random.Random(1)

    def pattern(depth):
        atoms = ["a", "b", ".", "[^a]", r"\d", *([f"({pattern(depth - 1)})"] * 2 if depth else [])]
        branches = (
            draw.choice(["", "^", "^(?!a)", "^(?=.*1)"] if depth == 2 else [""])
            + "".join(
                draw.choice(atoms) + draw.choice(["", "", "*", "+?", "?", "{2}"]) for _ in range(draw.randrange(3))
            )
            + draw.choice(["", "$"] if depth == 2 else [""])
            for _ in range(draw.randint(1, 2))
        )
        return "|".join(branches)

    for _ in range(40):
        source = pattern(2) + "|^c$"
        for _ in range(8):
            text = "".join(draw.choices("ab1", k=draw.randrange(5)))
            assert fits({"pattern": source}, text) == bool(re.search(source, text)), (source, text)


@pytest.mark.parametrize(
    ("schema", "good", "bad", "keyword"),
    [
        (pydantic.TypeAdapter(set[str]).json_schema(), ["a", "b"], ["a", "a"], "uniqueItems"),
        ({"oneOf": [{"minimum": 0}, {"maximum": 5}]}, 7, 3, "oneOf"),
        ({"type": "integer", "not": {"minimum": 3}}, 2, 3, "not"),
        ({"type": "array", "contains": {"const": 1}}, [2, 1], [2], "contains"),
        ({"type": "integer", "if": {"minimum": 0}, "then": {"multipleOf": 2}}, -1, 1, "multipleOf"),
        ({"pattern": r"^(\w)\1$"}, "aa", "ab", "pattern"),
        (record(a=True, b=True) | {"dependencies": {"a": ["b"]}}, {"b": 1}, {"a": 1}, "dependentRequired"),
    ],
)
def test_what_cannot_be_masked_is_checked_on_the_finished_reply(schema, good, bad, keyword):
    assert fits(schema, good)
    constraint = COMPILER.compile(PLAIN, json_schema=schema)
    constraint.check(json.dumps(good))
    with pytest.raises(OptionError, match=f"does not fit json_schema: '{keyword}' fails"):
        constraint.check(json.dumps(bad))


def test_an_answer_that_a_stop_string_cut_does_not_fit():
    with pytest.raises(OptionError, match="not complete JSON"):
        COMPILER.compile(PLAIN, json_schema={}).check('{"a": ')


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"$ref": "#"}, "leads back to itself"),
        ({"dependentSchemas": {"a": {"$ref": "#"}}}, "leads back to itself"),
        ({"items": {"$dynamicRef": "#a"}}, "dynamicRef is not supported"),
        ({"$ref": "other.json"}, "'other.json' leads to nothing"),
        (record(["a"], a={"$ref": "#"}), "no value fits it"),
        (record(a={"type": "dict"}), r"at \$.properties.a.type"),
        ({"type": "string", "minLength": 3, "maxLength": 2}, "minLength is 3"),
        ({"type": "string", "pattern": "^a$", "minLength": 3}, "no value fits it"),
        (record(**dict.fromkeys(map(str, range(5000)), True)), "5,000 properties, and the limit is 4,096"),
        ({"allOf": [{"anyOf": [{"required": ["a"]}, {"required": ["b"]}]}] * 40}, "more than"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_schema_that_cannot_work_is_refused_at_the_call(schema, cause):
    with pytest.raises(OptionError, match=f"json_schema .*{cause}"):
        COMPILER.compile(PLAIN, json_schema=schema)


@pytest.mark.parametrize("count", [510, 4096])
def test_many_optional_properties(count):
    schema = record(**{f"p{index}": INTEGER for index in range(count)})
    assert fits(schema, {"p0": 1, "p7": 2, f"p{count - 1}": 3})
    assert not fits(schema, {"p0": 1, f"p{count}": 3})


def test_a_schema_is_compiled_once_and_each_reply_has_its_own_state(monkeypatch):
    compiled = []
    compile = matcher.new_matcher
    monkeypatch.setattr(matcher, "new_matcher", lambda *given: compiled.append(given) or compile(*given))
    schema = record(**{f"field{index}": STRING for index in range(450)})
    constraints = [COMPILER.compile(PLAIN, json_schema=schema) for _ in range(64)]
    assert len(compiled) == 1
    for constraint in constraints:
        constraint.accept(ord("{"))
        constraint.accept(ord("}"))
        assert constraint.done


@pytest.mark.parametrize(
    ("options", "good", "bad"),
    [
        ({"notation": PYTHON}, '{"s": "a", "o": {"k": [True, None]}}', '{"o": {"k": true}}'),
        ({"notation": GEMMA}, '{s:<|"|>a "b"\n<|"|>,o:{k:[true,<|"|><|"|>]}}', '{s:<|"|>b<|"|>}'),
        ({"notation": GEMMA}, "{}", '{s:<|"|>a<|"|>a<|"|>}'),
        ({"property": "s"}, '"ab"', '"b"'),
    ],
)
def test_other_notations_and_single_properties(options, good, bad):
    grammar = Grammar()
    grammar.schema(record(s={"pattern": "^a"}, o={"type": "object"}), "tool", one_line=True, **options)
    [(_, source)] = grammar.parts
    assert accepts(good, grammar=source)
    assert not accepts(bad, grammar=source)
