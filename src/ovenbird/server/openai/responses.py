"""/v1/responses. Nothing is stored, so each request brings its whole conversation."""

import time
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from ovenbird import ContextOverflowError, Engine
from ovenbird.server import limits
from ovenbird.server.conversation import ConversationRequest, Placed, Schema, ToolMode, TopLogprobs, system_prompt
from ovenbird.server.generate import generate
from ovenbird.server.openai.content import FormatType, Verbosity, format_settings
from ovenbird.server.openai.response_events import ResponseWriter
from ovenbird.server.openai.response_items import Item, ToolsItem, messages_of
from ovenbird.server.openai.response_tools import Tool, Toolbox
from ovenbird.server.request import Answer, Json, List, Shape, new_id
from ovenbird.server.served import Served

_OVERFLOWS: dict[str | None, str] = {"auto": "drop_oldest", "disabled": "error"}


class NamedTool(Shape):
    """A `tool_choice` that names one tool."""

    type: Literal["function", "custom"]
    name: str
    namespace: str | None = None


class AllowedTools(Shape):
    """A `tool_choice` that narrows the tools."""

    type: Literal["allowed_tools"]
    mode: ToolMode
    tools: List[NamedTool]


class Format(Shape):
    """The format of the answer: text, any JSON object, or JSON in a schema."""

    type: FormatType = "text"
    name: str | None = None
    value: Schema | None = Field(None, alias="schema")


class Text(Shape):
    """The options for the answer's text."""

    format: Format = Format(schema=None)
    verbosity: Verbosity | None = None  # a hint that only OpenAI's own models were trained to follow


class ResponseRequest(ConversationRequest):
    """A request for a model's response to a list of input items."""

    INPUT = "input"
    HARMLESS = ConversationRequest.HARMLESS | {"stream_options", "max_tool_calls"}
    NEUTRAL: ClassVar = {
        **ConversationRequest.NEUTRAL,
        "background": False,
        "previous_response_id": "",
        "conversation": None,
        "prompt": None,
        "moderation": None,
        "n": 1,
    }
    SHAPED_FIELDS: ClassVar = {"json_schema": "text"}

    input: str | Annotated[List[Item], Field(min_length=1, max_length=limits.MESSAGES)] = Field(examples=["Hello"])
    instructions: str | None = None
    include: List[str] = Field([])
    metadata: dict[str, str] = Field({}, fail_fast=True)
    text: Text = Text()
    top_logprobs: TopLogprobs | None = None
    tools: List[Tool] = Field([], max_length=limits.TOOLS)
    tool_choice: ToolMode | NamedTool | AllowedTools = "auto"
    truncation: Literal["auto", "disabled"] | None = None
    client_metadata: Any = None  # Only Codex sends it.

    _writer: ResponseWriter | None = None

    async def respond(self, served: Served[Engine]) -> Answer:
        settings = self.settings(served.settings)
        writer = ResponseWriter(self._described(served.name, settings), self._toolbox, self.dropped_fields)
        chat = await served.run(self.chat, served.runner)
        try:
            async with generate(served, [chat], settings) as replies:
                self._writer = writer
                async for event in writer.events(chunk async for _, chunk in replies):
                    if self.stream:
                        yield event
        except Exception as error:
            # Codex compacts its conversation after an overflow only if that comes as an event, and not as a 400.
            is_for_codex = isinstance(error, ContextOverflowError) and self.client_metadata is not None
            if not (self.stream and (self._writer or is_for_codex)):
                raise
            yield writer.failure(self.blame(error))
        if not self.stream:
            yield writer.response

    def heartbeat(self) -> Json | None:
        """Codex gives up on a stream that has no event for five minutes, and does not count comments."""
        return self._writer.still_in_progress() if self._writer else None

    def placed_messages(self) -> list[Placed]:
        system = system_prompt(self.instructions)
        if isinstance(self.input, str):
            return [*system, Placed({"role": "user", "content": self.input})]
        return [*system, *messages_of(self.input)]

    def shaped_settings(self) -> Json:
        wants_logprobs = "message.output_text.logprobs" in self.include or self.top_logprobs
        return {
            "logprobs": self.top_logprobs or 0 if wants_logprobs else None,
            "overflow": _OVERFLOWS.get(self.truncation),
            **format_settings(self.text.format.type, self.text.format.value),
            **self.reasoning_settings(),
            **self._tool_settings(),
        }

    @cached_property
    def _toolbox(self) -> Toolbox:
        items = self.input if isinstance(self.input, list) else []
        return Toolbox([*self.tools, *(tool for item in items if isinstance(item, ToolsItem) for tool in item.tools)])

    def _tool_settings(self) -> Json:
        toolbox = self._toolbox
        match self.tool_choice:
            case NamedTool(name=name, namespace=namespace):
                return self.named_tool_settings(toolbox.offers, toolbox.function_name(name, namespace))
            case AllowedTools(mode=mode, tools=allowed):
                names = [toolbox.function_name(tool.name, tool.namespace) for tool in allowed]
                return self.tool_settings(toolbox.offers, mode, names)
            case mode:
                return self.tool_settings(toolbox.offers, mode)

    def _described(self, model: str, settings: Json) -> Json:
        """A response repeats the request that it answers."""
        repeated = {"instructions", "max_output_tokens", "temperature", "top_p"}
        nested = {"metadata", "parallel_tool_calls", "reasoning", "text", "tool_choice", "tools"}
        return {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "store": False,
            "truncation": "auto" if settings.get("overflow") == "drop_oldest" else "disabled",
            **self.model_dump(include=repeated),
            **self.model_dump(include=nested, by_alias=True, exclude_none=True),
        }
