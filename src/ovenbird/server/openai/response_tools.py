"""The tools of /v1/responses, as the engine takes them."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

import pydantic_core
from pydantic import ConfigDict, Field

from ovenbird.base.cancellation import checkpoint
from ovenbird.server import limits
from ovenbird.server.conversation import Function, Offer
from ovenbird.server.errors import ApiError
from ovenbird.server.request import Json, List, Shape, filled, other_than, skip


class FunctionTool(Function):
    """A tool that takes JSON arguments."""

    type: Literal["function"]


class Grammar(Shape):
    """A Lark grammar or a regular expression."""

    syntax: str | None = None
    definition: str | None = Field(None, max_length=limits.SCHEMA_BYTES)


class CustomFormat(Grammar):
    """The form of a custom tool's input: any text, or text in a grammar."""

    type: Literal["text", "grammar"]


class CustomTool(Offer):
    """A tool that takes one text, such as a patch."""

    type: Literal["custom"]
    format: CustomFormat | None = None

    def definition(self) -> Json:
        return self.model_dump(exclude_none=True)


class Namespace(Shape):
    """A named group of tools."""

    type: Literal["namespace"]
    name: str
    description: str = ""
    tools: List[FunctionTool | CustomTool] = Field(max_length=limits.TOOLS)


class HostedTool(Shape):
    """A tool that OpenAI runs, or that only its models know, such as `web_search`."""

    model_config = ConfigDict(extra="allow")

    type: Annotated[str, other_than("function", "custom", "namespace")]


Tool = FunctionTool | CustomTool | Namespace | HostedTool
_Member = tuple[str | None, FunctionTool | CustomTool]  # with its namespace


class ToolReference(Shape):
    """The name of a tool or of a namespace. Those of hosted tools match nothing here."""

    type: str
    name: str = ""
    namespace: str | None = None

    def means(self, namespace: str | None, name: str) -> bool:
        if self.type == "namespace":
            return self.name == namespace
        return self.type in ("function", "custom") and (self.namespace, self.name) == (namespace, name)


class ToolEntry(Shape):
    """A new tool, or a reference to one that was defined before."""

    definition: Tool | None = None
    reference: ToolReference | None = None


class ToolUpdate(Shape):
    """A change to the tools in the course of a conversation."""

    add: List[ToolEntry] = Field([], max_length=limits.TOOLS)
    remove: List[ToolReference] = Field([], max_length=limits.TOOLS)
    replace: List[ToolEntry] | None = Field(None, max_length=limits.TOOLS)


@dataclass(frozen=True)
class Offered:
    """A tool under the client's name for it."""

    name: str
    namespace: str | None = None
    is_custom: bool = False

    def naming(self) -> Json:
        return {"name": self.name, **filled(namespace=self.namespace)}


class Toolbox:
    """A request's tools as one flat list.

    The model calls a namespace's tool by a name that joins the two, and a custom tool with one string argument.
    """

    def __init__(self, tools: Sequence[Tool], updates: Sequence[ToolUpdate] = ()) -> None:
        self.offers: list[Offer] = []
        self._offered: dict[str, Offered] = {}
        for namespace, tool in _updated(tools, updates) if updates else _flattened(tools):
            name = joined_name(namespace, tool.name)
            self.offers.append(tool.model_copy(update={"name": name}))
            self._offered[name] = Offered(tool.name, namespace, isinstance(tool, CustomTool))
        if len(self.offers) > limits.TOOLS:
            raise ApiError(f"{len(self.offers):,} tools are over the limit of {limits.TOOLS}", field="tools")

    def called(self, name: str) -> Offered:
        return self._offered.get(name) or Offered(name)

    def function_name(self, name: str, namespace: str | None) -> str:
        """For a `tool_choice`, which may leave the namespace out."""
        if namespace or name in self._offered:
            return joined_name(namespace, name)
        return next((joined for joined, tool in self._offered.items() if tool.name == name), name)


def joined_name(namespace: str | None, name: str) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def custom_arguments(text: str) -> str:
    return json.dumps({"input": text}, ensure_ascii=False)


def custom_input(arguments: str) -> str:
    """As much of it as was written. If the model ignored the schema, its arguments are all that there is."""
    try:
        parsed = pydantic_core.from_json(arguments, allow_partial="trailing-strings")
    except ValueError:
        return arguments
    return parsed["input"] if isinstance(parsed, dict) and isinstance(parsed.get("input"), str) else arguments


def _updated(tools: Sequence[Tool], updates: Sequence[ToolUpdate]) -> list[_Member]:
    """The tools that are on offer after the updates, in the order in which they were first defined."""
    known = {(namespace, tool.name): tool for namespace, tool in _flattened(tools)}
    active = set(known)
    for update in updates:
        checkpoint()
        active = set() if update.replace is not None else active
        for reference in update.remove:
            active = {key for key in active if not reference.means(*key)}
        for entry in (*(update.replace or ()), *update.add):
            for namespace, tool in _flattened([entry.definition] if entry.definition else []):
                known[namespace, tool.name] = tool
                active.add((namespace, tool.name))
            if entry.reference:
                active.update(key for key in known if entry.reference.means(*key))
        if len(known) > 2 * limits.TOOLS:
            raise ApiError(f"a conversation may define {2 * limits.TOOLS} tools in all", field="input")
    return [(key[0], tool) for key, tool in known.items() if key in active]


def _flattened(tools: Sequence[Tool]) -> Iterator[_Member]:
    for tool in tools:
        if isinstance(tool, Namespace):
            yield from ((tool.name, member) for member in tool.tools)
        elif isinstance(tool, HostedTool):
            skip("hosted tool", tool.type)
        else:
            yield None, tool
