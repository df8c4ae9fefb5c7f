"""Adding to a conversation, and keeping it within the context."""

import bisect
import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ovenbird.base.errors import ContextOverflowError, InputError, OptionError, StateError, TemplateError
from ovenbird.base.tokens import common_prefix
from ovenbird.chat.conversation import CONSTRAINING, RENDERING, Conversation, toolset_of
from ovenbird.chat.formats.reply_format import PLAIN, ReplyFormat
from ovenbird.chat.messages import Message
from ovenbird.chat.reply.reader import ReplyReader
from ovenbird.chat.template.chat_template import ChatTemplate
from ovenbird.settings import Settings
from ovenbird.vocabulary.vocabulary import Vocabulary, check_text

log = logging.getLogger(__name__)

MAX_PICTURES = 256
_PIECE_CHARACTERS = 1 << 14
_CLEAR_EXCESS = 1 << 13  # tokens: more than cutting the longest text into pieces can add to its count


class ConversationEditor:
    """Makes each conversation from the last, within `context` tokens. `limited_by` names the option that sets it."""

    def __init__(self, template: ChatTemplate, vocabulary: Vocabulary, context: int, limited_by: str) -> None:
        self.vocabulary = vocabulary
        self._template = template
        self._context = context
        self._limited_by = limited_by

    def add_tokens(self, old: Conversation, added: list[int], settings: Settings) -> Conversation:
        """After a message, raw input starts or continues the assistant's turn."""
        if not added:
            return old
        if not old.messages:
            return self._fit(Conversation.raw(old.tokens + added), settings)
        old = self._prompted(old, settings)
        reader = self.read(old, old.turn_start, old.tokens[old.turn_start :], added)
        turn = old.turn_after(reader, old.turn_start)
        return self._fit(replace(old, tokens=old.tokens + added, turn=turn, constraints={}), settings)

    def add_messages(self, old: Conversation, added: Sequence[Mapping[str, Any]], settings: Settings) -> Conversation:
        if not added:
            return old
        checked = [Message.parse(message) for message in added]
        kept = checked[max(_turn_starts(checked), default=0) :] if settings.overflow == "drop_oldest" else checked
        # A template may leave out an assistant's reasoning.
        self.check_not_huge("".join(message.text for message in kept if message.role != "assistant"))
        pictures = [picture for message in checked for picture in message.pictures]
        if len(pictures) > MAX_PICTURES:
            raise InputError(f"{len(pictures):,} pictures are over the limit of {MAX_PICTURES} at a time")
        new = self._fit(self._with(old, (*old.all_messages, *checked), settings), settings)
        for picture in set(pictures).intersection(new.pictures) if pictures else ():
            picture.verify()
        return new

    def undo(self, old: Conversation, settings: Settings) -> Conversation:
        if not (starts := _turn_starts(old.messages)):
            raise StateError("there is no user message to undo")
        return self._with(old, old.messages[: starts[-1]], settings)

    def ready(self, old: Conversation, settings: Settings) -> Conversation:
        """The conversation that a reply with these settings is to follow."""
        if not old.messages and toolset_of(settings.changed(RENDERING)):
            raise OptionError(
                "tools go through the chat template; use add_message rather than add_query_chunk", field="tools"
            )
        reserve = min(self._context // 4, self._context if settings.max_tokens is None else settings.max_tokens)
        new = self._fit(self._prompted(old, settings), settings, reserve)
        if not new.tokens:
            raise InputError("there is nothing to reply to: the messages, or the session, are empty")
        constraints = settings.changed(CONSTRAINING)
        resumed = constraints == new.constraints
        return replace(new, constraints=constraints, reply_start=new.reply_start if resumed else len(new.tokens))

    def check_length(self, length: int, what: str = "the input") -> None:
        if length > self._context:
            raise self._overflow(f"{what} needs {length} tokens")

    def check_not_huge(self, text: str, what: str = "the input") -> None:
        """Refuse a text that is far too long from its start alone, as encoding all of it would take seconds."""
        most = self._context + _CLEAR_EXCESS
        count = 0
        if len(text) <= 4 * most:
            return
        check_text(text)
        for stop in range(_PIECE_CHARACTERS, len(text), _PIECE_CHARACTERS):
            count += len(self.vocabulary.encode(text[stop - _PIECE_CHARACTERS : stop], parse_special=True))
            if count > most:
                raise self._overflow(f"{what} needs about {count * len(text) // stop} tokens")

    def reply_format(self, conversation: Conversation, start: int) -> ReplyFormat:
        """How to read an assistant's turn that begins at `start`. Raw text is never parsed."""
        if not conversation.messages:
            return PLAIN
        options = conversation.rendering.get("template_options")
        return self._template.reply_format(conversation.tokens[:start], conversation.toolset, options)

    def read(self, conversation: Conversation, start: int, earlier: list[int], tokens: list[int]) -> ReplyReader:
        """A reader that has read `tokens`, which follow `earlier` in the assistant's turn that begins at `start`."""
        format = self.reply_format(conversation, start)
        reader = ReplyReader(self.vocabulary, format, prompt=conversation.tokens[:start], earlier=earlier)
        is_complete = not self.vocabulary.end_ids.isdisjoint(tokens[-1:])
        for token in tokens:
            reader.push(token)
        reader.finish(complete=is_complete)
        return reader

    def _overflow(self, need: str) -> ContextOverflowError:
        return ContextOverflowError(
            f"{need} and the context holds {self._context}; shorten it or raise {self._limited_by}"
        )

    def _with(self, old: Conversation, messages: tuple[Message, ...], settings: Settings) -> Conversation:
        """With other messages, and no open turn. Templates may refuse a conversation that has no question yet."""
        prompted = bool(messages) and messages[-1].role in ("user", "tool")
        new = replace(old.with_rendering(settings.changed(RENDERING)), messages=messages, prompted=prompted)
        try:
            tokens = self.render(new, messages, is_open=_continues(messages, settings))
        except TemplateError:
            if _turn_starts(messages):
                raise
            tokens = old.tokens[: old.preamble]
            new = replace(new, prompted=False)
        return replace(new, tokens=tokens, turn=None, turn_start=len(tokens), reply_start=len(tokens))

    def _prompted(self, old: Conversation, settings: Settings) -> Conversation:
        """Rendered again if the assistant's turn is not open yet, or a call changes how the template writes it."""
        rendering = settings.changed(RENDERING)
        if not old.messages or len(old.tokens) > old.turn_start or (old.prompted and rendering == old.rendering):
            return old
        new = replace(old.with_rendering(rendering), prompted=True)
        if _continues(new.messages, settings):
            return self._reopened(new, settings)
        tokens = self.render(new, new.messages)
        return replace(new, tokens=tokens, turn_start=len(tokens), reply_start=len(tokens))

    def _reopened(self, old: Conversation, settings: Settings) -> Conversation:
        """The last message becomes the open turn: a reply that was cut short, which the next one goes on with."""
        *earlier, last = old.messages
        tokens = self.render(old, old.messages, is_open=True)
        start = common_prefix(tokens, self.render(old, earlier))
        return replace(
            old,
            tokens=tokens,
            messages=tuple(earlier),
            turn=replace(last, prefix=False),
            turn_start=start,
            reply_start=start,
            constraints=settings.changed(CONSTRAINING),
        )

    def render(self, like: Conversation, messages: Sequence[Message], is_open: bool = False) -> list[int]:
        """The tokens of `like` if it had these messages. The last one `is_open` if the reply is to continue it."""
        preamble = like.tokens[: like.preamble]
        if not messages:
            return preamble
        tokens = self._template.render(
            messages,
            toolset=like.toolset,
            options=like.rendering.get("template_options"),
            add_generation_prompt=like.prompted,
            continue_final_message=is_open,
        )
        return preamble + tokens[1:] if preamble and tokens[:1] == [self.vocabulary.bos] else preamble + tokens

    def _fit(self, old: Conversation, settings: Settings, reserve: int = 0) -> Conversation:
        new = old
        if settings.overflow == "drop_oldest" and len(old.tokens) + reserve > self._context:
            new = self._without_oldest(old)
        self.check_length(len(new.tokens))
        if count := new.dropped - old.dropped:
            log.warning("the context of %d tokens is full; the oldest %d messages were dropped", self._context, count)
        return new

    def _without_oldest(self, old: Conversation) -> Conversation:
        """Down to half the context, since all that remains must be computed again and that should be seldom."""
        starts = _turn_starts(old.messages)
        turn = old.tokens[old.turn_start :]
        if len(starts) < 2:
            return old
        system = tuple(message for message in old.messages[: starts[0]] if message.role == "system")

        def fits(start: int) -> bool:
            return len(self.render(old, system + old.messages[start:])) + len(turn) <= self._context // 2

        messages = system + old.messages[starts[bisect.bisect_left(starts, True, 1, len(starts) - 1, key=fits)] :]
        tokens = self.render(old, messages)
        return replace(
            old,
            tokens=tokens + turn,
            messages=messages,
            turn_start=len(tokens),
            reply_start=old.reply_start - old.turn_start + len(tokens),
            dropped=old.dropped + len(old.messages) - len(messages),
        )


def _turn_starts(messages: Sequence[Message]) -> list[int]:
    return [index for index, message in enumerate(messages) if message.role == "user"]


def _continues(messages: Sequence[Message], settings: Settings) -> bool:
    """Whether the last message is the start of the reply."""
    if not messages or messages[-1].role != "assistant" or not (messages[-1].prefix or settings.continue_final_message):
        return False
    if len(messages) == 1:
        raise InputError(
            "the message to continue must follow another, such as the user's question", field="continue_final_message"
        )
    return True
