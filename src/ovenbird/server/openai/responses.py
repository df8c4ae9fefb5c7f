"""/v1/responses. Nothing is stored, so each request brings its whole conversation."""

import time
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from ovenbird.server import limits
from ovenbird.server.catalog import Catalog
from ovenbird.server.errors import ApiError
from ovenbird.server.openai.conversation import (
    Content,
    ConversationRequest,
    Effort,
    FormatType,
    Function,
    Schema,
    ToolMode,
    format_settings,
    text_of,
)
from ovenbird.server.openai.request import Answer, Json, List, Shape, new_id
from ovenbird.server.openai.response_events import ResponseWriter


class MessageItem(Shape):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class CallItem(Shape):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class CallOutputItem(Shape):
    type: Literal["function_call_output"]
    call_id: str
    output: Content


class ReasoningItem(Shape):
    type: Literal["reasoning"]
    content: Content | None = None


Item = MessageItem | CallItem | CallOutputItem | ReasoningItem


class _OfTypeFunction(Shape):
    type: Literal["function"]


class FunctionTool(Function, _OfTypeFunction):
    """`type` is checked first, so that a built-in tool is refused for what it is, not for lacking a name."""


class AllowedTools(Shape):
    type: Literal["allowed_tools"]
    mode: ToolMode
    tools: List[FunctionTool]


class Format(Shape):
    type: FormatType = "text"
    name: str | None = None
    value: Schema | None = Field(None, alias="schema")


class Text(Shape):
    format: Format = Format(schema=None)
    verbosity: Literal["medium"] | None = None


class Reasoning(Shape):
    effort: Effort | None = None


class ResponseRequest(ConversationRequest):
    INPUT = "input"
    HARMLESS = ConversationRequest.HARMLESS - {"metadata"} | {"stream_options", "max_tool_calls", "client_metadata"}
    NEUTRAL: ClassVar = {**ConversationRequest.NEUTRAL, "background": False}
    RENAMED: ClassVar = {
        "max_tokens": "max_output_tokens",
        "json_schema": "text",
        "template_options": "chat_template_kwargs",
    }

    input: str | Annotated[List[Item], Field(min_length=1, max_length=limits.MESSAGES)] = Field(examples=["Hello"])
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    include: List[str] = Field([])
    metadata: dict[str, str] = Field({}, fail_fast=True)
    reasoning: Reasoning = Reasoning()
    text: Text = Text()
    tools: List[FunctionTool] = Field([], max_length=limits.TOOLS)
    tool_choice: ToolMode | FunctionTool | AllowedTools = "auto"
    truncation: Literal["auto", "disabled"] = "disabled"

    async def answer(self, catalog: Catalog) -> Answer:
        served, messages = catalog.find(self.model, "chat"), self.messages()
        writer = ResponseWriter(self._described(served.name))
        async with self.generating(catalog, served, [tuple(messages)], self._settings()) as chunks:
            events = writer.events(chunk async for _, chunk in chunks)
            try:
                async for event in events:
                    if self.stream:
                        yield event
            except Exception as error:
                if not self.stream:
                    raise
                yield writer.failure(ApiError.of(error))
        if not self.stream:
            yield writer.response

    def messages(self) -> list[Json]:
        """A reply's reasoning, text and calls are separate items here, and one assistant message in a template."""
        messages: list[Json] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        if isinstance(self.input, str):
            return [*messages, {"role": "user", "content": self.input}]

        def reply() -> Json:
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": ""})
            return messages[-1]

        for item in self.input:
            match item:
                case ReasoningItem():
                    reply()["reasoning_content"] = text_of(item.content)
                case CallItem():
                    call = {"name": item.name, "arguments": item.arguments}
                    reply().setdefault("tool_calls", []).append({"id": item.call_id, "function": call})
                case CallOutputItem():
                    messages.append({"role": "tool", "tool_call_id": item.call_id, "content": text_of(item.output)})
                case MessageItem(role="assistant"):
                    reply()["content"] += text_of(item.content)
                case MessageItem():
                    messages.append({"role": item.role, "content": text_of(item.content)})
        return messages

    def _settings(self) -> Json:
        wants_logprobs = "message.output_text.logprobs" in self.include or self.top_logprobs
        return {
            "max_tokens": self.max_output_tokens,
            "logprobs": self.top_logprobs or 0 if wants_logprobs else None,
            "overflow": "drop_oldest" if self.truncation == "auto" else None,
            **format_settings(self.text.format.type, self.text.format.value),
            **self.template_settings(self.reasoning.effort),
            **self._tool_settings(),
        }

    def _tool_settings(self) -> Json:
        match self.tool_choice:
            case FunctionTool(name=name):
                return self.named_tool_settings(self.tools, name)
            case AllowedTools(mode=mode, tools=allowed):
                return self.tool_settings(self.tools, mode, [tool.name for tool in allowed])
            case mode:
                return self.tool_settings(self.tools, mode)

    def _described(self, model: str) -> Json:
        """A response repeats the request that it answers."""
        repeated = {"instructions", "max_output_tokens", "temperature", "top_p"}
        nested = {"metadata", "parallel_tool_calls", "reasoning", "text", "tool_choice", "tools", "truncation"}
        return {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "store": False,
            **self.model_dump(include=repeated),
            **self.model_dump(include=nested, by_alias=True, exclude_none=True),
        }
