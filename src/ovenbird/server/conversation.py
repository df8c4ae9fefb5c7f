"""What the dialects' conversations share: content parts, tools, answer formats and the switch for reasoning."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, Literal, NamedTuple

import pydantic_core
from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeInt, PrivateAttr

from ovenbird import Engine, Reply, ToolCall
from ovenbird.server import limits
from ovenbird.server.attachments import readable
from ovenbird.server.errors import ApiError
from ovenbird.server.generate import Chat
from ovenbird.server.request import Json, Shape, filled
from ovenbird.server.sampling import GenerationRequest, bounded

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
ToolMode = Literal["none", "auto", "required"]
Schema = Annotated[Json, AfterValidator(bounded)]
TopLogprobs = Annotated[int, Field(ge=0, le=limits.TOP_LOGPROBS)]

ANY_OBJECT = {"type": "object"}


def _holding_its_data(url: str) -> str:
    if not url.startswith("data:"):
        raise ValueError("an image or a file must come as a data: URL; the server reads no path and fetches no address")
    return url


DataUrl = Annotated[str, AfterValidator(_holding_its_data)]


def content_of(parts: Iterable[Json]) -> str | list[Json]:
    """A message's content: a string where that says the same as the parts."""
    match list(parts):
        case []:
            return ""
        case [{"type": "text", "text": text, **others}] if not others:
            return text
        case several:
            return several


def system_prompt(text: str | None) -> list["Placed"]:
    """For a dialect that keeps it apart from the messages."""
    return [Placed({"role": "system", "content": text})] if text else []


def call_entry(call_id: str, name: str, arguments: str | Json) -> Json:
    """One of an assistant message's `tool_calls`."""
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def parsed_arguments(call: ToolCall) -> Json | None:
    """None for a call that was cut short."""
    return whole_object(call.arguments or "{}")


def whole_object(text: str) -> Json | None:
    try:
        arguments = pydantic_core.from_json(text, allow_inf_nan=False)
    except ValueError:
        return None
    return arguments if isinstance(arguments, dict) else None


class Placed(NamedTuple):
    """A message in the engine's form, with the indices of the request's messages or items that it was made from."""

    message: Json
    places: Sequence[int] = ()


class Offer(Shape):
    """A tool that the model may call."""

    name: str
    description: str | None = None

    @abstractmethod
    def definition(self) -> Json:
        """The tool as the setting `tools` takes it."""


class Function(Offer):
    """A tool that takes JSON arguments, with their schema."""

    parameters: Schema | None = None
    strict: bool | None = None

    def definition(self) -> Json:
        return {"type": "function", "function": self.model_dump(include=set(Function.model_fields), exclude_none=True)}


class Reasoning(Shape):
    """A request for reasoning in OpenAI's form, with OpenRouter's additions."""

    effort: Effort | None = None
    enabled: bool | None = None
    max_tokens: NonNegativeInt | None = None


def _spelled_out(reasoning: Any) -> Any:
    if isinstance(reasoning, bool):
        return {"enabled": reasoning}
    return {"effort": reasoning} if isinstance(reasoning, str) else reasoning


class Thinking(Shape):
    """A request for reasoning in Anthropic's form."""

    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: NonNegativeInt | None = None


class ConversationRequest(GenerationRequest):
    """A request for a chat reply. Clients ask for reasoning in each other's words, so each dialect takes them all."""

    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    reasoning: Annotated[Reasoning, BeforeValidator(_spelled_out)] = Reasoning()
    thinking: Thinking | None = None
    think: bool | Effort | None = None
    enable_thinking: bool | None = None

    _places: list[Sequence[int]] = PrivateAttr(default_factory=list)

    @abstractmethod
    def placed_messages(self) -> Iterable[Placed]:
        """The conversation, with its files still unread."""

    def chat(self, engine: Engine) -> Chat:
        """The conversation as this model can read it. That may take seconds, so it is no work for the event loop."""
        placed = list(self.placed_messages())
        self._places = [places for _, places in placed]
        messages = [message for message, _ in placed]
        return Chat(readable(messages, can_see=engine.can_see, can_hear=engine.can_hear, salt=self.client_salt))

    def dropped_fields(self, reply: Reply) -> Json:
        places = {place for index in reply.dropped_indices for place in self._places[index]}
        return filled(dropped_indices=sorted(places))

    def reasoning_settings(self, effort: Effort | None = None) -> Json:
        effort = self.think if isinstance(self.think, str) else self.reasoning_effort or self.reasoning.effort or effort
        switches = (
            self.enable_thinking,
            self.think,
            self.reasoning.enabled,
            self.thinking and self.thinking.type != "disabled",
            effort and effort != "none",
        )
        enabled = next((switch for switch in switches if isinstance(switch, bool)), None)
        options = {"enable_thinking": enabled, "reasoning_effort": effort}
        return {
            "template_options": {name: value for name, value in options.items() if value is not None},
            "reasoning_budget": self.thinking.budget_tokens if self.thinking else self.reasoning.max_tokens,
        }

    def tool_settings(self, offers: Sequence[Offer], mode: ToolMode, allowed: list[str] | None = None) -> Json:
        """With `allowed`, only the tools of those names are offered."""
        _check_offered(allowed or [], offers)
        tools = [offer.definition() for offer in offers if allowed is None or offer.name in allowed]
        if tools:
            return {"tools": tools, "tool_choice": mode, "parallel_tool_calls": self.parallel_tool_calls}
        if mode == "required":
            raise ApiError("a tool call is required, but there are no tools", field="tool_choice")
        return {}

    def named_tool_settings(self, offers: Sequence[Offer], name: str) -> Json:
        """All the tools stay in the prompt, so that it keeps its cached prefix."""
        _check_offered([name], offers)
        choice: Any = {"type": "function", "function": {"name": name}}
        return self.tool_settings(offers, "required") | {"tool_choice": choice}


def _check_offered(names: list[str], offers: Sequence[Offer]) -> None:
    if unknown := set(names) - {offer.name for offer in offers}:
        raise ApiError(f"{min(unknown)!r:.100} is not among the tools", field="tool_choice")
