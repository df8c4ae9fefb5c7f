"""About how many tokens each message takes in a prompt, found without rendering the conversation."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ovenbird.base.cancellation import checkpoint
from ovenbird.base.errors import TemplateError
from ovenbird.chat.messages import Message
from ovenbird.chat.template.chat_template import ChatTemplate
from ovenbird.results import ToolCall
from ovenbird.vocabulary.vocabulary import Vocabulary

_SAMPLES = 4
_SAMPLE_CHARACTERS = 128

QUESTION = Message("user", "?")
_ANSWER = Message("assistant", "!")
_CALL = Message("assistant", tool_calls=(ToolCall("abcdefghi", "f", '{"x": 1}'),))
_RESULT = Message("tool", "1", tool_call_id="abcdefghi")
_THOUGHT = "Let me think. " * 20


class SizeEstimator:
    """The sizes of messages under one template: their text, from samples of it, and what the template puts around it.

    A message's size does not depend on those after it, except that many templates drop the reasoning of past turns.
    """

    def __init__(self, template: ChatTemplate, vocabulary: Vocabulary, options: Mapping[str, Any] | None) -> None:
        self._template = template
        self._vocabulary = vocabulary
        self._options = options
        asked = self._length(QUESTION)
        answered = self._length(QUESTION, _ANSWER, QUESTION)
        called = self._length(QUESTION, _CALL, _RESULT)
        self._per_message = max(1, (answered - asked) // 2 - 1)
        self._per_call = max(0, called - asked - 2 * self._per_message - self._count('f{"x": 1}1'))
        self._shows_past_reasoning = self._length(QUESTION, replace(_ANSWER, reasoning=_THOUGHT), QUESTION) > answered
        self._shows_reasoning = self._length(QUESTION, replace(_CALL, reasoning=_THOUGHT), _RESULT) > called

    def sizes(self, messages: Sequence[Message]) -> list[int]:
        turn = max((index for index, message in enumerate(messages) if message.role == "user"), default=0)
        return [
            self._size(message, self._shows_reasoning if index > turn else self._shows_past_reasoning)
            for index, message in enumerate(messages)
        ]

    def _size(self, message: Message, shows_reasoning: bool) -> int:
        checkpoint()
        size = self._per_message + self._count(message.text)
        size += self._count(message.reasoning) if shows_reasoning else 0
        size += sum(self._per_call + self._count(call.name + call.arguments) for call in message.tool_calls)
        return size + sum(map(self._template.medium_length, message.media))

    def _count(self, text: str) -> int:
        sample = text
        if len(text) > _SAMPLES * _SAMPLE_CHARACTERS:
            starts = (len(text) * number // _SAMPLES for number in range(_SAMPLES))
            sample = "".join(text[start : start + _SAMPLE_CHARACTERS] for start in starts)
        return len(self._vocabulary.encode(sample, parse_special=True)) * len(text) // len(sample) if text else 0

    def _length(self, *messages: Message) -> int:
        try:
            return len(self._template.render(messages, options=self._options))
        except TemplateError:  # it may still take the real conversation
            return 0
