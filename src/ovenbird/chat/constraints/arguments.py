"""Judging a call's arguments. A mask enforces only part of a schema, and nothing of a call inside reasoning."""

from typing import Any

from ovenbird.base.errors import OptionError
from ovenbird.chat.constraints.schema import Origin, Schema
from ovenbird.chat.constraints.tool_input import follows
from ovenbird.chat.tools import Tool


def origin_of(tool: Tool) -> Origin:
    return Origin("tools", f"the {'grammar' if tool.input_format else 'schema'} of the tool {tool.name!r}")


def problem_with_argument(tool: Tool, name: str, value: Any) -> str | None:
    """Why one argument does not fit, if it does not."""
    try:
        schema = Schema.of(tool.parameters, origin_of(tool))
    except OptionError:  # a tool that is not strict may have a schema that only a model can read
        return None
    return schema.problem_with_property(name, value)


def problem_with_call(tool: Tool, arguments: dict[str, Any]) -> str | None:
    """Why the arguments as a whole do not fit, if they do not."""
    if problem := Schema.of(tool.parameters, origin_of(tool)).problem(arguments):
        return problem
    if tool.input_format and not follows(arguments["input"], tool.input_format, origin_of(tool)):
        return "the input does not follow the tool's grammar"
    return None
