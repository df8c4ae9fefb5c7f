"""A session's tokens, and the messages that they spell."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ovenbird.chat.messages import Message, check_message
from ovenbird.chat.tools import Toolset
from ovenbird.results import Reply, ToolCall

RENDERING = ("tools", "tool_choice", "parallel_tool_calls", "template_options")
CONSTRAINING = ("json_schema", "regex", "grammar", "tools", "tool_choice", "parallel_tool_calls")


@dataclass(frozen=True)
class Conversation:
    """A value that is never changed, so a clone shares it and a failed call leaves it as it was.

    `tokens` is `preamble` raw tokens, then `messages` through the template with `rendering`, then from `turn_start`
    the assistant's open turn, which `turn` holds as a message. With no messages, `turn_start` ends the last input.
    A reply that was cut short began at `reply_start`, under `constraints`, and the next call takes it up again.
    """

    tokens: list[int] = field(default_factory=list)
    messages: tuple[Message, ...] = ()
    preamble: int = 0
    rendering: Mapping[str, Any] = field(default_factory=dict)
    prompted: bool = False  # the rendering ends by opening the assistant's turn
    turn_start: int = 0
    turn: Message | None = None
    reply_start: int = 0
    constraints: Mapping[str, Any] = field(default_factory=dict)
    dropped: int = 0  # messages given up since the last reply

    @classmethod
    def raw(cls, tokens: list[int]) -> "Conversation":
        return cls(tokens, preamble=len(tokens), turn_start=len(tokens), reply_start=len(tokens))

    @property
    def all_messages(self) -> tuple[Message, ...]:
        return (*self.messages, self.turn) if self.turn else self.messages

    def with_reply(self, reply: Reply) -> "Conversation":
        tokens = self.tokens + reply.tokens
        reply_start = self.reply_start if reply.finish_reason in ("length", "cancelled") else len(tokens)
        new = replace(self, tokens=tokens, reply_start=reply_start, dropped=0)
        if not reply.tokens:
            return new
        if not self.messages:
            return replace(new, preamble=len(tokens))
        return replace(new, turn=extended(self.turn, reply.text, reply.reasoning, reply.tool_calls))


def extended(turn: Message | None, text: str, reasoning: str, calls: Iterable[ToolCall]) -> Message:
    """An assistant's message with more added. A call that it has already, by its id, is replaced."""
    turn = turn or {}
    by_id = {call["id"]: call for call in turn.get("tool_calls", ())} | {call.id: call for call in calls}
    return check_message(
        {
            "role": "assistant",
            "content": turn.get("content", "") + text,
            "reasoning_content": turn.get("reasoning_content", "") + reasoning or None,
            "tool_calls": list(by_id.values()) or None,
        }
    )


def toolset_of(settings: Mapping[str, Any]) -> Toolset | None:
    return Toolset.parse(settings.get("tools"), settings.get("tool_choice"), settings.get("parallel_tool_calls", True))
