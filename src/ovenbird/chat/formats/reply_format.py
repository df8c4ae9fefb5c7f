"""The structure that one reply may have. The parser reads it, and a constraint enforces it."""

from dataclasses import dataclass, fields, replace
from typing import Any

from ovenbird.chat.formats.format import Format
from ovenbird.chat.tools import Toolset

# Some vocabularies have these as control tokens. They count as text even where no format names them.
MARKUP = frozenset(
    {"<think>", "</think>", "[THINK]", "[/THINK]", "<|channel>", "<channel|>"}
    | {"<tool_call>", "</tool_call>", "<|python_tag|>", "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"}
)


@dataclass(frozen=True, kw_only=True)
class ReplyFormat(Format):
    """A model's format, and what the prompt and the settings have made of it."""

    markup: frozenset[str] = MARKUP  # the control tokens that parsers and grammars treat as text
    own_tokens: frozenset[int] = frozenset()  # the control tokens that are part of what the model says
    hides_markup: bool = False  # control tokens that the parser leaves in the text are taken out
    leading_space: bool = False  # the tokenizer starts the reply with a space that means nothing
    reasoning_expected: bool = False  # the model knows of reasoning, and the prompt has not switched it off
    reasoning_open: bool = False  # the prompt ends with the opener
    toolset: Toolset | None = None
    checks_arguments: bool = True

    @classmethod
    def of(cls, format: Format, **state: Any) -> "ReplyFormat":
        return cls(**{field.name: getattr(format, field.name) for field in fields(Format)}, **state)

    def without_control_tokens(self) -> "ReplyFormat":
        return replace(self, own_tokens=frozenset(), hides_markup=True)


PLAIN = ReplyFormat()
