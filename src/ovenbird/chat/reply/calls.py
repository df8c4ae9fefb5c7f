"""Reading the tool calls of a reply. A call streams while it is written, and is withdrawn if it ends up malformed."""

import hashlib
import logging
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from ovenbird.chat.formats.arguments import read_arguments
from ovenbird.chat.formats.format import CallFormat, PythonArguments
from ovenbird.chat.formats.markers import NAME
from ovenbird.chat.formats.reply_format import ReplyFormat
from ovenbird.chat.formats.scanner import Reading, Scanner
from ovenbird.chat.formats.writing import to_json
from ovenbird.chat.reply.argument_filter import ArgumentFilter, parse_json
from ovenbird.chat.tools import Tool
from ovenbird.results import ToolCall, ToolCallDelta

log = logging.getLogger(__name__)

OWN_CALL_ID = re.compile("call_[0-9a-f]{24}")

_NAME_CHARACTERS = re.compile(r"[\w.:/-]*")
_ARGUMENT_KEYS = ("arguments", "parameters")


@dataclass
class _Call:
    name: str
    pieces: list[str] = field(default_factory=list)
    id: str = ""  # given when the call is announced
    index: int = 0
    filter: ArgumentFilter | None = None  # through which its arguments reach `pieces`


class CallReader:
    """The part of the parser that reads tool calls.

    A call's id derives from `salt()`, so the same reply to the same prompt has the same ids.
    """

    def __init__(self, scanner: Scanner, layout: ReplyFormat, salt: Callable[[], bytes]) -> None:
        assert layout.toolset
        self._checks_arguments = layout.checks_arguments
        self.triggers = tuple(dict.fromkeys(format.trigger for format in layout.calls if format.trigger))
        self._scanner = scanner
        self._formats = layout.calls
        self._tools = {tool.name: tool for tool in layout.toolset.tools}
        self._toolset = layout.toolset
        self._salt = salt
        self._calls: list[_Call] = []
        self._open: _Call | None = None
        self._held: list[_Call] | None = None
        self._announced = 0
        self._deltas: list[ToolCallDelta] = []

    @property
    def calls(self) -> tuple[ToolCall, ...]:
        return tuple(ToolCall(call.id, call.name, "".join(call.pieces)) for call in self._calls)

    @property
    def is_open(self) -> bool:
        return self._open is not None

    def drain(self) -> tuple[ToolCallDelta, ...]:
        deltas = tuple(self._deltas)
        self._deltas.clear()
        return deltas

    def read(self, *, within_text: bool = False) -> Reading[bool]:
        """Move past a run of calls, if one comes next."""
        for format in self._formats:
            if (format.trigger or not within_text) and (yield from self._scanner.attempt(self._read_run(format))):
                return True
        return False

    def read_if(self, follows: Reading[bool]) -> Reading[bool]:
        """Like `read`, but the calls count only if `follows` succeeds after them."""
        held = self._held = []
        while (yield from self.read(within_text=True)):
            pass
        self._held = None
        if not (held and (yield from follows)):
            return False
        for call in held:
            self._announce(call)
        return True

    def _read_run(self, format: CallFormat) -> Reading[bool]:
        scanner = self._scanner
        if not (yield from self._read_call(format.opener, format)):
            return False
        while format.separator is not None and (yield from scanner.attempt(self._read_call(format.separator, format))):
            pass
        yield from scanner.start_of_marker(format.closer)
        return True

    def _read_call(self, opener: str, format: CallFormat) -> Reading[bool]:
        if not (yield from self._scanner.marker(opener)):
            return False
        is_read = yield from (self._read_object(format.keys) if format.keys else self._read_parts(format))
        call = self._open
        self._open = None
        if call is None:
            return False
        if not (is_read and self._conclude(call)):
            if call.id:
                self._calls.remove(call)
            return False
        if self._held is not None:
            self._held.append(call)
        elif not call.id:
            self._announce(call)
        return True

    def _conclude(self, call: _Call) -> bool:
        """Write the end of the arguments, if they are sound."""
        assert call.filter
        tool = self._tools[call.name]
        closing = call.filter.finish()
        problem = call.filter.problem
        if closing and (tool.strict or self._toolset.required):
            from ovenbird.chat.constraints.arguments import problem_with_call

            problem = problem_with_call(tool, parse_json("".join(call.pieces) + closing))
        if problem:
            log.warning("a call of %s is left as text, since its arguments do not fit: %s", tool.name, problem)
        if problem or not closing:
            return False
        self._deliver(call, closing)
        return True

    def _judge(self, tool: Tool, name: str, value: Any) -> str | None:
        if not self._checks_arguments:
            return None
        from ovenbird.chat.constraints.arguments import problem_with_argument

        return problem_with_argument(tool, name, value)

    def _read_parts(self, format: CallFormat) -> Reading[bool]:
        scanner = self._scanner
        before, _, after = format.head.partition(NAME)
        if not (yield from scanner.marker(before)):
            return False
        tool = yield from self._read_name(after[:1])
        if not (tool and (yield from scanner.marker(after, tool.name))):
            return False
        # No grammar can tell where an unescaped Python string ends, so such a call waits until it is whole.
        self._begin(tool.name, streams=not isinstance(format.arguments, PythonArguments))
        if not (yield from read_arguments(scanner, format, tool.parameters, self._write)):
            return False
        yield from scanner.start_of_marker(format.tail)
        return True

    def _read_name(self, follower: str) -> Reading[Tool | None]:
        """`follower` may itself be a character of names, as in "weather:0"."""
        yield from self._scanner.skip_space()
        name = yield from self._scanner.foresee(self._scanner.word(_NAME_CHARACTERS))
        while name and follower and name not in self._tools:
            name = name.rpartition(follower)[0]
        yield from self._scanner.take(name)
        return self._tools.get(name)

    def _read_object(self, keys: tuple[str, str]) -> Reading[bool]:
        """{"name": ..., "arguments": {...}}, in any order. Arguments that follow the name stream as they come."""
        scanner = self._scanner
        name = ""
        arguments: Any = {}
        more = yield from scanner.expect("{")
        while more:
            key = yield from self._read_value()
            if not isinstance(key, str) or not (yield from scanner.expect(":")):
                return self._open is not None
            yield from scanner.skip_space()
            is_arguments = key in (keys[1], *_ARGUMENT_KEYS)
            if is_arguments and name and not self._open and (yield from scanner.peek()) == "{":
                self._begin(name, streams=True)
                yield from scanner.json_value(self._write)
            elif key == keys[0] and not self._open:
                name = yield from self._read_value()
                if not isinstance(name, str) or name not in self._tools:
                    return False
            elif is_arguments:
                arguments = yield from self._read_value()
            else:
                yield from self._read_value()
            more = yield from scanner.expect(",")
        if (yield from scanner.expect("}")) and name and not self._open:
            self._begin(name, streams=False)
            self._write(arguments if isinstance(arguments, str) else to_json(arguments))
        return self._open is not None

    def _read_value(self) -> Reading[Any]:
        written: list[str] = []
        yield from self._scanner.json_value(written.append)
        return parse_json("".join(written))

    def _begin(self, name: str, streams: bool) -> None:
        tool = self._tools[name]
        call = self._open = _Call(name)
        call.filter = ArgumentFilter(tool.parameters, partial(self._judge, tool), partial(self._deliver, call))
        if streams and self._held is None:
            self._announce(call)

    def _announce(self, call: _Call) -> None:
        if self._calls and not self._toolset.parallel:
            return
        call.index = self._announced
        call.id = "call_" + hashlib.sha256(self._salt() + f" {call.index} {call.name}".encode()).hexdigest()[:24]
        self._announced += 1
        self._calls.append(call)
        self._deltas.append(ToolCallDelta(call.index, call.id, call.name, "".join(call.pieces)))

    def _write(self, text: str) -> None:
        assert self._open and self._open.filter
        self._open.filter.push(text)

    def _deliver(self, call: _Call, text: str) -> None:
        call.pieces.append(text)
        if not (call.id and text):
            return
        if self._deltas:
            last = self._deltas[-1]
            self._deltas[-1] = ToolCallDelta(call.index, last.id, last.name, last.arguments + text)
        else:
            self._deltas.append(ToolCallDelta(call.index, None, None, text))
