"""Writing calls as a model would, for templates that cannot."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from ovenbird.chat.formats.format import Arguments, CallFormat, GemmaArguments, PythonArguments, TaggedArguments
from ovenbird.chat.formats.markers import COUNT, NAME, WORD, plainest


def write_calls(format: CallFormat, calls: Iterable[tuple[str, Mapping[str, Any]]]) -> str:
    """`calls` are pairs of a name and arguments."""
    separator = f"{format.closer}\n{format.opener}" if format.separator is None else format.separator
    written = []
    for index, (name, arguments) in enumerate(calls):
        before = (separator if index else format.opener) + format.head
        written.append(_filled(before, index).replace(NAME, name))
        written.append(_write_arguments(format.arguments, arguments))
        written.append(_filled(format.tail, index))
    return "".join(written) + format.closer


def _filled(marker: str, index: int) -> str:
    return plainest(marker).replace(COUNT, str(index)).replace(WORD, f"call{index:05}")


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _write_arguments(style: Arguments, arguments: Mapping[str, Any]) -> str:
    match style:
        case TaggedArguments():
            return "".join(_write_tagged(style, key, value) for key, value in arguments.items())
        case PythonArguments():
            return "(" + ", ".join(f"{key}={_write_python(value)}" for key, value in arguments.items()) + ")"
        case GemmaArguments():
            return _write_gemma(style.quote, arguments)
    return to_json(arguments)


def _write_tagged(style: TaggedArguments, key: str, value: Any) -> str:
    if isinstance(value, str):
        return style.key_opener + key + style.value_opener + value + style.value_closer
    opener = style.other_opener.replace(WORD, "json") or style.value_opener
    return style.key_opener + key + opener + to_json(value) + style.value_closer


def _write_python(value: Any) -> str:
    return to_json(value) if isinstance(value, str) else repr(value)


def _write_gemma(quote: str, value: Any) -> str:
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{_write_gemma(quote, item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(_write_gemma(quote, item) for item in value) + "]"
    return quote + value + quote if isinstance(value, str) else to_json(value)
