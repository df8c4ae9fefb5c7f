"""Reading a call's arguments in each style, and passing them on as JSON while they arrive."""

import codecs
import json
import re
from typing import Any

from ovenbird.chat.formats.format import CDATA, CallFormat, GemmaArguments, PythonArguments, TaggedArguments
from ovenbird.chat.formats.markers import leading_space, pieces, trailing_space
from ovenbird.chat.formats.parameters import Parameter, properties_of
from ovenbird.chat.formats.scanner import Reading, Scanner, Write
from ovenbird.chat.formats.writing import to_json

MAX_DEPTH = 100

_SCALAR = re.compile(r"[\w.+-]*")
_KEYWORD = re.compile(r"[\w.$@-]*")
_BARE_KEY = re.compile(r"[^:{}\[\],<\n]*")
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_PYTHON_ESCAPE = re.compile(
    r"""\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U00(?:0[0-9a-fA-F]|10)[0-9a-fA-F]{4}|[\\'"abfnrtv/])"""
)


def read_arguments(scanner: Scanner, format: CallFormat, schema: dict[str, Any], write: Write) -> Reading[bool]:
    """False if they are malformed. What was written is then of no use."""
    match format.arguments:
        case TaggedArguments() as style:
            return (yield from _read_tagged(scanner, style, format.tail, schema, write))
        case GemmaArguments(quote):
            return (yield from _Literals(scanner, write, quote).read_value(0))
        case PythonArguments():
            return (yield from _PythonCall(scanner, write, format, schema).read())
    yield from scanner.json_value(write)
    return True


def _read_tagged(
    scanner: Scanner, style: TaggedArguments, tail: str, schema: dict[str, Any], write: Write
) -> Reading[bool]:
    write("{")
    comma = ""
    while not (tail and (yield from scanner.foresee(scanner.marker(tail)))):
        if not (yield from scanner.marker(style.key_opener)):
            if tail:
                return False
            break
        written: list[str] = []
        yield from scanner.before((pieces(style.value_opener)[0], "\n"), written.append)
        key = "".join(written).strip()
        parameter = Parameter.of(key, schema)
        if (yield from scanner.marker(style.value_opener)):
            is_marked = bool(style.other_opener) and (not parameter.types or "string" in parameter.types)
            is_text = parameter.is_text or is_marked
        elif style.other_opener and (yield from scanner.marker(style.other_opener)):
            is_text = parameter.is_text
        else:
            return False
        write(f"{comma}{to_json(key)}: ")
        comma = ", "
        yield from scanner.take(trailing_space(style.value_opener))
        if is_text:
            write('"')
            is_closed = yield from _read_tagged_value(scanner, style, lambda text: write(to_json(text)[1:-1]))
            write('"')
        else:
            written.clear()
            is_closed = yield from _read_tagged_value(scanner, style, written.append)
            write(parameter.to_json("".join(written)))
        if not is_closed:
            return False
    write("}")
    return True


def _read_tagged_value(scanner: Scanner, style: TaggedArguments, write: Write) -> Reading[bool]:
    closer = style.value_closer.strip()
    if style.cdata and (yield from scanner.take(CDATA.opener)):
        return (yield from scanner.until(CDATA.closer + closer, write))
    padded = leading_space(style.value_closer) + closer
    return (yield from scanner.before((padded, closer), write)) and (yield from scanner.expect(closer))


class _Literals:
    """Values that nest as JSON's do, with bare keys allowed, and with strings between two `quote`s."""

    def __init__(self, scanner: Scanner, write: Write, quote: str) -> None:
        self._scanner = scanner
        self._write = write
        self._quote = quote

    def read_value(self, depth: int) -> Reading[bool]:
        scanner = self._scanner
        if depth > MAX_DEPTH:
            return False
        if (yield from scanner.expect("{")):
            return (yield from self._read_items("{", "}", depth))
        if (yield from scanner.take("[")):
            return (yield from self._read_items("[", "]", depth))
        if (yield from self._read_string()):
            return True
        word = yield from scanner.word(_SCALAR)
        self._write(_PYTHON_WORDS.get(word, word))
        return bool(word)

    def _read_items(self, opener: str, closer: str, depth: int) -> Reading[bool]:
        scanner = self._scanner
        self._write(opener)
        comma = ""
        while not (yield from scanner.expect(closer)):
            self._write(comma)
            comma = ", "
            if opener == "{" and not (yield from self._read_key()):
                return False
            if not (yield from self.read_value(depth + 1)):
                return False
            if not (yield from scanner.expect(",")) and (yield from scanner.peek()) != closer:
                return False
        self._write(closer)
        return True

    def _read_key(self) -> Reading[bool]:
        if not (yield from self._read_string()):
            self._write(to_json((yield from self._scanner.word(_BARE_KEY)).rstrip()))
        self._write(": ")
        return (yield from self._scanner.expect(":"))

    def _read_string(self) -> Reading[bool]:
        if not (yield from self._scanner.expect(self._quote)):
            return False
        self._write('"')
        yield from self._scanner.until(self._quote, lambda text: self._write(to_json(text)[1:-1]))
        self._write('"')
        return True


class _PythonCall(_Literals):
    """Keyword arguments. Some templates put quotes around a string without escaping it, and so teach their models."""

    def __init__(self, scanner: Scanner, write: Write, format: CallFormat, schema: dict[str, Any]) -> None:
        super().__init__(scanner, write, '"')
        self._followers = [marker for marker in (format.separator, format.closer) if marker]
        self._names = properties_of(schema)

    def read(self) -> Reading[bool]:
        scanner = self._scanner
        if not (yield from scanner.expect("(")):
            return False
        self._write("{")
        comma = ""
        while not (yield from scanner.expect(")")):
            key = yield from scanner.word(_KEYWORD)
            if not (key and (yield from scanner.expect("="))):
                return False
            self._write(f"{comma}{to_json(key)}: ")
            comma = ", "
            if not ((yield from self._read_string(is_argument=True)) or (yield from self.read_value(0))):
                return False
            yield from scanner.expect(",")
        self._write("}")
        return True

    def _read_string(self, is_argument: bool = False) -> Reading[bool]:
        """A string that is no proper literal, with a line break or a bare quote in it, is taken as it stands."""
        scanner = self._scanner
        yield from scanner.skip_space()
        quote = yield from scanner.peek()
        if quote not in ("'", '"'):
            return False
        yield from scanner.take(quote)
        written: list[str] = []
        is_proper = True
        while (yield from scanner.before((quote, "\\"), written.append)):
            if (yield from scanner.take("\\")):
                written.append("\\")
                if (yield from scanner.peek()):
                    scanner.pass_character(written.append)
                continue
            yield from scanner.take(quote)
            if not is_argument or (yield from scanner.foresee(self._ends_argument(is_proper))):
                break
            written.append(quote)
            is_proper = False
        text = "".join(written)
        self._write(to_json(_unescape(text) if is_proper and "\n" not in text else text))
        return True

    def _ends_argument(self, is_proper: bool) -> Reading[bool]:
        scanner = self._scanner
        if (yield from scanner.expect(",")) and (key := (yield from scanner.word(_KEYWORD))):
            return (is_proper or key in self._names) and (yield from scanner.expect("="))
        if not (yield from scanner.expect(")")):
            return False
        for marker in self._followers:
            if (yield from (scanner.take(marker) if marker.isspace() else scanner.marker(marker))):
                return True
        yield from scanner.expect("]")
        return (yield from scanner.peek()) in ("", "<")


def _unescape(text: str) -> str:
    """Python's escapes, and JSON's too: a model mixes them. Any other backslash stays."""

    def character(escape: re.Match[str]) -> str:
        return "/" if escape[0] == "\\/" else codecs.decode(escape[0], "unicode_escape")

    unescaped: str = json.loads(json.dumps(_PYTHON_ESCAPE.sub(character, text)))  # joins surrogate pairs
    return unescaped
