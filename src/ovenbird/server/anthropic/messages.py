"""/v1/messages and /v1/messages/count_tokens"""

from collections.abc import Iterator
from typing import ClassVar, Literal

from pydantic import Field

from ovenbird import Engine
from ovenbird.server import limits
from ovenbird.server.anthropic.blocks import (
    BuiltInTool,
    ClientTool,
    TextBlock,
    ToolDefinition,
    ToolName,
    Turn,
    system_text,
)
from ovenbird.server.anthropic.events import MessageWriter
from ovenbird.server.conversation import ConversationRequest, Effort, Function, Placed, Schema, ToolMode, system_prompt
from ovenbird.server.errors import ApiError
from ovenbird.server.generate import generate, render
from ovenbird.server.request import Answer, Json, List, Shape, skip
from ovenbird.server.served import Served

_MODES: dict[str, ToolMode] = {"auto": "auto", "any": "required", "none": "none"}


class ToolChoice(Shape):
    """The rule for whether the model calls a tool, and which."""

    type: Literal["auto", "any", "none", "tool"]
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class OutputFormat(Shape):
    """The JSON Schema that the answer must fit."""

    type: Literal["json_schema"]
    value: Schema = Field(alias="schema")


class OutputConfig(Shape):
    """The effort and the format that the answer should have."""

    effort: Effort | None = None
    format: OutputFormat | None = None


class MessagesRequest(ConversationRequest):
    """A request for the next message of a conversation."""

    INPUT = "messages"
    HARMLESS = ConversationRequest.HARMLESS | {
        *("cache_control", "context_management", "diagnostics", "inference_geo", "speed"),
        *("user_profile_id", "workspace_id"),
    }
    NEUTRAL: ClassVar = {**ConversationRequest.NEUTRAL, "container": None, "mcp_servers": [], "thread": None, "n": 1}
    SHAPED_FIELDS: ClassVar = {"json_schema": "output_config", "continue_final_message": "messages"}
    DEFAULTS: ClassVar = {"template_options": {"enable_thinking": False}}  # Here a model thinks only when asked to.

    messages: List[Turn] = Field(
        min_length=1, max_length=limits.MESSAGES, examples=[[{"role": "user", "content": "Hello"}]]
    )
    system: str | List[TextBlock] = ""
    tools: List[ClientTool | BuiltInTool] = Field([], max_length=limits.TOOLS)
    tool_choice: ToolChoice = ToolChoice(type="auto")
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # the name that `output_config.format` had as a beta

    async def respond(self, served: Served[Engine]) -> Answer:
        settings = self.settings(served.settings)
        writer = MessageWriter(served.name, settings.get("max_tokens"), self.dropped_fields)
        async with generate(served, [await served.run(self.chat, served.runner)], settings) as replies:
            if not self.stream:
                (reply,) = await replies.finished()
                yield writer.whole(reply)
                return
            yield writer.start(len(replies.prompt_tokens[0]))
            async for _, chunk in replies:
                for event in writer.events(chunk):
                    yield event

    def heartbeat(self) -> Json:
        return {"type": "ping"}

    def placed_messages(self) -> Iterator[Placed]:
        yield from system_prompt(system_text(self.system))
        for place, turn in enumerate(self.messages):
            yield from (Placed(message, [place]) for message in turn.messages())

    def shaped_settings(self) -> Json:
        shape = self.output_config.format or self.output_format
        last = next((said[-1] for turn in reversed(self.messages) if (said := list(turn.messages()))), {"role": ""})
        return {
            "json_schema": shape.value if shape else None,
            "continue_final_message": (last["role"] == "assistant" and "tool_calls" not in last) or None,
            **self.reasoning_settings(self.output_config.effort),
            **self._tool_settings(),
        }

    def _functions(self) -> list[Function]:
        """The tools that are on offer after every addition and removal."""
        added: dict[str, ClientTool] = {}
        withdrawn: set[str] = set()
        for change in (change for turn in self.messages for change in turn.tool_changes):
            match change.tool:
                case ToolName(type="tool_reference", name=name) if change.type == "tool_removal":
                    withdrawn.add(name)
                case ToolName(type="tool_reference", name=name):
                    withdrawn.discard(name)
                case ToolDefinition(definition=ClientTool(name=name) as tool) if change.type == "tool_addition":
                    added[name] = tool
                    withdrawn.discard(name)
        tools = []
        for declared in self.tools:
            if isinstance(declared, BuiltInTool):
                skip("hosted tool", declared.type)
            elif declared.name not in added:
                tools.append(declared)
        functions = [tool.function() for tool in (*tools, *added.values()) if tool.name not in withdrawn]
        if len(functions) > limits.TOOLS:
            raise ApiError(f"{len(functions):,} tools are over the limit of {limits.TOOLS}", field="messages")
        return functions

    def _tool_settings(self) -> Json:
        functions = self._functions()
        choice = self.tool_choice
        if choice.type == "tool":
            settings = self.named_tool_settings(functions, choice.name)
        else:
            settings = self.tool_settings(functions, _MODES[choice.type])
        return settings | {"parallel_tool_calls": False} if choice.disable_parallel_tool_use else settings


class CountTokensRequest(MessagesRequest):
    """A request for the length of a conversation's prompt."""

    @property
    def streams(self) -> bool:
        return False

    async def respond(self, served: Served[Engine]) -> Answer:
        chat = await served.run(self.chat, served.runner)
        yield {"input_tokens": len(await render(served, chat.messages, self.settings(served.settings)))}
