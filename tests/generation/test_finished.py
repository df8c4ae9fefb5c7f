"""A reply that ends with "stop" fits its schema, even where no mask could see to that."""

import pytest

from ovenbird import OptionError
from tests.engines import tiny_engine

ASK = [{"role": "user", "content": "Go"}]
UNMASKABLE = {"enum": [1, 2], "not": {"minimum": 0}}
TOOL = {"name": "f", "parameters": {"properties": {"a": UNMASKABLE}, "required": ["a"]}}


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"json_schema": UNMASKABLE}, "'not' fails"),
        ({"tools": [TOOL], "tool_choice": "f"}, "does not fit its tool's schema"),
    ],
)
def test_a_finished_reply_that_does_not_fit_is_an_error(settings, cause):
    with tiny_engine(context_length=1024) as engine, pytest.raises(OptionError, match=cause):
        engine.chat(ASK, **settings)


def test_a_stop_string_may_cut_it_and_is_named():
    with tiny_engine() as engine:
        reply = engine.chat(ASK, json_schema={"const": "a,b"}, stop=["x", ","])
    assert (reply.text, reply.finish_reason, reply.stop_string) == ('"a', "stop", ",")
