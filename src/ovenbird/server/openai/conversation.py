"""What chat completions and responses share: content parts, tools and answer formats."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

import pydantic_core
from pydantic import AfterValidator, Field

from ovenbird.server import limits
from ovenbird.server.errors import ApiError
from ovenbird.server.openai.generation import GenerationRequest
from ovenbird.server.openai.request import Json, List, Shape

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
ToolMode = Literal["none", "auto", "required"]
FormatType = Literal["text", "json_object", "json_schema"]


def _bounded(schema: Json) -> Json:
    size = len(pydantic_core.to_json(schema))
    if size > limits.SCHEMA_BYTES:
        raise ValueError(f"a schema may take {limits.SCHEMA_BYTES:,} bytes, and this one takes {size:,}")
    return schema


Schema = Annotated[Json, AfterValidator(_bounded)]


class TextPart(Shape):
    type: Literal["text", "input_text", "output_text", "reasoning_text"]
    text: str


class RefusalPart(Shape):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


Content = str | List[TextPart | RefusalPart]


def text_of(content: Content | None) -> str:
    return "".join(part.text for part in content) if isinstance(content, list) else content or ""


class Function(Shape):
    name: str
    description: str | None = None
    parameters: Schema | None = None
    strict: bool | None = None


class ConversationRequest(GenerationRequest):
    parallel_tool_calls: bool = True
    top_logprobs: int | None = Field(None, ge=0, le=limits.TOP_LOGPROBS)
    chat_template_kwargs: Json = Field({})

    def tool_settings(self, functions: Sequence[Function], mode: ToolMode, allowed: list[str] | None = None) -> Json:
        """With `allowed`, only the functions of those names are offered."""
        if unknown := set(allowed or ()) - {function.name for function in functions}:
            raise ApiError(f"{min(unknown)!r} is not among the tools", param="tool_choice")
        tools = [
            {"type": "function", "function": function.model_dump(include=set(Function.model_fields), exclude_none=True)}
            for function in functions
            if allowed is None or function.name in allowed
        ]
        if tools:
            return {"tools": tools, "tool_choice": mode, "parallel_tool_calls": self.parallel_tool_calls}
        if mode == "required":
            raise ApiError("a tool call is required, but there are no tools", param="tool_choice")
        return {}

    def named_tool_settings(self, functions: Sequence[Function], name: str) -> Json:
        """All the tools stay in the prompt, so that it keeps its cached prefix."""
        choice = {"type": "function", "function": {"name": name}}
        return self.tool_settings(functions, "required") | {"tool_choice": choice}

    def template_settings(self, effort: Effort | None) -> Json:
        thinking = {"enable_thinking": effort != "none", "reasoning_effort": effort} if effort else {}
        options = thinking | self.chat_template_kwargs
        return {"template_options": options} if options else {}


def format_settings(kind: FormatType, schema: Any) -> Json:
    if kind == "text":
        return {}
    return {"json_schema": {"type": "object"} if schema is None else schema}
