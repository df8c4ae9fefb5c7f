"""No argument that reaches the caller breaks its schema, whether or not the tool is strict."""

import json

import pytest

from ovenbird.chat.reply.parser import ReplyParser
from tests.chat.styles import STYLES, decoded, model
from tests.chat.test_reply import joined

PROPERTIES = {
    "query": {"type": "string"},
    "page": {"type": "integer"},
    "limit": {"type": "integer", "maximum": 50},
    "order": {"enum": ["up", "down"]},
    "code": {"type": "string", "minLength": 2},
    "tags": {"type": "array", "items": {"type": "string"}},
    "after": {"type": ["integer", "null"]},
}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": ["page", "after"], "additionalProperties": False}
SEARCH = [{"name": "search", "parameters": SCHEMA}]
SOME_STYLES = pytest.mark.parametrize("style", ["hermes", "tagged", "tagged-types", "python", "gemma"])


def streamed(style, arguments, tools=SEARCH):
    """The calls in the end, and those that a client has put together from a stream."""
    parser = ReplyParser(model(style).format(tools=tools))
    deltas = [*map(parser.push, model(style).says("", [("search", arguments)])), parser.finish()]
    return parser.tool_calls, joined(deltas)[2]


@SOME_STYLES
@pytest.mark.parametrize(
    ("written", "delivered"),
    [
        ({"limit": "", "page": 1}, {"page": 1}),
        ({"page": 1, "limit": None, "query": ""}, {"page": 1, "query": ""}),
        ({"order": "", "code": "", "tags": ""}, {}),
        (
            {"page": "3", "code": 12, "tags": '["a"]', "after": ""},
            {"page": 3, "code": "12", "tags": ["a"], "after": None},
        ),
    ],
)
def test_an_empty_optional_value_is_left_out_and_a_wrong_type_is_converted(style, written, delivered):
    calls, from_stream = streamed(style, written)
    assert [json.loads(call.arguments) for call in calls] == [delivered]
    assert from_stream == calls


@SOME_STYLES
@pytest.mark.parametrize(
    "misfit", [{"page": ""}, {"limit": "ten"}, {"limit": 51}, {"order": "left"}, {"tags": [1]}, {"code": "a"}, {"z": 1}]
)
def test_a_call_with_any_other_misfit_is_text_and_never_looks_complete(style, misfit):
    calls, from_stream = streamed(style, {"query": "x"} | misfit)
    assert not calls
    assert not any(call.arguments.endswith("}") for call in from_stream)


@pytest.mark.parametrize("style", [style for style in STYLES if style.startswith("tagged")])
def test_a_required_call_may_leave_an_optional_value_empty(style):
    format = model(style).format("required", tools=SEARCH)
    reply = model(style).says("", [("search", {"page": 1, "limit": "", "after": 2})])
    assert model(style).allows(format, reply)
    assert decoded(model(style).read(reply, format)) == [("search", {"page": 1, "after": 2})]


def test_a_schema_that_cannot_be_read_does_not_stop_a_call():
    tools = [{"name": "search", "parameters": {"properties": {"query": {"type": "str"}}}}]
    assert len(streamed("hermes", {"query": "x"}, tools)[0]) == 1
