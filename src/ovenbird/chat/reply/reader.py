"""From the tokens of a reply, as they come, to its reasoning, text and tool calls."""

import hashlib
import re
from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple

from ovenbird.chat.formats.scanner import Reading, Scanner, Write, discard
from ovenbird.chat.reply.reply_format import MARKUP, PLAIN, ReplyFormat
from ovenbird.chat.reply.stop_filter import StopFilter
from ovenbird.chat.tools import Toolset
from ovenbird.results import ToolCall, ToolCallDelta
from ovenbird.vocabulary.detokenizer import Detokenizer
from ovenbird.vocabulary.vocabulary import Vocabulary

_NEWLINES = re.compile(r"[\r\n]*")


class Delta(NamedTuple):
    text: str = ""
    reasoning: str = ""
    tool_calls: tuple[ToolCallDelta, ...] = ()


class ReplyReader:
    """The detokenizer, the stop filter and the parser in a row.

    `earlier` are tokens of the same reply that were read before, to its `finish`, by another reader. `text` and
    `reasoning` leave out what that one gave; `tool_calls` are those of the whole reply.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        format: ReplyFormat = PLAIN,
        stop: Iterable[str] = (),
        *,
        prompt: Sequence[int] = (),
        earlier: Iterable[int] = (),
    ) -> None:
        stop = tuple(stop)
        self.reasoning_tokens = 0
        self._text: list[str] = []
        self._reasoning: list[str] = []
        # A stop string may name a control token, which otherwise leaves no trace in the text.
        self._detokenizer = Detokenizer(vocabulary, MARKUP.union(stop))
        before = "".join(map(self._detokenizer.push, earlier))
        self._filter = StopFilter(stop, before)
        salt = repr(list(prompt)) if format.toolset else ""
        self._parser = ReplyParser(format, salt)
        self._repeated = Delta()
        if before:
            finished = ReplyParser(format, salt)
            for parser in (self._parser, finished):
                parser.push(before)
            self._repeated = finished.finish()

    @property
    def stopped(self) -> bool:
        return self._filter.stopped

    @property
    def text(self) -> str:
        return "".join(self._text)

    @property
    def reasoning(self) -> str:
        return "".join(self._reasoning)

    @property
    def tool_calls(self) -> tuple[ToolCall, ...]:
        return self._parser.tool_calls

    def push(self, token: int) -> Delta:
        was_reasoning = self._parser.is_reasoning
        delta = self._parser.push(self._filter.push(self._detokenizer.push(token)))
        self.reasoning_tokens += was_reasoning or self._parser.is_reasoning
        return self._deliver(delta)

    def finish(self) -> Delta:
        """Release what was held back as half a stop string or tag. Half a character stays back."""
        return self._deliver(self._parser.finish(self._filter.finish()))

    def _deliver(self, delta: Delta) -> Delta:
        if self._repeated.text or self._repeated.reasoning:
            text, repeated_text = _cancel(delta.text, self._repeated.text)
            reasoning, repeated_reasoning = _cancel(delta.reasoning, self._repeated.reasoning)
            delta, self._repeated = Delta(text, reasoning, delta.tool_calls), Delta(repeated_text, repeated_reasoning)
        self._text.append(delta.text)
        self._reasoning.append(delta.reasoning)
        return delta


class ReplyParser:
    """Text in, deltas out. Markup that turns out to be no call stays in the text. Call ids derive from `salt`."""

    def __init__(self, format: ReplyFormat, salt: str = "") -> None:
        self.is_reasoning = False
        self._format = format
        self._scanner = Scanner()
        self._calls = _Calls(format.toolset, self._scanner, salt) if format.toolset else None
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._reading = self._read()

    @property
    def tool_calls(self) -> tuple[ToolCall, ...]:
        return self._calls.whole() if self._calls else ()

    def push(self, text: str) -> Delta:
        self._scanner.feed(text)
        next(self._reading, None)
        calls = self._calls.drain() if self._calls else ()
        delta = Delta("".join(self._text), "".join(self._reasoning), calls)
        self._text.clear()
        self._reasoning.clear()
        return delta

    def finish(self, text: str = "") -> Delta:
        self._scanner.ended = True
        return self.push(text)

    def _read(self) -> Reading[None]:
        scanner, tags = self._scanner, self._format.reasoning
        if self._format.leading_space:
            yield from scanner.take(" ")
        if tags and ((yield from scanner.attempt(scanner.expect(tags.opener))) or self._format.reasoning_open):
            self.is_reasoning = True
            yield from scanner.until(tags.closer, _Trimmer(self._reasoning.append, at_start=True).write)
            self.is_reasoning = False
            yield from scanner.span(_NEWLINES)
        if self._calls:
            yield from self._read_text_and_calls(self._calls)
        else:
            yield from scanner.rest(self._text.append)

    def _read_text_and_calls(self, calls: "_Calls") -> Reading[None]:
        scanner, syntax, text = self._scanner, self._format.syntax, _Trimmer(self._text.append, at_start=False)
        called = syntax.bare and (yield from scanner.attempt(syntax.read(scanner, calls)))
        while True:
            text.at_start = called
            if not (yield from scanner.until(syntax.opener, text.write)):
                break
            if (yield from scanner.attempt(syntax.read(scanner, calls))):
                called = True
            else:
                text.write(syntax.opener)
        if not called:
            text.flush()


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


class _Calls:
    def __init__(self, toolset: Toolset, scanner: Scanner, salt: str) -> None:
        self.toolset = toolset
        self._scanner = scanner
        self._salt = salt
        self._calls: list[tuple[str, str, list[str]]] = []
        self._deltas: list[ToolCallDelta] = []

    def begin(self, name: str) -> Write:
        self._scanner.commit()
        index = len(self._calls)
        if index and not self.toolset.parallel:
            return discard
        call_id = "call_" + hashlib.sha256(f"{self._salt} {index} {name}".encode()).hexdigest()[:24]
        self._calls.append((call_id, name, []))
        self._deltas.append(ToolCallDelta(index, call_id, name, ""))
        return partial(self._extend, index)

    def drain(self) -> tuple[ToolCallDelta, ...]:
        deltas, self._deltas = self._deltas, []
        return tuple(deltas)

    def whole(self) -> tuple[ToolCall, ...]:
        return tuple(ToolCall(call_id, name, "".join(pieces)) for call_id, name, pieces in self._calls)

    def _extend(self, index: int, text: str) -> None:
        self._calls[index][2].append(text)
        if self._deltas:
            last = self._deltas[-1]
            self._deltas[-1] = ToolCallDelta(index, last.id, last.name, last.arguments + text)
        elif text:
            self._deltas.append(ToolCallDelta(index, None, None, text))


def _cancel(new: str, repeated: str) -> tuple[str, str]:
    """What is left of each without their common start. If they differ, nothing was repeated after all."""
    common = min(len(new), len(repeated))
    return (new[common:], repeated[common:]) if new[:common] == repeated[:common] else (new, "")
