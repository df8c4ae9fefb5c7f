import pytest

from ovenbird import OptionError
from ovenbird.chat.formats.parameters import Parameter
from ovenbird.chat.tools import Toolset
from tests.vocabulary.toys import TOOLS, WEATHER


def test_choices():
    assert Toolset.parse(None) is Toolset.parse([], "auto") is Toolset.parse(TOOLS, "none") is None
    automatic, named = Toolset.parse(TOOLS), Toolset.parse(TOOLS, {"type": "function", "function": {"name": "now"}})
    assert (list(automatic.allowed), automatic.required, automatic.parallel) == (["weather", "now"], False, True)
    assert (list(named.allowed), named.required, named.parallel, len(named.tools)) == (["now"], True, False, 2)


@pytest.mark.parametrize(
    ("tools", "choice", "cause"),
    [
        ("weather", None, "tools must be a list"),
        ([{"type": "web_search"}], None, r"tools\[0\] must be a function"),
        ([{"name": "two words"}], None, "needs a name"),
        ([{"name": "f", "parameters": {"type": "array"}}], None, "parameters must be"),
        (TOOLS * 2, None, "two functions named 'weather'"),
        (TOOLS, "tides", "tool_choice must be .* not 'tides'"),
        ([], "required", "there are no tools"),
    ],
)
def test_bad_settings_are_named(tools, choice, cause):
    with pytest.raises(OptionError, match=cause):
        Toolset.parse(tools, choice)


@pytest.mark.parametrize(
    ("name", "written", "expected"),
    [
        ("days", "3", "3"),
        ("days", "soon", '"soon"'),
        ("days", "NaN", '"NaN"'),
        ("unit", "42", '"42"'),
        ("code", "123", '"123"'),
        ("code", '"123"', r'"\"123\""'),
        ("flags", "[True, 'a']", '[true, "a"]'),
        ("note", "None", "null"),
        ("note", "7", '"7"'),
        ("note", '"q"', r'"\"q\""'),
        ("undeclared", "True", "true"),
    ],
)
def test_an_unquoted_value_gets_its_type_from_the_schema(name, written, expected):
    assert Parameter.of(name, WEATHER).to_json(written) == expected


def test_a_schema_that_refers_to_itself():
    root = {"properties": {"a": {"anyOf": [{"$ref": "#/properties/a"}] * 50}}}
    assert Parameter.of("a", root).to_json("1") == "1"
