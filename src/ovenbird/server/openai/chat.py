"""/v1/chat/completions"""

from collections.abc import Iterator
from typing import ClassVar, Literal, Self

from pydantic import AliasChoices, Field, model_validator

from ovenbird import Chunk, Engine, Reply, ToolCallDelta
from ovenbird.server import limits
from ovenbird.server.conversation import ConversationRequest, Function, Placed, ToolMode, TopLogprobs, call_entry
from ovenbird.server.errors import ApiError
from ovenbird.server.generate import Prompt
from ovenbird.server.logprobs import logprob_entries, text_logprobs
from ovenbird.server.openai.choices import ChoicesRequest
from ovenbird.server.openai.content import Content, ResponseFormat, neutral_content
from ovenbird.server.request import Json, List, Shape, filled
from ovenbird.server.served import Served


class CalledFunction(Shape):
    """The name and arguments of a tool call."""

    name: str
    arguments: str | Json


class ToolCall(Shape):
    """A tool call in an earlier reply."""

    id: str
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(Shape):
    """One message of a conversation."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content | None = None
    name: str | None = None
    reasoning_content: str | None = Field(None, validation_alias=AliasChoices("reasoning_content", "reasoning"))
    tool_calls: List[ToolCall] | None = None
    tool_call_id: str | None = None
    prefix: bool | None = None
    function_call: None = None
    audio: None = None

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if self.content is None and self.role != "assistant":
            raise ValueError(f"a {self.role} message needs content")
        return self


class Tool(Shape):
    """A function that the model may call."""

    type: Literal["function"]
    function: Function


class AllowedTools(Shape):
    """The tools that the model may choose among, and whether it must call one."""

    mode: ToolMode
    tools: List[Tool]


class AllowedToolsChoice(Shape):
    """A `tool_choice` that narrows the tools."""

    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class ChatRequest(ChoicesRequest, ConversationRequest):
    """A request for the next message of a conversation."""

    INPUT = "messages"
    ID_PREFIX = "chatcmpl-"
    OBJECT = "chat.completion"
    STREAMED_OBJECT = "chat.completion.chunk"
    HARMLESS = ChoicesRequest.HARMLESS | {"verbosity"}  # a hint that only OpenAI's own models were trained to follow
    NEUTRAL: ClassVar = {
        **ChoicesRequest.NEUTRAL,
        "modalities": ["text"],
        "audio": None,
        "functions": [],
        "function_call": "none",
        "web_search_options": None,
        "moderation": None,
        "echo": False,
        "chat_template": "",
        "documents": [],
    }
    SHAPED_FIELDS: ClassVar = {"json_schema": "response_format", "continue_final_message": "messages"}

    messages: List[Message] = Field(
        min_length=1, max_length=limits.MESSAGES, examples=[[{"role": "user", "content": "Hello"}]]
    )
    logprobs: bool = False
    top_logprobs: TopLogprobs | None = None
    response_format: ResponseFormat | None = None
    tools: List[Tool] = Field([], max_length=limits.TOOLS)
    tool_choice: ToolMode | Tool | AllowedToolsChoice = "auto"

    def placed_messages(self) -> Iterator[Placed]:
        for place, message in enumerate(self.messages):
            fields = message.model_dump(exclude={"content", "prefix"}, exclude_none=True)
            yield Placed(fields | {"content": neutral_content(message.content)}, [place])

    async def prompts(self, served: Served[Engine]) -> list[Prompt]:
        return [await served.run(self.chat, served.runner)]

    def shaped_settings(self) -> Json:
        if self.top_logprobs and not self.logprobs:
            raise ApiError("this needs logprobs to be true", field="top_logprobs")
        return {
            "logprobs": self.top_logprobs or 0 if self.logprobs else None,
            "continue_final_message": self.messages[-1].prefix,
            **(self.response_format.settings() if self.response_format else {}),
            **self.reasoning_settings(),
            **self._tool_settings(),
        }

    def choice(self, engine: Engine, prompt: Prompt, tokens: list[int]) -> "_ChatChoice":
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
        delta = filled(reasoning_content=chunk.reasoning, content=chunk.text, tool_calls=calls)
        if delta or chunk.logprobs:
            yield {"delta": delta, "logprobs": _logprobs(chunk)}
        if chunk.reply:
            yield {"delta": {}, "finish_reason": chunk.reply.finish_reason}

    def whole(self, reply: Reply) -> Json:
        calls = [call_entry(call.id, call.name, call.arguments) for call in reply.tool_calls]
        message = {"role": "assistant", "content": reply.text or (None if calls else ""), "refusal": None}
        return {
            "message": message | filled(reasoning_content=reply.reasoning, tool_calls=calls),
            "logprobs": _logprobs(reply),
            "finish_reason": reply.finish_reason,
        }


def _call_delta(call: ToolCallDelta) -> Json:
    opening = {"id": call.id, "type": "function"} if call.id else {}
    return {"index": call.index, **opening, "function": filled(name=call.name) | {"arguments": call.arguments}}


def _logprobs(source: Chunk | Reply) -> Json | None:
    logprobs = text_logprobs(source)
    return None if logprobs is None else {"content": logprob_entries(logprobs), "refusal": None}
