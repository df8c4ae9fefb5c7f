"""From the tokens of a reply, as they come, to its reasoning, text and tool calls."""

from collections.abc import Iterable, Sequence
from functools import cache
from typing import NamedTuple

from ovenbird.chat.formats.reply_format import PLAIN, ReplyFormat
from ovenbird.chat.reply.parser import Delta, ReplyParser
from ovenbird.chat.reply.stop_filter import StopFilter
from ovenbird.results import ToolCall
from ovenbird.vocabulary.detokenizer import Detokenizer
from ovenbird.vocabulary.vocabulary import Vocabulary

__all__ = ["Delta", "Parsed", "ReplyReader"]


class Parsed(NamedTuple):
    """What some tokens of a reply say, from its start."""

    text: str = ""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()


class ReplyReader:
    """A reader of one reply: the detokenizer, the stop filter and the parser in a row.

    `earlier` are tokens of the same reply that another reader has read, and `before` is what that one made of them.
    `text` and `reasoning` leave out what it gave; `tool_calls` and `whole` cover the whole reply.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        format: ReplyFormat = PLAIN,
        stop: Iterable[str] = (),
        *,
        prompt: Sequence[int] = (),
        earlier: Sequence[int] = (),
    ) -> None:
        stop = tuple(stop)
        salt = cache(lambda: repr(list(prompt)).encode())
        self.reasoning_tokens = 0
        self.before = Parsed()
        hidden = (
            [name for name in format.markup if vocabulary.find(name) in vocabulary.control_ids]
            if format.hides_markup
            else []
        )
        self._parser = ReplyParser(format, salt, hidden)
        # A stop string may name a control token, which otherwise leaves no trace in the text.
        self._detokenizer = Detokenizer(vocabulary, format.markup.union(stop), format.own_tokens)
        known = self._detokenizer.push_all(earlier)
        self._filter = StopFilter(stop, known)
        self._parsed = [self._parser.push(known)]
        self._delivered: list[Delta] = []
        self._repeated = Delta()  # what the other reader released as it finished, and this one still holds back
        if known:
            other = ReplyParser(format, salt, hidden)
            given = other.finish(known, complete=not vocabulary.end_ids.isdisjoint(earlier[-1:]))
            self.before = Parsed(given.text, given.reasoning, other.tool_calls)
            settled = self._parsed[0]
            self._repeated = Delta(given.text[len(settled.text) :], given.reasoning[len(settled.reasoning) :])

    @property
    def stopped(self) -> bool:
        return self._filter.stopped

    @property
    def stop_string(self) -> str | None:
        return self._filter.found

    @property
    def is_reasoning(self) -> bool:
        return self._parser.is_reasoning

    @property
    def is_within_character(self) -> bool:
        return self._detokenizer.is_within_character

    @property
    def text(self) -> str:
        return "".join(delta.text for delta in self._delivered)

    @property
    def reasoning(self) -> str:
        return "".join(delta.reasoning for delta in self._delivered)

    @property
    def tool_calls(self) -> tuple[ToolCall, ...]:
        return self._parser.tool_calls

    @property
    def whole(self) -> Parsed:
        text = "".join(delta.text for delta in self._parsed)
        reasoning = "".join(delta.reasoning for delta in self._parsed)
        return Parsed(text, reasoning, self.tool_calls)

    def push(self, token: int) -> Delta:
        was_reasoning = self._parser.is_reasoning
        delta = self._parser.push(self._filter.push(self._detokenizer.push(token)))
        self.reasoning_tokens += was_reasoning or self._parser.is_reasoning
        return self._deliver(delta)

    def finish(self, *, complete: bool = False) -> Delta:
        """Release what was held back as half a stop string or tag. Half a character stays back.

        A reply is `complete` if it ended by itself. A call that it leaves unfinished is then no call, but text.
        """
        return self._deliver(self._parser.finish(self._filter.finish(), complete=complete))

    def _deliver(self, delta: Delta) -> Delta:
        self._parsed.append(delta)
        if self._repeated.text or self._repeated.reasoning:
            text, repeated_text = _cancel(delta.text, self._repeated.text)
            reasoning, repeated_reasoning = _cancel(delta.reasoning, self._repeated.reasoning)
            delta = Delta(text, reasoning, delta.tool_calls)
            self._repeated = Delta(repeated_text, repeated_reasoning)
        self._delivered.append(delta)
        return delta


def _cancel(new: str, repeated: str) -> tuple[str, str]:
    """What is left of each without their common start. If they differ, nothing was repeated after all."""
    common = min(len(new), len(repeated))
    return (new[common:], repeated[common:]) if new[:common] == repeated[:common] else (new, "")
