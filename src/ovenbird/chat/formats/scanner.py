"""Reading text that is still arriving.

A parser is a generator that reads with `yield from`, as if the text were all there, and is resumed whenever there is
more. It decides nothing until the text settles it, so the result does not depend on how the text was split.
"""

import re
from collections.abc import Callable, Generator
from functools import lru_cache
from typing import TypeVar

from ovenbird.chat.formats.markers import COUNT, FIELDS, FIELDS_PATTERN, NAME, WORD, pieces

T = TypeVar("T")
Reading = Generator[None, None, T]
Write = Callable[[str], object]

_SPACE = re.compile(r"\s*")
_WORD = re.compile(r"[\w.:-]*")
_SCALAR = re.compile(r"[\w.+-]*")
_INSIDE_STRING = re.compile(r'[^"\\]*')
_BETWEEN_STRINGS = re.compile(r'[^"{}\[\]<]*')


def discard(text: str) -> None:
    """A `Write` for text that nobody wants."""


class Scanner:
    """A cursor over text that is still arriving, with backtracking."""

    def __init__(self) -> None:
        self.ended = False
        self._text = ""
        self._position = 0
        self._marks: list[int] = []  # the places to which the attempts in progress may go back

    @property
    def undecided(self) -> str:
        """The text that the parser has not settled yet."""
        return self._text[self._marks[0] if self._marks else self._position :]

    def feed(self, text: str) -> None:
        if settled := self._marks[0] if self._marks else self._position:
            self._text = self._text[settled:]
            self._position -= settled
            self._marks = [mark - settled for mark in self._marks]
        self._text += text

    def attempt(self, reading: Reading[bool]) -> Reading[bool]:
        """Go back to here if `reading` fails."""
        self._marks.append(self._position)
        succeeded = yield from reading
        mark = self._marks.pop()
        if not succeeded:
            self._position = mark
        return succeeded

    def foresee(self, reading: Reading[T]) -> Reading[T]:
        """The result of `reading`, without moving."""
        self._marks.append(self._position)
        result = yield from reading
        self._position = self._marks.pop()
        return result

    def peek(self) -> Reading[str]:
        """The next character; empty at the end."""
        while self._position == len(self._text) and not self.ended:
            yield
        return self._text[self._position : self._position + 1]

    def take(self, literal: str) -> Reading[bool]:
        """Move past `literal` if it comes next."""
        while (ahead := self._text[self._position : self._position + len(literal)]) != literal:
            if self.ended or not literal.startswith(ahead):
                return False
            yield
        self._position += len(literal)
        return True

    def expect(self, literal: str) -> Reading[bool]:
        """`take`, after any white space."""
        yield from self.skip_space()
        return (yield from self.take(literal))

    def marker(self, marker: str, name: str = "") -> Reading[bool]:
        """Move past a format's marker if it comes next. `name` is what its blank for the tool's name must hold."""
        return self.attempt(self._marker(marker, name))

    def start_of_marker(self, marker: str) -> Reading[None]:
        """Move past as much of a closing marker as there is."""
        for piece in pieces(marker):
            if not (yield from self.marker(piece)):
                return

    def _marker(self, marker: str, name: str) -> Reading[bool]:
        for index, piece in enumerate(pieces(marker)):
            if piece in (WORD, COUNT):
                found = bool((yield from self.word(_WORD)))
            elif piece == FIELDS:
                fields: list[str] = []
                yield from self.before((pieces(marker)[index + 1], "\n"), fields.append)
                found = re.fullmatch(FIELDS_PATTERN, "".join(fields)) is not None
            else:
                found = yield from self.expect(name if piece == NAME else piece)
            if not found:
                return False
        if marker[-1:].isspace() and marker.rstrip()[-1:].isalnum():  # "all\n" is not the start of "allow"
            return not (yield from self.peek()).isalnum()
        return True

    def span(self, run: re.Pattern[str], write: Write = discard) -> Reading[None]:
        """Move past a run of the characters in a pattern such as `[a-z]*`."""
        while True:
            match = run.match(self._text, self._position)
            self._advance(match.end() if match else self._position, write)
            if self._position < len(self._text) or self.ended:
                return
            yield

    def skip_space(self) -> Reading[None]:
        return self.span(_SPACE)

    def word(self, run: re.Pattern[str]) -> Reading[str]:
        """`span`, after any white space, and its text."""
        written: list[str] = []
        yield from self.skip_space()
        yield from self.span(run, written.append)
        return "".join(written)

    def until(self, literal: str, write: Write) -> Reading[bool]:
        """Write the text before `literal` and move past it. False if the text ends first."""
        return (yield from self.before((literal,), write)) and (yield from self.take(literal))

    def before(self, literals: tuple[str, ...], write: Write) -> Reading[bool]:
        """Write the text up to the first of `literals`, and stop there. False if the text ends first."""
        while True:
            match = _any_of(literals).search(self._text, self._position)
            stop = match.start() if match else len(self._text)
            if not self.ended:
                stop = min([stop, *map(self._start_of_partial, literals)])
            self._advance(stop, write)
            if match and stop == match.start():
                return True
            if self.ended:
                return False
            yield

    def pass_character(self, write: Write) -> None:
        self._advance(self._position + 1, write)

    def json_value(self, write: Write) -> Reading[None]:
        """Write one JSON value. Only its extent is checked; one that lacks a closing bracket ends at the next tag."""
        yield from self.skip_space()
        if (yield from self.peek()) not in ("{", "[", '"'):
            yield from self.span(_SCALAR, write)
            return
        depth = 0
        while (character := (yield from self.peek())) not in ("", "<"):
            self._advance(self._position + 1, write)
            if character == '"':
                yield from self._rest_of_string(write)
            depth += (character in "{[") - (character in "}]")
            if not depth:
                return
            yield from self.span(_BETWEEN_STRINGS, write)

    def _rest_of_string(self, write: Write) -> Reading[None]:
        while True:
            yield from self.span(_INSIDE_STRING, write)
            character = yield from self.peek()
            self._advance(self._position + len(character), write)
            if character != "\\":
                return
            escaped = yield from self.peek()
            self._advance(self._position + len(escaped), write)

    def _start_of_partial(self, marker: str) -> int:
        """Where the text begins to look like the start of `marker` and goes on so to its end."""
        start = max(self._position, len(self._text) - len(marker) + 1)
        while (start := self._text.find(marker[0], start)) >= 0:
            if marker.startswith(self._text[start:]):
                return start
            start += 1
        return len(self._text)

    def _advance(self, position: int, write: Write) -> None:
        if position > self._position:
            write(self._text[self._position : position])
            self._position = position


@lru_cache(256)
def _any_of(literals: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, literals)) or "(?!)")
