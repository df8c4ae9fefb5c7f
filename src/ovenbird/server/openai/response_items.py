"""The input items of /v1/responses, as chat messages."""

from collections.abc import Sequence
from typing import Literal

from pydantic import Field

from ovenbird.server import limits
from ovenbird.server.conversation import call_entry, content_of
from ovenbird.server.openai.content import Content, TextPart, neutral_content, parts_of
from ovenbird.server.openai.response_tools import Tool, custom_arguments, joined_name
from ovenbird.server.request import Json, List, Shape, skip


class MessageItem(Shape):
    """One message of a conversation."""

    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class CallItem(Shape):
    """A function call in an earlier reply."""

    type: Literal["function_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str


class CustomCallItem(Shape):
    """A call of a custom tool in an earlier reply."""

    type: Literal["custom_tool_call"]
    call_id: str
    name: str
    namespace: str | None = None
    input: str


class CallOutputItem(Shape):
    """The result of one tool call."""

    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: Content


class ReasoningItem(Shape):
    """The reasoning of an earlier reply."""

    type: Literal["reasoning"]
    content: str | List[TextPart] | None = None


class ToolsItem(Shape):
    """Tools that were added in the course of the conversation."""

    type: Literal["additional_tools"]
    tools: List[Tool] = Field(max_length=limits.TOOLS)


class HostedCallItem(Shape):
    """A call that another server made. What it found is in the message that follows it."""

    type: Literal["web_search_call", "file_search_call", "code_interpreter_call", "mcp_list_tools"]


Item = MessageItem | CallItem | CustomCallItem | CallOutputItem | ReasoningItem | ToolsItem | HostedCallItem


def messages_of(items: Sequence[Item]) -> list[Json]:
    """A reply's reasoning, text and calls are separate items here, and one assistant message in a template."""
    messages: list[Json] = []

    def reply() -> Json:
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": []})
        return messages[-1]

    for item in items:
        match item:
            case ReasoningItem():
                reasoning = item.content or ""
                text = reasoning if isinstance(reasoning, str) else "".join(part.text for part in reasoning)
                reply()["reasoning_content"] = reply().get("reasoning_content", "") + text
            case CallItem() | CustomCallItem():
                arguments = item.arguments if isinstance(item, CallItem) else custom_arguments(item.input)
                call = call_entry(item.call_id, joined_name(item.namespace, item.name), arguments)
                reply().setdefault("tool_calls", []).append(call)
            case CallOutputItem():
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": neutral_content(item.output)})
            case MessageItem(role="assistant"):
                reply()["content"] += parts_of(item.content)
            case MessageItem():
                messages.append({"role": item.role, "content": neutral_content(item.content)})
            case HostedCallItem():
                skip("input item", item.type)
    for message in messages:
        if message["role"] == "assistant":
            message["content"] = content_of(message["content"])
    return messages
