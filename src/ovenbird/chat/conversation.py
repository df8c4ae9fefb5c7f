"""A session's tokens, and the messages that they spell."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ovenbird.chat.messages import Message
from ovenbird.chat.overflow import Cut
from ovenbird.chat.reply.reader import ReplyReader
from ovenbird.chat.tools import Toolset
from ovenbird.formats.medium import Medium
from ovenbird.results import Reply

RENDERING = ("tools", "tool_choice", "parallel_tool_calls", "template_options", "parse_special", "skip_special_tokens")
CONSTRAINING = ("json_schema", "regex", "grammar", "tools", "tool_choice", "parallel_tool_calls")


@dataclass(frozen=True)
class Conversation:
    """A session's tokens and messages. It is never changed, so a clone shares it and a failed call leaves it as it was.

    `tokens` is `preamble` raw tokens, then `messages` through the template with `rendering`, then from `turn_start`
    the assistant's open turn, which `turn` holds as a message. With no messages, `turn_start` ends the last input.
    A reply that was cut short began at `reply_start`, under `constraints`, and the next call takes it up again.
    """

    tokens: list[int] = field(default_factory=list)
    messages: tuple[Message, ...] = ()
    preamble: int = 0
    rendering: Mapping[str, Any] = field(default_factory=dict)
    toolset: Toolset | None = None  # what `rendering` says of tools
    prompted: bool = False  # the rendering ends by opening the assistant's turn
    turn_start: int = 0
    turn: Message | None = None
    reply_start: int = 0
    constraints: Mapping[str, Any] = field(default_factory=dict)
    cut: Cut | None = None  # where messages were last dropped
    dropped: Mapping[int, Message] = field(default_factory=dict)  # since the last reply, by the index they would have

    @classmethod
    def raw(cls, tokens: list[int]) -> "Conversation":
        return cls(tokens, preamble=len(tokens), turn_start=len(tokens), reply_start=len(tokens))

    @property
    def all_messages(self) -> tuple[Message, ...]:
        return (*self.messages, self.turn) if self.turn else self.messages

    @property
    def media(self) -> list[Medium]:
        return [medium for message in self.all_messages for medium in message.media]

    def as_dicts(self) -> list[dict[str, Any]]:
        return [message.for_caller() for message in self.all_messages]

    def after_cut(self, cut: Cut) -> "Conversation":
        """Without the messages that the cut drops. The tokens are still to be rendered."""
        kept = cut.kept(len(self.messages))
        if len(kept) == len(self.messages):
            return self
        indices = [index for index in range(len(self.messages) + len(self.dropped)) if index not in self.dropped]
        gone = {indices[index]: self.messages[index] for index in set(range(len(self.messages))).difference(kept)}
        return replace(
            self,
            messages=tuple(self.messages[index] for index in kept),
            cut=cut.applied(),
            dropped=dict(sorted({**self.dropped, **gone}.items())),
        )

    def with_rendering(self, rendering: Mapping[str, Any]) -> "Conversation":
        if rendering == self.rendering:
            return self
        return replace(self, rendering=rendering, toolset=toolset_of(rendering))

    def with_reply(self, reply: Reply, reader: ReplyReader) -> "Conversation":
        tokens = self.tokens + reply.tokens
        reply_start = self.reply_start if reply.finish_reason in ("length", "cancelled") else len(tokens)
        new = replace(self, tokens=tokens, reply_start=reply_start, dropped={})
        if not reply.tokens:
            return new
        if not self.messages:
            return replace(new, preamble=len(tokens))
        return replace(new, turn=self.turn_after(reader, self.reply_start))

    def turn_after(self, reader: ReplyReader, start: int) -> Message:
        """The open turn, with its tokens from `start` as `reader` has them.

        What was made of the first part of a reply gives way to what the whole means: "<thi" may have become a tag.
        """
        turn = self.turn or Message("assistant")
        whole = reader.whole
        if start == self.turn_start:
            reasoning = whole.reasoning or (turn.reasoning if not reader.before.reasoning else "")
            return replace(turn, content=whole.text, reasoning=reasoning, tool_calls=whole.tool_calls)
        return replace(
            turn,
            content=turn.text.removesuffix(reader.before.text) + whole.text,
            reasoning=turn.reasoning.removesuffix(reader.before.reasoning) + whole.reasoning,
            tool_calls=(*(call for call in turn.tool_calls if call not in reader.before.tool_calls), *whole.tool_calls),
        )


def toolset_of(settings: Mapping[str, Any]) -> Toolset | None:
    return Toolset.parse(settings.get("tools"), settings.get("tool_choice"), settings.get("parallel_tool_calls", True))
