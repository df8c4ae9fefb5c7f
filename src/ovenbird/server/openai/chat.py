"""/v1/chat/completions"""

from collections.abc import Collection, Iterator
from typing import ClassVar, Literal, Self

from pydantic import AliasChoices, Field, model_validator

from ovenbird import Chunk, Engine, Reply, ToolCallDelta
from ovenbird.server import limits
from ovenbird.server.conversation import ConversationRequest, Function, Offer, Placed, ToolMode, TopLogprobs, call_entry
from ovenbird.server.errors import ApiError
from ovenbird.server.generate import Prompt
from ovenbird.server.logprobs import logprob_entries, text_logprobs
from ovenbird.server.openai.choices import ChoicesRequest
from ovenbird.server.openai.content import Content, ResponseFormat, neutral_content
from ovenbird.server.openai.response_tools import Grammar, custom_arguments, custom_input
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

    def entry(self) -> Json:
        return call_entry(self.id, self.function.name, self.function.arguments)


class CalledCustom(Shape):
    """The name and input of a call of a custom tool."""

    name: str
    input: str


class CustomCall(Shape):
    """A call of a custom tool in an earlier reply."""

    id: str
    type: Literal["custom"]
    custom: CalledCustom

    def entry(self) -> Json:
        return call_entry(self.id, self.custom.name, custom_arguments(self.custom.input))


class Message(Shape):
    """One message of a conversation."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content | None = None
    name: str | None = None
    reasoning_content: str | None = Field(None, validation_alias=AliasChoices("reasoning_content", "reasoning"))
    tool_calls: List[ToolCall | CustomCall] | None = None
    tool_call_id: str | None = None
    prefix: bool | None = None
    function_call: None = None
    audio: None = None

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if self.content is None and self.role != "assistant":
            raise ValueError(f"a {self.role} message needs content")
        return self


class FunctionTool(Shape):
    """A function that the model may call."""

    type: Literal["function"]
    offer: Function = Field(alias="function")


class WrappedFormat(Shape):
    """The form of a custom tool's input: any text, or text in a grammar."""

    type: Literal["text", "grammar"]
    grammar: Grammar | None = None


class Custom(Offer):
    """A tool that takes one text, such as a patch."""

    format: WrappedFormat | None = None

    def definition(self) -> Json:
        return {"type": "custom", "custom": self.model_dump(exclude_none=True)}


class CustomTool(Shape):
    """A custom tool that the model may call."""

    type: Literal["custom"]
    offer: Custom = Field(alias="custom")


Tool = FunctionTool | CustomTool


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
    EMPTY_PIECE: ClassVar = {"delta": {}}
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
            fields = message.model_dump(exclude={"content", "prefix", "tool_calls"}, exclude_none=True)
            if message.tool_calls is not None:
                fields["tool_calls"] = [call.entry() for call in message.tool_calls]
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
        return _ChatChoice({tool.offer.name for tool in self.tools if isinstance(tool, CustomTool)})

    def _tool_settings(self) -> Json:
        offers = [tool.offer for tool in self.tools]
        match self.tool_choice:
            case FunctionTool(offer=offer) | CustomTool(offer=offer):
                return self.named_tool_settings(offers, offer.name)
            case AllowedToolsChoice(allowed_tools=allowed):
                return self.tool_settings(offers, allowed.mode, [tool.offer.name for tool in allowed.tools])
            case mode:
                return self.tool_settings(offers, mode)


class _ChatChoice:
    """The model calls a `custom` tool with one string argument, which is streamed when it is whole."""

    def __init__(self, custom: Collection[str]) -> None:
        self._custom = custom
        self._held: list[ToolCallDelta] = []

    def opening(self) -> Iterator[Json]:
        yield {"delta": {"role": "assistant", "content": ""}}

    def pieces(self, chunk: Chunk) -> Iterator[Json]:
        calls = list(self._call_deltas(chunk))
        delta = filled(reasoning_content=chunk.reasoning, content=chunk.text, tool_calls=calls)
        if delta or chunk.logprobs:
            yield {"delta": delta, "logprobs": _logprobs(chunk)}
        if chunk.reply:
            yield {"delta": {}, "finish_reason": chunk.reply.finish_reason}

    def whole(self, reply: Reply) -> Json:
        calls = [
            (_custom_entry if call.name in self._custom else call_entry)(call.id, call.name, call.arguments)
            for call in reply.tool_calls
        ]
        message = {"role": "assistant", "content": reply.text or (None if calls else ""), "refusal": None}
        return {
            "message": message | filled(reasoning_content=reply.reasoning, tool_calls=calls),
            "logprobs": _logprobs(reply),
            "finish_reason": reply.finish_reason,
        }

    def _call_deltas(self, chunk: Chunk) -> Iterator[Json]:
        for call in chunk.tool_calls:
            if call.id:
                yield from self._release()
            if self._held or call.name in self._custom:
                self._held.append(call)
            else:
                yield _call_delta(call)
        if chunk.reply:
            yield from self._release()

    def _release(self) -> Iterator[Json]:
        if self._held:
            first = self._held[0]
            arguments = "".join(piece.arguments for piece in self._held)
            yield {"index": first.index, **_custom_entry(first.id or "", first.name or "", arguments)}
        self._held = []


def _custom_entry(call_id: str, name: str, arguments: str) -> Json:
    return {"id": call_id, "type": "custom", "custom": {"name": name, "input": custom_input(arguments)}}


def _call_delta(call: ToolCallDelta) -> Json:
    opening = {"id": call.id, "type": "function"} if call.id else {}
    return {"index": call.index, **opening, "function": filled(name=call.name) | {"arguments": call.arguments}}


def _logprobs(source: Chunk | Reply) -> Json | None:
    logprobs = text_logprobs(source)
    return None if logprobs is None else {"content": logprob_entries(logprobs), "refusal": None}
