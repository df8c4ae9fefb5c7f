"""The structure that a reply may have. The parser reads it, and a constraint enforces it."""

from dataclasses import dataclass
from typing import NamedTuple

from ovenbird.chat.formats.tool_syntaxes import HERMES, ToolSyntax
from ovenbird.chat.tools import Toolset


class ReasoningTags(NamedTuple):
    opener: str
    closer: str


THINK = ReasoningTags("<think>", "</think>")
REASONING_TAGS = (THINK, ReasoningTags("[THINK]", "[/THINK]"), ReasoningTags("<|channel>thought", "<channel|>"))

# Some vocabularies have these as control tokens. Parsers and grammars treat them as text all the same.
MARKUP = frozenset(
    {"<think>", "</think>", "[THINK]", "[/THINK]", "<|channel>", "<channel|>"}
    | {"<tool_call>", "</tool_call>", "<|python_tag|>", "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"}
)


@dataclass(frozen=True, kw_only=True)
class ReplyFormat:
    """A reply is a space that means nothing, then reasoning, then text and tool calls; each part is optional."""

    leading_space: bool = False
    reasoning: ReasoningTags | None = None
    reasoning_expected: bool = False  # the template knows of reasoning and has not switched it off
    reasoning_open: bool = False  # the prompt ends with the opener
    toolset: Toolset | None = None
    syntax: ToolSyntax = HERMES


PLAIN = ReplyFormat()
