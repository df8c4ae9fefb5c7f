"""From the text of a reply, in pieces of any size, to its reasoning, content and tool calls."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ovenbird.chat.formats.format import Tags
from ovenbird.chat.formats.markers import TAG, phrases, trailing_space
from ovenbird.chat.formats.quotations import QuotationTracker
from ovenbird.chat.formats.reply_format import ReplyFormat
from ovenbird.chat.formats.scanner import Reading, Scanner, Write
from ovenbird.chat.reply.calls import CallReader
from ovenbird.results import ToolCall, ToolCallDelta

_NEWLINES = re.compile(r"[\r\n]*")


class Delta(NamedTuple):
    """What a piece of a reply adds to its text, reasoning and calls."""

    text: str = ""
    reasoning: str = ""
    tool_calls: tuple[ToolCallDelta, ...] = ()


class ReplyParser:
    """An incremental parser of one reply: text in, deltas out.

    Markup that turns out to be no call stays in the text, except for the `hidden` spellings.
    Call ids derive from `salt()`.
    """

    def __init__(self, format: ReplyFormat, salt: Callable[[], bytes] = bytes, hidden: Sequence[str] = ()) -> None:
        self.is_reasoning = format.reasoning_open
        self._format = format
        self._hidden = hidden
        self._scanner = Scanner()
        self._calls = CallReader(self._scanner, format, salt) if format.toolset else None
        self._triggers = self._calls.triggers if self._calls else ()
        self._closers = tuple(dict.fromkeys(tags.closer for tags in format.content if tags.closer))
        self._fillers = [marker for marker in (format.joint, *phrases(format.ending)) if marker]
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._content = _Trimmer(self._text.append, at_start=False)
        self._has_called = False
        self._reading = self._read()

    @property
    def tool_calls(self) -> tuple[ToolCall, ...]:
        return self._calls.calls if self._calls else ()

    def push(self, text: str) -> Delta:
        self._scanner.feed(text)
        next(self._reading, None)
        calls = self._calls.drain() if self._calls else ()
        return Delta(self._release(self._text), self._release(self._reasoning), calls)

    def finish(self, text: str = "", *, complete: bool = True) -> Delta:
        """In a reply that was cut short, and so is not `complete`, unfinished markup and calls stay as they are."""
        self._scanner.feed(text)
        next(self._reading, None)
        is_in_call = self._calls is not None and self._calls.is_open
        self._scanner.ended = complete or not (is_in_call or TAG.search(self._scanner.undecided))
        return self.push("")

    def _release(self, pieces: list[str]) -> str:
        text = "".join(pieces)
        pieces.clear()
        for spelling in self._hidden:
            text = text.replace(spelling, "")
        return text

    def _read(self) -> Reading[None]:
        scanner = self._scanner
        if self._format.leading_space:
            yield from scanner.take(" ")
        yield from self._read_reasoning(is_open=self._format.reasoning_open)
        while (yield from scanner.peek()):
            if (yield from self._read_calls(within_text=False)) or (yield from self._skip_filler()):
                continue
            if not (self._format.joint and (yield from self._read_reasoning(is_open=False))):
                yield from self._read_content()
        if not self._has_called:
            self._content.flush()

    def _read_reasoning(self, is_open: bool) -> Reading[bool]:
        scanner = self._scanner
        tags = self._format.reasoning
        if tags is None:
            return False
        if not ((yield from scanner.marker(tags.opener)) or is_open):
            return False
        self.is_reasoning = True
        write = _Trimmer(self._reasoning.append, at_start=True).write
        while (yield from scanner.before((tags.closer, *self._triggers), write)):
            if (yield from scanner.take(tags.closer)):
                break
            # A call inside reasoning is only talk, unless the model says nothing more.
            if self._calls and (yield from scanner.attempt(self._calls.read_if(self._ends_after(tags)))):
                self._has_called = True
                break
            scanner.pass_character(write)
        self.is_reasoning = False
        yield from scanner.span(_NEWLINES)
        return True

    def _ends_after(self, reasoning: Tags) -> Reading[bool]:
        yield from self._scanner.expect(reasoning.closer)
        while (yield from self._skip_filler()):
            pass
        return (yield from self._ends())

    def _ends(self) -> Reading[bool]:
        """Whether only white space is left."""
        yield from self._scanner.skip_space()
        return not (yield from self._scanner.peek())

    def _read_content(self) -> Reading[None]:
        """Up to its closer, the next call or the end."""
        scanner = self._scanner
        quotations = QuotationTracker()

        def write_beside_calls(text: str) -> None:
            quotations.write(text)
            self._content.write(text)

        write = write_beside_calls if self._calls else self._text.append
        for tags in self._format.content:
            if (yield from scanner.marker(tags.opener)):
                yield from scanner.take(trailing_space(tags.opener))
                break
        while (yield from scanner.before(self._closers + self._triggers, write)):
            if not quotations.is_quoting and (yield from self._read_calls(within_text=True)):
                return
            for closer in self._closers:
                if (yield from scanner.take(closer)):
                    yield from scanner.attempt(self._ends())
                    return
            scanner.pass_character(write)

    def _read_calls(self, within_text: bool) -> Reading[bool]:
        if self._calls is None or not (yield from self._calls.read(within_text=within_text)):
            return False
        self._has_called = self._content.at_start = True
        return True

    def _skip_filler(self) -> Reading[bool]:
        for marker in self._fillers:
            if (yield from self._scanner.marker(marker)):
                return True
        return False


class _Trimmer:
    """Passes text on without the white space at its end, and with `at_start` without that at its start."""

    def __init__(self, write: Write, at_start: bool) -> None:
        self.at_start = at_start
        self._write = write
        self._spaces: list[str] = []
        self._started = False

    def write(self, text: str) -> None:
        if self.at_start and not self._started:
            self._spaces.clear()
            text = text.lstrip()
        if visible := text.rstrip():
            self._started = True
            self.flush()
            self._write(visible)
        self._spaces.append(text[len(visible) :])

    def flush(self) -> None:
        self._write("".join(self._spaces))
        self._spaces.clear()
