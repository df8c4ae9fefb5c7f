"""/api/chat"""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from ovenbird import Reply
from ovenbird.server import limits
from ovenbird.server.conversation import Function, Placed, call_entry, parsed_arguments
from ovenbird.server.ollama.request import OllamaRequest, content_with_images
from ovenbird.server.request import Json, List, Shape, filled


def _lower(role: Any) -> Any:
    return role.lower() if isinstance(role, str) else role


class OllamaCalledFunction(Shape):
    """The name and arguments of a tool call."""

    name: str
    arguments: Json | str | None = None


class OllamaToolCall(Shape):
    """A tool call in an earlier reply."""

    id: str | None = None
    function: OllamaCalledFunction


class OllamaMessage(Shape):
    """One message. Its pictures are bare base64."""

    role: Annotated[Literal["system", "developer", "user", "assistant", "tool", "thinking"], BeforeValidator(_lower)]
    content: str | None = None
    thinking: str | None = None
    images: List[str] | None = None
    tool_calls: List[OllamaToolCall] | None = None
    tool_name: str | None = None
    tool_call_id: str | None = None


class OllamaTool(Shape):
    """A tool that the model may call."""

    function: Function


class OllamaChatRequest(OllamaRequest):
    """A request for the next message of a conversation."""

    INPUT = "messages"

    messages: List[OllamaMessage] = Field(
        [], max_length=limits.MESSAGES, examples=[[{"role": "user", "content": "Hello"}]]
    )
    tools: List[OllamaTool] = Field([], max_length=limits.TOOLS)

    @property
    def has_input(self) -> bool:
        return bool(self.messages)

    def placed_messages(self) -> Iterator[Placed]:
        """Calls and results need have no ids here, and templates want them, so they are paired by name and order."""
        unanswered: dict[str, str] = {}  # each call's tool, by the call's id
        for place, message in enumerate(self.messages):
            if message.role == "thinking":  # Continue's record of earlier reasoning, which Ollama passes over too
                continue
            calls = [
                call_entry(call.id or f"call_{place}_{index}", call.function.name, call.function.arguments or {})
                for index, call in enumerate(message.tool_calls or ())
            ]
            extras = filled(reasoning_content=message.thinking, tool_calls=calls)
            if message.role == "assistant":
                unanswered = {call["id"]: call["function"]["name"] for call in calls}
            elif message.role == "tool":
                fitting = (call_id for call_id, name in unanswered.items() if message.tool_name in (None, "", name))
                call_id = message.tool_call_id or next(fitting, "")
                extras |= filled(tool_call_id=call_id, name=unanswered.pop(call_id, message.tool_name))
            content = content_with_images(message.content or "", message.images)
            yield Placed({"role": message.role, "content": content, **extras}, [place])

    def shaped_settings(self) -> Json:
        last = self.messages[-1]
        return {
            **super().shaped_settings(),
            "continue_final_message": (last.role == "assistant" and not last.tool_calls) or None,
            **self.tool_settings([tool.function for tool in self.tools], "auto"),
        }

    def content(self, text: str = "", reasoning: str = "", reply: Reply | None = None) -> Json:
        """A call's arguments are an object here, so one that was cut short cannot be sent."""
        calls = [
            {"id": call.id, "function": {"index": index, "name": call.name, "arguments": arguments}}
            for index, call in enumerate(reply.tool_calls if reply else ())
            if (arguments := parsed_arguments(call)) is not None
        ]
        return {"message": {"role": "assistant", "content": text, **filled(thinking=reasoning, tool_calls=calls)}}
