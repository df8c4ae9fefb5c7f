import enum
import functools
import socket
import subprocess
import sys
from dataclasses import dataclass
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field, TypeAdapter

from ovenbird import OptionError
from ovenbird.schemas import schema_of, tool_of
from ovenbird.settings import Settings


class Unit(enum.Enum):
    CELSIUS = "C"
    FAHRENHEIT = "F"


class Place(BaseModel):
    """Somewhere on Earth."""

    city: str


def parameters(function):
    return tool_of(function)["function"]["parameters"]


def test_a_class_gives_its_schema():
    @dataclass
    class Point:
        x: int

    assert schema_of(Place) == Place.model_json_schema()
    assert schema_of(Point)["properties"]["x"]["type"] == "integer"


def test_a_function_gives_a_tool():
    def forecast(
        place: "Place",
        days: Annotated[int, "how far ahead", Field(ge=1)] = 3,
        *rest,
        unit: Unit = Unit.CELSIUS,
        detail: Literal["short", "long"] = Field("short", description="how much to say"),
        schema=None,
        _private: Annotated[bool, Field(description="hidden")] = False,
        **others,
    ) -> "NotImported":  # noqa: F821
        """The weather to come."""

    tool = tool_of(forecast)
    assert tool["type"] == "function"
    assert tool["function"]["name"] == "forecast"
    assert tool["function"]["description"] == "The weather to come."
    assert parameters(forecast)["required"] == ["place"]
    assert parameters(forecast)["$defs"]["Unit"]["enum"] == ["C", "F"]
    assert parameters(forecast)["properties"] == {
        "place": {"$ref": "#/$defs/Place"},
        "days": {"type": "integer", "minimum": 1, "default": 3, "description": "how far ahead"},
        "unit": {"$ref": "#/$defs/Unit", "default": "C"},
        "detail": {"type": "string", "enum": ["short", "long"], "default": "short", "description": "how much to say"},
        "schema": {"default": None},
        "_private": {"type": "boolean", "default": False, "description": "hidden"},
    }


@pytest.mark.parametrize(
    "sections",
    [
        "Args:\n    a (int): The first,\n        note: long.\n    b: The second.\n\nReturns:\n    a: The sum.",
        "Parameters\n----------\na : int\n    The first,\n    note: long.\nb\n    The second.\n\nReturns\n-------\nint",
        ":param int a: The first,\n    note: long.\n:param b: The second.\n:type b: int\n:return: The sum.",
    ],
    ids=["google", "numpy", "sphinx"],
)
def test_a_docstring_describes_the_parameters(sections):
    def add(a: int, b: int): ...

    add.__doc__ = f"Add.\n\nExactly.\n\n{sections}"
    assert tool_of(add)["function"]["description"] == "Add.\n\nExactly."
    notes = [each["description"] for each in parameters(add)["properties"].values()]
    assert notes == ["The first, note: long.", "The second."]


def test_methods_partials_and_classes_are_tools():
    class Shop:
        async def order(self, item: str, key: str): ...

    assert list(parameters(Shop().order)["properties"]) == ["item", "key"]
    assert list(parameters(functools.partial(Shop().order, key="secret"))["properties"]) == ["item"]
    assert tool_of(Place)["function"]["description"] == "Somewhere on Earth."


def test_what_has_no_schema_is_named():
    def send(through: socket.socket): ...

    def lost(thing: "Absent"): ...  # noqa: F821

    with pytest.raises(OptionError, match=r"function send .*socket"):
        tool_of(send)
    with pytest.raises(OptionError, match=r"function lost .*Absent"):
        tool_of(lost)
    with pytest.raises(OptionError, match="class socket"):
        schema_of(socket.socket)


def test_pydantic_is_imported_only_when_needed():
    code = "import sys, ovenbird.schemas; assert 'pydantic' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_settings_take_classes_and_functions():
    class Person(BaseModel):
        name: str

    def greet(name: str):
        """Say hello."""

    plain = {"type": "function", "function": {"name": "wait"}}
    settings = Settings().updated({"json_schema": Person, "tools": [greet, plain]})
    assert settings.json_schema == Person.model_json_schema()
    assert settings.tools == [tool_of(greet), plain]
    with pytest.raises(OptionError, match=r"json_schema .*socket has no JSON Schema"):
        Settings().updated({"json_schema": socket.socket})


@pytest.mark.parametrize(
    "kind", [Literal["C", "F"], Unit, Annotated[list[Unit], Field(max_length=2)], Unit | None], ids=str
)
def test_a_reply_fits_any_type(engine, kind):
    reply = engine.complete("The unit:", json_schema=kind, seed=1)
    assert reply.finish_reason == "stop"
    TypeAdapter(kind).validate_json(reply.text)
