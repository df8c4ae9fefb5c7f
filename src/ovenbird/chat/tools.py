"""The tools that a reply may call."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ovenbird.base.errors import OptionError

MAX_TOOLS = 1024
TOOL_NAME = re.compile(r"[\w.:/-]{1,128}")

_ONE_STRING = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class InputFormat(NamedTuple):
    """The grammar that a custom tool's input must follow. `syntax` is "lark" or "regex"."""

    syntax: str
    definition: str


@dataclass(frozen=True)
class Tool:
    """A function that the model may call. `definition` is the tool in OpenAI's form, as templates expect it."""

    name: str
    parameters: dict[str, Any]
    strict: bool
    definition: dict[str, Any]
    input_format: InputFormat | None = None  # of its one parameter, `input`


@dataclass(frozen=True)
class Toolset:
    """The tools of one reply. The model is told of all `tools`, and may call those that are `allowed`."""

    tools: tuple[Tool, ...]
    allowed: Mapping[str, Tool]
    required: bool
    parallel: bool

    @classmethod
    def parse(cls, tools: Any, tool_choice: Any = None, parallel_tool_calls: bool | None = None) -> "Toolset | None":
        """From OpenAI's settings of these names. None if no tool may be called."""
        if not isinstance(tools, list | tuple | None) or len(tools or ()) > MAX_TOOLS:
            raise OptionError(f"tools must be a list of at most {MAX_TOOLS:,} function definitions", field="tools")
        by_name: dict[str, Tool] = {}
        for index, definition in enumerate(tools or ()):
            tool = _parse_tool(definition, f"tools[{index}]")
            if by_name.setdefault(tool.name, tool) is not tool:
                raise OptionError(
                    f"tools has two functions named {tool.name!r}; give each a name of its own", field="tools"
                )
        everything = tuple(by_name.values())
        parallel = parallel_tool_calls is not False
        if tool_choice == "none" or (not by_name and tool_choice in (None, "auto")):
            return None
        if not by_name:
            raise OptionError(
                f"tool_choice is {tool_choice!r:.80}, but there are no tools; give some or leave it out",
                field="tool_choice",
            )
        if tool_choice in (None, "auto", "required"):
            return cls(everything, by_name, tool_choice == "required", parallel)
        name = _function_of(tool_choice).get("name") if isinstance(tool_choice, Mapping) else tool_choice
        if not isinstance(name, str) or name not in by_name:
            raise OptionError(
                f"tool_choice must be 'auto', 'none', 'required' or one of the tools ({', '.join(by_name):.200}), "
                f"not {tool_choice!r:.80}",
                field="tool_choice",
            )
        return cls(everything, {name: by_name[name]}, required=True, parallel=False)


def _function_of(entry: Mapping[str, Any]) -> Mapping[str, Any]:
    """A function may be bare or wrapped in {"type": "function", "function": ...}, and a custom tool alike."""
    wrapped = entry.get("function") or entry.get("custom")
    return wrapped if isinstance(wrapped, Mapping) else entry


def _parse_custom_tool(custom: Mapping[str, Any], where: str) -> Tool:
    """A custom tool takes free text. Models know only functions, so it becomes one with a single string."""
    description = str(custom.get("description") or "")
    match custom.get("format"):
        case None | {"type": "text"}:
            format = None
        case {"syntax": "lark" | "regex" as syntax, "definition": str(text)} | {
            "grammar": {"syntax": "lark" | "regex" as syntax, "definition": str(text)}
        }:
            format = InputFormat(syntax, text)
            description += f"\n\nThe input must match this {syntax} grammar:\n{text}"
        case _:
            example = '{"type": "grammar", "syntax": "lark" or "regex", "definition": ...}'
            raise OptionError(f'{where}: format must be {{"type": "text"}} or {example}', field="tools")
    function = {"name": custom.get("name"), "description": description.strip() or None, "parameters": _ONE_STRING}
    return replace(_parse_tool(function, where), strict=True, input_format=format)


def _parse_tool(definition: Any, where: str) -> Tool:
    if isinstance(definition, Mapping) and definition.get("type") == "custom":
        return _parse_custom_tool(_function_of(definition), where)
    if not isinstance(definition, Mapping) or definition.get("type", "function") != "function":
        raise OptionError(
            f'{where} must be a function: {{"type": "function", "function": {{"name": ...}}}}', field="tools"
        )
    try:
        function = json.loads(json.dumps(dict(_function_of(definition)), allow_nan=False))
    except (TypeError, ValueError, RecursionError) as error:
        raise OptionError(f"{where} must be made of what JSON can hold ({error})", field="tools") from None
    function = {key: value for key, value in function.items() if value is not None and key != "type"}
    name = function.get("name")
    parameters = function.get("parameters") or {"type": "object", "properties": {}}
    if not isinstance(name, str) or not TOOL_NAME.fullmatch(name):
        raise OptionError(
            f"{where} needs a name of at most 128 letters, digits and _.:/- but has {name!r:.80}", field="tools"
        )
    if not isinstance(parameters, dict) or parameters.get("type", "object") != "object":
        raise OptionError(f"{where}: parameters must be the JSON Schema of an object", field="tools")
    return Tool(name, parameters, bool(function.get("strict")), {"type": "function", "function": function})
