"""Ending a model's reasoning once it has had its budget of tokens, by leaving it no choice but the closer."""

from collections import deque
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from ovenbird.chat.formats.markers import plainest
from ovenbird.chat.formats.reply_format import ReplyFormat
from ovenbird.chat.reply.reader import ReplyReader
from ovenbird.results import ToolCall
from ovenbird.vocabulary.vocabulary import Vocabulary

if TYPE_CHECKING:
    from ovenbird.chat.constraints import Constraint

_MAX_CHARACTER_TOKENS = 3  # a character that the budget cuts may be finished


class ReasoningBudget:
    """A constraint that wraps the reply's other one, if it has one. Opener and closer are not counted."""

    def __init__(self, budget: int, vocabulary: Vocabulary, format: ReplyFormat, inner: "Constraint | None") -> None:
        self._left = budget
        self._vocabulary = vocabulary
        self._format = format
        self._inner = inner
        self._reader = ReplyReader(vocabulary, format)
        self._forced: deque[int] = deque()
        self._has_closed = False

    @property
    def done(self) -> bool:
        return self._inner is not None and self._inner.done

    def mask(self, logits: np.ndarray) -> None:
        if not self._forced and self._is_spent():
            self._forced.extend(self._closing())
        if self._forced:
            forced = np.full_like(logits, -np.inf)
            forced[self._forced[0]] = 0
            if self._inner:
                self._inner.mask(forced)
            if np.isfinite(forced[self._forced[0]]):
                logits[:] = forced
                return
            self._forced.clear()  # a regex or grammar describes this part of the reply, and knows no such closer
        if self._inner:
            self._inner.mask(logits)

    def accept(self, token: int) -> None:
        if not self._forced and self._is_spent() and token == (closing := self._closing())[0]:
            self._forced.extend(closing)  # a reply that was cut short is being read again
        if self._forced and self._forced.popleft() != token:
            self._forced.clear()
        elif self._reader.is_reasoning:
            self._left -= 1
        was_reasoning = self._reader.is_reasoning
        self._reader.push(token)
        self._has_closed |= was_reasoning and not self._reader.is_reasoning and self._left <= 0
        if self._inner:
            self._inner.accept(token)

    def check(self, text: str, tool_calls: Sequence[ToolCall] = ()) -> None:
        if self._inner:
            self._inner.check(text, tool_calls)

    def _is_spent(self) -> bool:
        may_finish_character = self._reader.is_within_character and self._left > -_MAX_CHARACTER_TOKENS
        return self._reader.is_reasoning and self._left <= 0 and not may_finish_character

    def _closing(self) -> list[int]:
        """Where a new message could be more reasoning, the answer is opened too, once a call has had its chance."""
        format = self._format
        assert format.reasoning
        text = format.reasoning.closer + format.joint
        if format.joint and format.content and (self._has_closed or not format.toolset):
            text += plainest(format.content[0].opener)
        return self._vocabulary.encode(text, parse_special=True, continues=True)
