"""The ways in which models write tool calls: how to read each as it arrives, and how to write it."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from ovenbird.chat.formats.parameters import Parameter
from ovenbird.chat.formats.scanner import Reading, Scanner, Write, discard
from ovenbird.chat.tools import TOOL_NAME, Toolset

_NAME = re.compile(r"[\w.:/-]*")
_KEY = re.compile(r"[^>\n]*")
_LLAMA3_SIGNS = re.compile(r'<\|python_tag\|>|>ipython<|\{"name": [^,]{0,80}, "parameters": ')
_ARGUMENT_KEYS = ("arguments", "parameters")


class CallSink(Protocol):
    toolset: Toolset

    def begin(self, name: str) -> Write:
        """Announce a call, after which there is no going back. Its arguments go to the function returned."""


@dataclass(frozen=True)
class ToolSyntax:
    """`read` starts just after `opener`, and returns false if no call follows. With `bare`, a call may also come
    without the opener, as the whole answer. `write` takes a name and arguments.
    """

    name: str
    opener: str
    read: Callable[[Scanner, CallSink], Reading[bool]]
    write: Callable[[str, Any], str]
    bare: bool = False


def _dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _read_value(scanner: Scanner) -> Reading[Any]:
    """None if it is not JSON, or cannot be written as JSON again, like NaN or half a surrogate pair."""
    pieces: list[str] = []
    yield from scanner.json_value(pieces.append)
    try:
        value = json.loads("".join(pieces))
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except (ValueError, RecursionError):
        return None
    return value


def _read_json_call(scanner: Scanner, sink: CallSink, is_name: Callable[[str], Any]) -> Reading[bool]:
    """{"name": ..., "arguments": {...}}, in any order. Arguments that follow the name are passed on as they come."""
    name, arguments, begun = "", {}, False
    more = yield from scanner.expect("{")
    while more:
        key = yield from _read_value(scanner)
        if not isinstance(key, str) or not (yield from scanner.expect(":")):
            return begun
        yield from scanner.skip_space()
        if key in _ARGUMENT_KEYS and name and not begun and (yield from scanner.peek()) == "{":
            begun = True
            yield from scanner.json_value(sink.begin(name))
        elif key == "name":
            name = yield from _read_value(scanner)
            if not isinstance(name, str) or not is_name(name):
                return begun
        elif key in _ARGUMENT_KEYS:
            arguments = yield from _read_value(scanner)
        else:
            yield from _read_value(scanner)
        more = yield from scanner.expect(",")
    closed = yield from scanner.expect("}")
    if begun or not (closed and name and isinstance(arguments, dict | str)):
        return begun
    sink.begin(name)(arguments if isinstance(arguments, str) else _dump(arguments))
    return True


def _read_closing(scanner: Scanner, tag: str) -> Reading[None]:
    """Move past a closing tag, or as much of it as the reply has room for."""
    for character in tag:
        if not (yield from scanner.expect(character)):
            return


def _read_hermes(scanner: Scanner, sink: CallSink) -> Reading[bool]:
    found = yield from _read_json_call(scanner, sink, TOOL_NAME.fullmatch)
    if found:
        yield from _read_closing(scanner, "</tool_call>")
    return found


def _read_llama3(scanner: Scanner, sink: CallSink) -> Reading[bool]:
    """Nothing marks these as calls, so JSON that names none of the tools is an answer."""
    is_name = sink.toolset.allowed.__contains__
    found = yield from _read_json_call(scanner, sink, is_name)
    while found:
        yield from scanner.expect(";")
        if not (yield from scanner.attempt(_read_json_call(scanner, sink, is_name))):
            break
    return found


def _read_mistral(scanner: Scanner, sink: CallSink) -> Reading[bool]:
    """A JSON list of calls, or in later models NAME[CALL_ID]ID[ARGS]{...}, where the id is optional."""
    if (yield from scanner.expect("[")):
        found = more = yield from _read_json_call(scanner, sink, TOOL_NAME.fullmatch)
        while more and (yield from scanner.expect(",")):
            more = yield from _read_json_call(scanner, sink, TOOL_NAME.fullmatch)
        yield from scanner.expect("]")
        return found
    name = yield from scanner.word(_NAME)
    if (yield from scanner.expect("[CALL_ID]")):
        yield from scanner.word(_NAME)
    if not (name and (yield from scanner.expect("[ARGS]"))):
        return False
    yield from scanner.json_value(sink.begin(name))
    return True


def _read_qwen35(scanner: Scanner, sink: CallSink) -> Reading[bool]:
    if not (yield from scanner.expect("<function=")):
        return False
    name = yield from scanner.word(_NAME)
    if not (name and (yield from scanner.take(">"))):
        return False
    tool, write, separator = sink.toolset.allowed.get(name), sink.begin(name), ""
    write("{")
    while (yield from scanner.expect("<parameter=")):
        key = yield from scanner.word(_KEY)
        if not (yield from scanner.take(">")):
            break
        write(f"{separator}{_dump(key)}: ")
        if not (yield from _read_parameter(scanner, Parameter.of(key, tool.parameters if tool else {}), write)):
            return True
        separator = ", "
    # A call that was cut short must not look whole.
    if (yield from scanner.take("</function>")):
        write("}")
        yield from _read_closing(scanner, "</tool_call>")
    elif (yield from scanner.until("</tool_call>", discard)):
        write("}")
    return True


def _read_parameter(scanner: Scanner, parameter: Parameter, write: Write) -> Reading[bool]:
    """The value stands between two newlines, which are no part of it. Text is passed on as it comes."""
    held = ""

    def add(text: str) -> None:
        nonlocal held
        held += text
        if parameter.is_text:
            write(_dump(held.removesuffix("\n"))[1:-1])
            held = "\n" * held.endswith("\n")

    yield from scanner.take("\n")
    write('"' * parameter.is_text)
    if closed := (yield from scanner.until("</parameter>", add)):
        write('"' if parameter.is_text else parameter.to_json(held.removesuffix("\n")))
    return closed


def _write_qwen35(name: str, arguments: Any) -> str:
    items = arguments.items() if isinstance(arguments, dict) else ()
    written = ((key, value if isinstance(value, str) else _dump(value)) for key, value in items)
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in written)
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


HERMES = ToolSyntax(
    "hermes",
    "<tool_call>",
    _read_hermes,
    lambda name, arguments: f"<tool_call>\n{_dump({'name': name, 'arguments': arguments})}\n</tool_call>",
)
QWEN35 = ToolSyntax("qwen35", "<tool_call>", _read_qwen35, _write_qwen35)
LLAMA3 = ToolSyntax(
    "llama3",
    "<|python_tag|>",
    _read_llama3,
    lambda name, arguments: _dump({"name": name, "parameters": arguments}),
    bare=True,
)
MISTRAL_LIST = ToolSyntax(
    "mistral-list",
    "[TOOL_CALLS]",
    _read_mistral,
    lambda name, arguments: "[TOOL_CALLS]" + _dump([{"name": name, "arguments": arguments}]),
)
MISTRAL = ToolSyntax(
    "mistral", "[TOOL_CALLS]", _read_mistral, lambda name, arguments: f"[TOOL_CALLS]{name}[ARGS]{_dump(arguments)}"
)


def detect_syntax(template: str) -> ToolSyntax | None:
    """The syntax that a template's source teaches or writes, if it is one of ours."""
    if "<tool_call>" in template:
        if "<function=" in template:
            return QWEN35
        return None if "<arg_key>" in template or "<invoke" in template else HERMES
    if "[TOOL_CALLS]" in template:
        return MISTRAL if "[ARGS]" in template else MISTRAL_LIST
    return LLAMA3 if _LLAMA3_SIGNS.search(template) and "<function=" not in template else None
