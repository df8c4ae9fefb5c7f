"""Holding each argument of a call to its schema, on the way from the model to the caller."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from ovenbird.chat.formats.parameters import Parameter
from ovenbird.chat.formats.scanner import Reading, Scanner, Write
from ovenbird.chat.formats.writing import to_json

Judge = Callable[[str, Any], str | None]  # why a value does not fit the parameter of that name, if it does not

_SPACE = re.compile(r"\s*")
_TYPES = {'"': "string", "[": "array", "{": "object"}  # by a value's first character


class ArgumentFilter:
    """A filter for the JSON text of a call's arguments, which passes on only what fits the tool's `schema`.

    An empty value of an optional parameter is left out, and one that is only of the wrong type, like "3" for 3, is
    converted. Any other misfit is a `problem`. Strings, arrays and objects pass as they come, but the closing brace
    waits for `finish`, so a call that is withdrawn never looks complete.
    """

    def __init__(self, schema: dict[str, Any], judge: Judge, write: Write) -> None:
        self.problem: str | None = None
        self._schema = schema
        self._judge = judge
        self._write = write
        self._scanner = Scanner()
        self._has_written = False
        self._closing = ""
        self._reading = self._read()

    def push(self, text: str) -> None:
        self._scanner.feed(text)
        next(self._reading, None)

    def finish(self) -> str:
        """The rest of the text. It is empty unless the arguments were a whole object with no problem."""
        self._scanner.ended = True
        next(self._reading, None)
        return self._closing

    def _read(self) -> Reading[None]:
        scanner = self._scanner
        if not (yield from scanner.expect("{")):
            return
        self._write("{")
        first_space = space = yield from self._read_space()
        more = (yield from scanner.peek()) != "}"
        while more:
            if not (yield from self._read_member("," + space if self._has_written else first_space)):
                return
            space = yield from self._read_space()
            if more := (yield from scanner.take(",")):
                space = yield from self._read_space()
        if (yield from scanner.take("}")):
            yield from scanner.skip_space()
            self._closing = "" if (yield from scanner.peek()) else space + "}"

    def _read_member(self, separator: str) -> Reading[bool]:
        scanner = self._scanner
        key: list[str] = []
        yield from scanner.json_value(key.append)
        name = parse_json("".join(key))
        if not isinstance(name, str) or not (yield from scanner.expect(":")):
            return False
        lead = f"{separator}{''.join(key)}:{(yield from self._read_space())}"
        parameter = Parameter.of(name, self._schema)
        kind = _TYPES.get((yield from scanner.peek()))
        is_due = kind is not None and (kind in parameter.types or not parameter.types)
        if is_due and not parameter.is_listed and not (yield from scanner.foresee(scanner.take('""'))):
            return (yield from self._pass_value(name, lead))
        value: list[str] = []
        yield from scanner.json_value(value.append)
        return self._write_fitting(name, parameter, lead, "".join(value))

    def _pass_value(self, name: str, lead: str) -> Reading[bool]:
        pieces: list[str] = []

        def write(text: str) -> None:
            pieces.append(text)
            self._write(text)

        self._write(lead)
        self._has_written = True
        yield from self._scanner.json_value(write)
        value = parse_json("".join(pieces))
        self.problem = None if value is None else self._judge(name, value)
        return value is not None and self.problem is None

    def _write_fitting(self, name: str, parameter: Parameter, lead: str, text: str) -> bool:
        value = parse_json(text)
        if value is None and text != "null":
            return False
        if problem := self._judge(name, value):
            if _is_empty(value) and parameter.is_optional:
                return True
            others = _other_readings(text, value, parameter)
            text = next((other for other in others if not self._judge(name, parse_json(other))), "")
            if not text:
                self.problem = problem
                return False
        self._write(lead + text)
        self._has_written = True
        return True

    def _read_space(self) -> Reading[str]:
        space: list[str] = []
        yield from self._scanner.span(_SPACE, space.append)
        return "".join(space)


def _is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def _other_readings(text: str, value: Any, parameter: Parameter) -> Iterator[str]:
    """The JSON of what else the model may have meant."""
    if _is_empty(value):
        yield "null"
    elif isinstance(value, str):
        yield parameter.to_json(value.strip())
    elif isinstance(value, int | float):
        yield to_json(text)


def parse_json(text: str) -> Any:
    """None if it is not JSON, or cannot be written as JSON again, like NaN or half a surrogate pair."""
    try:
        value = json.loads(text)
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except (ValueError, RecursionError):
        return None
    return value
