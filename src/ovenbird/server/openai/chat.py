"""/v1/chat/completions"""

from collections.abc import Iterator
from typing import ClassVar, Literal, Self

from pydantic import AliasChoices, Field, model_validator

from ovenbird import Chunk, Engine, Reply, ToolCallDelta
from ovenbird.server import limits
from ovenbird.server.errors import ApiError
from ovenbird.server.openai.choices import ChoicesRequest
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
from ovenbird.server.openai.generation import Prompt, logprob_entries, text_logprobs
from ovenbird.server.openai.request import Json, List, Shape


class CalledFunction(Shape):
    name: str
    arguments: str | Json


class ToolCall(Shape):
    id: str
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(Shape):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content | None = None
    name: str | None = None
    reasoning_content: str | None = Field(None, validation_alias=AliasChoices("reasoning_content", "reasoning"))
    tool_calls: List[ToolCall] | None = None
    tool_call_id: str | None = None
    function_call: None = None
    audio: None = None

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if self.content is None and self.role != "assistant":
            raise ValueError(f"a {self.role} message needs content")
        return self


class Tool(Shape):
    type: Literal["function"]
    function: Function


class AllowedTools(Shape):
    mode: ToolMode
    tools: List[Tool]


class AllowedToolsChoice(Shape):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class NamedSchema(Shape):
    value: Schema | None = Field(None, alias="schema")


class ResponseFormat(NamedSchema):
    """llama-server also takes a schema right here, beside the type."""

    type: FormatType
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if self.type == "json_schema" and self.json_schema is None and self.value is None:
            raise ValueError("the type 'json_schema' needs the field json_schema")
        return self


class ChatRequest(ChoicesRequest, ConversationRequest):
    INPUT, ID_PREFIX, OBJECT, STREAMED_OBJECT = "messages", "chatcmpl-", "chat.completion", "chat.completion.chunk"
    NEUTRAL: ClassVar = {**ChoicesRequest.NEUTRAL, "modalities": ["text"], "verbosity": "medium"}
    RENAMED: ClassVar = {
        "max_tokens": "max_completion_tokens",
        "json_schema": "response_format",
        "template_options": "chat_template_kwargs",
    }

    messages: List[Message] = Field(
        min_length=1, max_length=limits.MESSAGES, examples=[[{"role": "user", "content": "Hello"}]]
    )
    max_completion_tokens: int | None = Field(None, ge=1)
    max_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    reasoning_effort: Effort | None = None
    response_format: ResponseFormat = ResponseFormat(type="text", schema=None)
    tools: List[Tool] = Field([], max_length=limits.TOOLS)
    tool_choice: ToolMode | Tool | AllowedToolsChoice = "auto"

    def prompts(self) -> list[Prompt]:
        messages = [
            message.model_dump(exclude={"content"}, exclude_none=True) | {"content": text_of(message.content)}
            for message in self.messages
        ]
        return [tuple(messages)]

    def settings(self) -> Json:
        if self.top_logprobs and not self.logprobs:
            raise ApiError("this needs logprobs to be true", param="top_logprobs")
        shape = self.response_format
        return {
            "max_tokens": self.max_completion_tokens or self.max_tokens,
            "logprobs": self.top_logprobs or 0 if self.logprobs else None,
            **format_settings(shape.type, (shape.json_schema or shape).value),
            **self.template_settings(self.reasoning_effort),
            **self._tool_settings(),
        }

    def choice(self, engine: Engine, index: int) -> "_ChatChoice":
        return _ChatChoice()

    def _tool_settings(self) -> Json:
        functions = [tool.function for tool in self.tools]
        match self.tool_choice:
            case Tool(function=function):
                return self.named_tool_settings(functions, function.name)
            case AllowedToolsChoice(allowed_tools=allowed):
                return self.tool_settings(functions, allowed.mode, [tool.function.name for tool in allowed.tools])
            case mode:
                return self.tool_settings(functions, mode)


class _ChatChoice:
    def opening(self) -> Iterator[Json]:
        yield {"delta": {"role": "assistant", "content": ""}}

    def pieces(self, chunk: Chunk) -> Iterator[Json]:
        calls = [_call_delta(call) for call in chunk.tool_calls]
        delta = _filled(reasoning_content=chunk.reasoning, content=chunk.text, tool_calls=calls)
        if delta or chunk.logprobs:
            yield {"delta": delta, "logprobs": _logprobs(chunk)}
        if chunk.reply:
            yield {"delta": {}, "finish_reason": chunk.reply.finish_reason}

    def whole(self, reply: Reply) -> Json:
        calls = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in reply.tool_calls
        ]
        message = {"role": "assistant", "content": reply.text or (None if calls else ""), "refusal": None}
        return {
            "message": message | _filled(reasoning_content=reply.reasoning, tool_calls=calls),
            "logprobs": _logprobs(reply),
            "finish_reason": reply.finish_reason,
        }


def _call_delta(call: ToolCallDelta) -> Json:
    opening = {"id": call.id, "type": "function"} if call.id else {}
    return {"index": call.index, **opening, "function": _filled(name=call.name) | {"arguments": call.arguments}}


def _logprobs(source: Chunk | Reply) -> Json | None:
    logprobs = text_logprobs(source)
    return None if logprobs is None else {"content": logprob_entries(logprobs), "refusal": None}


def _filled(**fields: object) -> Json:
    return {name: value for name, value in fields.items() if value}
