"""/v1/responses. A request brings its conversation, or refers to recent responses, which are kept in memory."""

import time
from contextlib import aclosing
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, PrivateAttr, TypeAdapter

from ovenbird import ContextOverflowError, Engine, Reply
from ovenbird.server import limits
from ovenbird.server.catalog import Catalog
from ovenbird.server.conversation import ConversationRequest, Placed, ToolMode, TopLogprobs, system_prompt
from ovenbird.server.errors import ApiError
from ovenbird.server.generate import generate
from ovenbird.server.openai.content import Verbosity, format_settings
from ovenbird.server.openai.response_events import ResponseWriter
from ovenbird.server.openai.response_items import (
    Format,
    InputItem,
    Item,
    MessageItem,
    ReferenceItem,
    ToolsItem,
    UpdateItem,
    messages_of,
)
from ovenbird.server.openai.response_tools import Tool, Toolbox
from ovenbird.server.recent import Kept, RecentResponses, Response
from ovenbird.server.request import Answer, Json, List, Shape, filled, new_id
from ovenbird.server.served import Served
from ovenbird.server.workers import WORKERS

_OVERFLOWS: dict[str | None, str] = {"auto": "drop_oldest", "disabled": "error"}
_ITEM: TypeAdapter[Item] = TypeAdapter(Item)
_ITEM_OVERHEAD = 500  # bytes of Python's own, beside its text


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
        "conversation": None,
        "prompt": None,
        "moderation": None,
        "n": 1,
    }
    SHAPED_FIELDS: ClassVar = {"json_schema": "text"}

    input: str | Annotated[List[InputItem], Field(min_length=1, max_length=limits.MESSAGES)] = Field(examples=["Hello"])
    instructions: str | None = None
    include: List[str] = Field([])
    metadata: dict[str, str] = Field({}, fail_fast=True)
    text: Text = Text()
    top_logprobs: TopLogprobs | None = None
    tools: List[Tool] = Field([], max_length=limits.TOOLS)
    tool_choice: ToolMode | NamedTool | AllowedTools = "auto"
    truncation: Literal["auto", "disabled"] | None = None
    client_metadata: Any = None  # Only Codex sends it.

    previous_response_id: str = ""
    store: bool = True
    return_progress: bool = False

    _writer: ResponseWriter | None = None
    _recent: RecentResponses | None = None
    _earlier: list[Kept] = PrivateAttr(default_factory=list)  # the previous response's conversation
    _referred: dict[str, Kept] = PrivateAttr(default_factory=dict)
    _toolbox: Toolbox = PrivateAttr(default_factory=lambda: Toolbox([]))

    async def answer(self, catalog: Catalog) -> Answer:
        self._recent = catalog.responses
        self._recall(catalog.responses)
        await WORKERS.run(self._apply_updates)
        async with aclosing(super().answer(catalog)) as answer:
            async for event in answer:
                yield event

    async def respond(self, served: Served[Engine]) -> Answer:
        settings = self.settings(served.settings)
        writer = ResponseWriter(self._described(served.name, settings), self._toolbox, self.dropped_fields)
        chat = await served.run(self.chat, served.runner)
        try:
            async with generate(served, [chat], settings) as replies:
                self._writer = writer
                progress = replies.prompt_progress() if self.return_progress else None
                async for event in writer.events((chunk async for _, chunk in replies), progress):
                    if event["type"] in ("response.completed", "response.incomplete"):
                        await self._keep(writer.response)  # before the client hears of it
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
        return [*system_prompt(self.instructions), *messages_of(self._items(), -len(self._earlier))]

    def dropped_fields(self, reply: Reply) -> Json:
        """A previous response's items are in no place of this request."""
        places = super().dropped_fields(reply).get("dropped_indices", [])
        return filled(dropped_indices=[place for place in places if place >= 0])

    def shaped_settings(self) -> Json:
        wants_logprobs = "message.output_text.logprobs" in self.include or self.top_logprobs
        return {
            "logprobs": self.top_logprobs or 0 if wants_logprobs else None,
            "overflow": _OVERFLOWS.get(self.truncation),
            **format_settings(self.text.format.type, self.text.format.value),
            **self.reasoning_settings(),
            **self._tool_settings(),
        }

    def _items(self) -> list[Item]:
        """The whole conversation."""
        own = [self._referred[item.id].item if isinstance(item, ReferenceItem) else item for item in self._input()]
        return [*(kept.item for kept in self._earlier), *own]

    def _input(self) -> list[InputItem]:
        return [MessageItem(role="user", content=self.input)] if isinstance(self.input, str) else self.input

    def _recall(self, recent: RecentResponses) -> None:
        gone = "the server keeps only its latest responses, in memory, and for the same user; send the items themselves"
        if previous := self.previous_response_id:
            if not (response := recent.response(previous, self.client_salt)):
                message = f"the response {previous!r:.100} was not found: {gone}"
                raise ApiError(message, field="previous_response_id", code="previous_response_not_found")
            self._earlier = list(response.conversation)
        size = sum(kept.size for kept in self._earlier)
        for index, item in enumerate(self._input()):
            if isinstance(item, ReferenceItem):
                if not (kept := recent.item(item.id, self.client_salt)):
                    raise ApiError(f"the item {item.id!r:.100} was not found: {gone}", field=f"input[{index}].id")
                self._referred[item.id] = kept
                size += kept.size
        if size > limits.BODY_BYTES or len(self._earlier) + len(self._input()) > limits.MESSAGES:
            most = f"{limits.MESSAGES:,} items or {limits.BODY_BYTES >> 20} MiB"
            raise ApiError(f"with what it refers to, the conversation is over the limit of {most}", field="input")

    def _apply_updates(self) -> None:
        """The request's own fields are how the conversation began. The reply follows the last change to each."""
        items = self._items()
        updates = [item for item in items if isinstance(item, UpdateItem)]
        for update in updates:
            if update.reasoning and update.reasoning.effort:
                self.reasoning = self.reasoning.model_copy(update={"effort": update.reasoning.effort})
            if update.text:
                self.text = self.text.model_copy(update={"format": update.text.format})
        added = [tool for item in items if isinstance(item, ToolsItem) for tool in item.tools]
        self._toolbox = Toolbox([*self.tools, *added], [update.tools for update in updates if update.tools])

    async def _keep(self, response: Json) -> None:
        def kept_response() -> Response:
            output = {item["id"]: _sized(_ITEM.validate_python(item)) for item in response["output"]}
            own = [
                self._referred[item.id] if isinstance(item, ReferenceItem) else _sized(item) for item in self._input()
            ]
            return Response(self.client_salt, [*self._earlier, *own, *output.values()], output)

        if self.store and self._recent:
            self._recent.add(response["id"], await WORKERS.run(kept_response))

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
            "store": self.store,
            "previous_response_id": self.previous_response_id or None,
            "truncation": "auto" if settings.get("overflow") == "drop_oldest" else "disabled",
            **self.model_dump(include=repeated),
            **self.model_dump(include=nested, by_alias=True, exclude_none=True),
        }


def _sized(item: Item) -> Kept:
    return Kept(item, len(item.model_dump_json()) + _ITEM_OVERHEAD)
