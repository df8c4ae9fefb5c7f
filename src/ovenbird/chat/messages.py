"""Chat messages in OpenAI's form, checked and reduced to one shape."""

import json
from collections.abc import Mapping
from typing import Any

from ovenbird.base.errors import InputError
from ovenbird.results import ToolCall
from ovenbird.vocabulary.vocabulary import check_text

Message = dict[str, Any]

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}


def check_message(message: Any) -> Message:
    """A copy with a `role`, a string as `content`, and whichever of the optional fields have a value."""
    if not isinstance(message, Mapping):
        raise InputError(f"a message must be a mapping with a role and content, not {message!r:.80}")
    role = message.get("role")
    if not isinstance(role, str) or role not in _ROLES:
        raise InputError(f"a message's role must be one of {', '.join(_ROLES)}, not {role!r:.80}")
    content = message.get("content")
    text = "" if content is None and role == "assistant" else _content(content)
    checked: Message = {"role": _ROLES[role], "content": text}
    optional = {
        "reasoning_content": message.get("reasoning_content") or message.get("reasoning"),
        "name": message.get("name"),
        "tool_call_id": message.get("tool_call_id"),
    }
    checked |= {key: _text(value, key) for key, value in optional.items() if value not in (None, "")}
    if calls := message.get("tool_calls"):
        if role != "assistant" or not isinstance(calls, list | tuple):
            raise InputError("tool_calls must be a list, and only an assistant's message can have it")
        checked["tool_calls"] = [_call(call, index) for index, call in enumerate(calls)]
    return checked


def _text(value: Any, field: str) -> str:
    if not isinstance(value, str):
        raise InputError(f"a message's {field} must be a string, not {value!r:.80}")
    check_text(value)
    return value


def _content(content: Any) -> str:
    if not isinstance(content, list | tuple):
        return _text(content, "content")
    for part in content:
        if not isinstance(part, Mapping) or part.get("type") != "text":
            kind = part.get("type") if isinstance(part, Mapping) else part
            raise InputError(f"a message's content can have parts of type 'text' only, not {kind!r:.80}")
    return "".join(_text(part.get("text"), "text part") for part in content)


def _call(call: Any, index: int) -> dict[str, Any]:
    call = vars(call) if isinstance(call, ToolCall) else call
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping):
        raise InputError(
            f'tool_calls[{index}] must be like {{"id": ..., "function": {{"name": ..., "arguments": ...}}}}'
        )
    arguments = function.get("arguments") or "{}"
    if isinstance(arguments, Mapping):
        try:
            arguments = json.dumps(dict(arguments), ensure_ascii=False)
        except (TypeError, ValueError, RecursionError) as error:
            raise InputError(f"the arguments of tool_calls[{index}] must be JSON ({error})") from None
    return {
        "id": _text(call.get("id") or f"call_{index}", "tool call id"),
        "type": "function",
        "function": {"name": _text(function.get("name"), "tool name"), "arguments": _text(arguments, "tool arguments")},
    }
