"""The input items of /v1/responses, as chat messages."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from ovenbird.server import limits
from ovenbird.server.conversation import Placed, Reasoning, Schema, call_entry, content_of
from ovenbird.server.openai.content import Content, FormatType, TextPart, neutral_content, parts_of
from ovenbird.server.openai.response_tools import Tool, ToolUpdate, custom_arguments, joined_name
from ovenbird.server.request import List, Shape, filled, skip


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


class Format(Shape):
    """The format of the answer: text, any JSON object, or JSON in a schema."""

    type: FormatType = "text"
    name: str | None = None
    value: Schema | None = Field(None, alias="schema")


class TextUpdate(Shape):
    """A new format for the answers."""

    format: Format


class UpdateItem(Shape):
    """A change of the request's reasoning, format or tools, from here on."""

    type: Literal["configuration_update"]
    reasoning: Reasoning | None = None
    text: TextUpdate | None = None
    tools: ToolUpdate | None = None


class ReferenceItem(Shape):
    """The id of an item in the output of a recent response, which it stands for."""

    type: Literal["item_reference"]
    id: str


def _typed(item: Any) -> Any:
    """An id with no type and no role is a reference."""
    is_bare = isinstance(item, dict) and "id" in item and item.get("type") is None and "role" not in item
    return item | {"type": "item_reference"} if is_bare else item


Item = (
    MessageItem | CallItem | CustomCallItem | CallOutputItem | ReasoningItem | ToolsItem | UpdateItem | HostedCallItem
)
InputItem = Annotated[Item | ReferenceItem, BeforeValidator(_typed)]


def messages_of(items: Sequence[Item], first_place: int = 0) -> Iterator[Placed]:
    """A reply's reasoning, text and calls are separate items here, and one assistant message in a template."""
    reply: dict[int, Item] = {}  # its items so far, by their places
    for place, item in enumerate(items, first_place):
        match item:
            case ReasoningItem() | CallItem() | CustomCallItem() | MessageItem(role="assistant"):
                reply[place] = item
            case CallOutputItem():
                yield from _joined(reply)
                content = neutral_content(item.output)
                yield Placed({"role": "tool", "tool_call_id": item.call_id, "content": content}, [place])
                reply = {}
            case MessageItem():
                yield from _joined(reply)
                yield Placed({"role": item.role, "content": neutral_content(item.content)}, [place])
                reply = {}
            case HostedCallItem():
                skip("input item", item.type)
    yield from _joined(reply)


def _joined(reply: Mapping[int, Item]) -> Iterator[Placed]:
    """The one message that a reply's items make, unless there are none."""
    reasoning = []
    parts = []
    calls = []
    for item in reply.values():
        match item:
            case ReasoningItem(content=str(text)):
                reasoning.append(text)
            case ReasoningItem(content=list(pieces)):
                reasoning += [piece.text for piece in pieces]
            case MessageItem():
                parts += parts_of(item.content)
            case CallItem() | CustomCallItem():
                arguments = item.arguments if isinstance(item, CallItem) else custom_arguments(item.input)
                calls.append(call_entry(item.call_id, joined_name(item.namespace, item.name), arguments))
    if reply:
        extras = filled(reasoning_content="".join(reasoning), tool_calls=calls)
        yield Placed({"role": "assistant", "content": content_of(parts), **extras}, list(reply))
