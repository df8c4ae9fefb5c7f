"""Reading text that is still arriving.

A parser is a generator that reads with `yield from`, as if the text were all there, and is resumed whenever there is
more. It decides nothing until the text settles it, so the result does not depend on how the text was split.
"""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]
Write = Callable[[str], object]

_SPACE = re.compile(r"\s*")
_SCALAR = re.compile(r"[\w.+-]*")
_INSIDE_STRING = re.compile(r'[^"\\]*')
_BETWEEN_STRINGS = re.compile(r'[^"{}\[\]<]*')


def discard(text: str) -> None:
    """A `Write` for text that nobody wants."""


class Scanner:
    def __init__(self) -> None:
        self.ended = False
        self._text = ""
        self._position = 0
        self._mark: int | None = None

    def feed(self, text: str) -> None:
        kept = self._position if self._mark is None else self._mark
        self._text = self._text[kept:] + text
        self._position -= kept
        if self._mark is not None:
            self._mark = 0

    def attempt(self, reading: Reading[bool]) -> Reading[bool]:
        """Go back to here if `reading` fails, unless it has called `commit`."""
        self._mark = self._position
        succeeded = (yield from reading) or self._mark is None
        if not succeeded and self._mark is not None:
            self._position = self._mark
        self._mark = None
        return succeeded

    def commit(self) -> None:
        self._mark = None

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
        pieces: list[str] = []
        yield from self.skip_space()
        yield from self.span(run, pieces.append)
        return "".join(pieces)

    def until(self, marker: str, write: Write) -> Reading[bool]:
        """Write the text before `marker` and move past it. False if the text ends first."""
        while (found := self._text.find(marker, self._position)) < 0:
            if self.ended:
                self._advance(len(self._text), write)
                return False
            self._advance(self._start_of_partial(marker), write)
            yield
        self._advance(found, write)
        self._position += len(marker)
        return True

    def rest(self, write: Write) -> Reading[None]:
        while True:
            self._advance(len(self._text), write)
            if self.ended:
                return
            yield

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
