"""Fitting tools, calls and results to what a template can render."""

import hashlib
import json
import re
from typing import Any

from ovenbird.chat.formats.tool_syntaxes import HERMES, LLAMA3, MISTRAL, MISTRAL_LIST, detect_syntax
from ovenbird.chat.messages import Message

_INSTRUCTIONS = """You can call these tools:

{tools}

To call one, reply in this form, and wait for its result:

{example}

If none of them helps, answer as usual."""
_MISTRAL_ID = re.compile("[A-Za-z0-9]{9}")


class ToolPrompt:
    """What the template cannot render is written into the text of the messages.

    A template whose syntax we cannot read is told nothing of tools, lest the model answer in that syntax.
    """

    def __init__(self, template: str) -> None:
        syntax = detect_syntax(template)
        self.syntax = syntax or HERMES
        self.lists_tools = bool(syntax and re.search(r"\btools\b", template))
        self._writes_calls = bool(syntax and "tool_calls" in template)
        self._writes_results = bool(syntax and re.search("""['"](tool|ipython)['"]""", template)) or self._writes_calls
        # Most templates take arguments as an object; a few join them to other strings.
        self._wants_text = bool(re.search(r"\+ *[\w.\[\]'\"]*arguments['\"\]]* *\+", template))

    def decode_arguments(self, message: Message) -> Message:
        """Arguments that are not a JSON object, because the call was cut short, go under the key "arguments"."""
        if "tool_calls" not in message or (self._wants_text and self._writes_calls):
            return message
        calls = [{**call, "function": _with_decoded(call["function"])} for call in message["tool_calls"]]
        return {**message, "tool_calls": calls}

    def fit(self, messages: list[Message], tools: list[Any] | None) -> list[Message]:
        if not self._writes_calls:
            messages = [self._fold_calls(message) for message in messages]
        elif self.syntax is LLAMA3:
            messages = [single for message in messages for single in _one_call_each(message)]
        elif self.syntax in (MISTRAL, MISTRAL_LIST):
            messages = [_with_mistral_ids(message) for message in messages]
        if not self._writes_results:
            messages = _fold_results(messages)
        return self._describe(tools, messages) if tools and not self.lists_tools else messages

    def _describe(self, tools: list[Any], messages: list[Message]) -> list[Message]:
        """No system message is made up: that would displace the template's own, or be refused by it."""
        listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        text = _INSTRUCTIONS.format(tools=listing, example=self.syntax.write("TOOL_NAME", {"PARAMETER": "VALUE"}))
        first, *rest = messages
        parts = (first["content"], text) if first["role"] == "system" else (text, first["content"])
        return [{**first, "content": "\n\n".join(filter(None, parts))}, *rest]

    def _fold_calls(self, message: Message) -> Message:
        folded = dict(message)
        calls = [self.syntax.write(*call["function"].values()) for call in folded.pop("tool_calls", ())]
        return folded | {"content": "\n".join(filter(None, [message["content"], *calls]))}


def _with_decoded(function: dict[str, Any]) -> dict[str, Any]:
    try:
        arguments = json.loads(function["arguments"])
    except (ValueError, RecursionError):
        arguments = None
    return {**function, "arguments": arguments if isinstance(arguments, dict) else {"arguments": function["arguments"]}}


def _one_call_each(message: Message) -> list[Message]:
    return [{**message, "tool_calls": [call]} for call in message.get("tool_calls", ())] or [message]


def _with_mistral_ids(message: Message) -> Message:
    """Mistral's templates refuse any id but nine letters and digits."""

    def fitted(call_id: str) -> str:
        return call_id if _MISTRAL_ID.fullmatch(call_id) else hashlib.sha256(call_id.encode()).hexdigest()[:9]

    if message["role"] == "tool":
        return {**message, "tool_call_id": fitted(message.get("tool_call_id", ""))}
    if "tool_calls" in message:
        return {**message, "tool_calls": [{**call, "id": fitted(call["id"])} for call in message["tool_calls"]]}
    return message


def _fold_results(messages: list[Message]) -> list[Message]:
    """Results become part of a user's turn. Neighbours are joined, since many templates insist on alternation."""
    turns: list[tuple[Message, list[str]]] = []
    previous_role = None
    for message in messages:
        role, content = message["role"], message["content"]
        if role == "tool":
            message, content = {"role": "user"}, f"<tool_response>\n{content}\n</tool_response>"
        if previous_role == "tool" and message["role"] == "user":
            turns[-1][1].append(content)
        else:
            turns.append((message, [content]))
        previous_role = role
    return [{**message, "content": "\n".join(parts)} for message, parts in turns]
