"""Adding to a conversation, and keeping it within the context."""

import json
import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, lru_cache
from typing import Any

from ovenbird.base.cancellation import checkpoint
from ovenbird.base.errors import ContextOverflowError, InputError, OptionError, StateError, TemplateError
from ovenbird.base.tokens import common_prefix
from ovenbird.chat.conversation import CONSTRAINING, RENDERING, Conversation, toolset_of
from ovenbird.chat.estimates import QUESTION, SizeEstimator
from ovenbird.chat.formats.reply_format import ReplyFormat
from ovenbird.chat.messages import Message, parse_messages
from ovenbird.chat.overflow import REPLY_SHARE, Cut, History
from ovenbird.chat.reply.reader import ReplyReader
from ovenbird.chat.template.chat_template import ChatTemplate
from ovenbird.settings import Settings
from ovenbird.vocabulary.vocabulary import Vocabulary, check_text

log = logging.getLogger(__name__)

_KEPT_ESTIMATORS = 16
_PIECE_CHARACTERS = 1 << 14
_CLEAR_EXCESS = 1 << 13  # tokens: more than cutting the longest text into pieces can add to its count


class ConversationEditor:
    """The operations on a conversation. Each makes a new one from the last, within `context` tokens.

    `limited_by` names the option that sets the context.
    """

    def __init__(self, template: ChatTemplate, vocabulary: Vocabulary, context: int, limited_by: str) -> None:
        self.vocabulary = vocabulary
        self._template = template
        self._context = context
        self._limited_by = limited_by
        self._estimator = lru_cache(_KEPT_ESTIMATORS)(self._new_estimator)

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
        checked = parse_messages(added)
        messages = (*old.all_messages, *checked)
        if settings.overflow == "drop_oldest" and _turn_starts(messages):
            unrendered = _awaiting(old, messages, settings)
            new = self._without_oldest(unrendered, [], max_tokens=0, is_open=_continues(messages, settings))
        else:
            self._check_not_huge(checked)
            new = self._with(old, messages, settings)
        self.check_length(len(new.tokens))
        media = {medium for message in checked for medium in message.media}
        for medium in media.intersection(new.media) if media else ():
            checkpoint()
            medium.verify()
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
        if _continues(old.messages, settings):  # while it is still a message, and is rendered with the others
            old = self._fit(old, settings, settings.max_tokens)
        new = self._fit(self._prompted(old, settings), settings, settings.max_tokens)
        if not new.tokens:
            raise InputError("there is nothing to reply to: the messages, or the session, are empty")
        if count := len(new.dropped):
            log.warning("the context of %d tokens is full; the oldest %d messages were dropped", self._context, count)
        constraints = settings.changed(CONSTRAINING)
        resumed = constraints == new.constraints
        return replace(new, constraints=constraints, reply_start=new.reply_start if resumed else len(new.tokens))

    def check_length(self, length: int, what: str = "the input") -> None:
        if length > self._context:
            raise self._overflow(f"{what} needs", length)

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
                raise self._overflow(f"{what} needs about", count * len(text) // stop)

    def reply_format(self, conversation: Conversation, start: int, skip_special_tokens: bool) -> ReplyFormat:
        """How to read an assistant's turn that begins at `start`. Raw text is never parsed."""
        if conversation.messages:
            options = conversation.rendering.get("template_options")
            format = self._template.reply_format(conversation.tokens[:start], conversation.toolset, options)
        else:
            format = self._template.raw_format
        return format.without_control_tokens() if skip_special_tokens else format

    def read(self, conversation: Conversation, start: int, earlier: list[int], tokens: list[int]) -> ReplyReader:
        """A reader that has read `tokens`, which follow `earlier` in the assistant's turn that begins at `start`."""
        format = self.reply_format(conversation, start, conversation.rendering.get("skip_special_tokens", False))
        reader = ReplyReader(self.vocabulary, format, prompt=conversation.tokens[:start], earlier=earlier)
        is_complete = not self.vocabulary.end_ids.isdisjoint(tokens[-1:])
        for token in tokens:
            reader.push(token)
        reader.finish(complete=is_complete)
        return reader

    def _overflow(self, need: str, tokens: int) -> ContextOverflowError:
        return ContextOverflowError(
            f"{need} {tokens} tokens and the context holds {self._context}; shorten it or raise {self._limited_by}",
            tokens=tokens,
            context_length=self._context,
        )

    def _with(self, old: Conversation, messages: tuple[Message, ...], settings: Settings) -> Conversation:
        """With other messages, and no open turn. Templates may refuse a conversation that has no question yet."""
        new = _awaiting(old, messages, settings)
        try:
            tokens = self.render(new, messages, is_open=_continues(messages, settings))
        except TemplateError:
            if _turn_starts(messages):
                raise
            tokens = old.tokens[: old.preamble]
            new = replace(new, prompted=False)
        return replace(new, tokens=tokens, turn_start=len(tokens), reply_start=len(tokens))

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
            follows_text=bool(preamble),
            parse_special=like.rendering.get("parse_special", False),
        )
        return preamble + tokens

    def _fit(self, old: Conversation, settings: Settings, max_tokens: int | None = 0) -> Conversation:
        """Within the context, and if messages may be dropped, with room for a reply of `max_tokens`."""
        new = old
        most_reserved = min(self._context // REPLY_SHARE, self._context if max_tokens is None else max_tokens)
        is_full = len(old.tokens) + most_reserved > self._context
        if settings.overflow == "drop_oldest" and is_full and _turn_starts(old.messages):
            turn = old.tokens[old.turn_start :]
            new = self._without_oldest(old, turn, max_tokens, rendered=old.tokens[: old.turn_start])
        self.check_length(len(new.tokens))
        return new

    def _without_oldest(
        self,
        old: Conversation,
        turn: list[int],
        max_tokens: int | None,
        *,
        is_open: bool = False,
        rendered: list[int] | None = None,
    ) -> Conversation:
        """With the messages that the rule in `overflow.py` keeps, and then the tokens of the open `turn`.

        `rendered` are the tokens of all the messages, if they are known.
        """
        estimator = self._estimator(json.dumps(old.rendering.get("template_options")))
        room = self._context - self._length_without_messages(old, estimator)
        history = History(old.messages, estimator.sizes(old.messages), room, old.toolset is not None, old.cut)
        count = len(old.messages)

        @cache
        def tokens_of(cut: Cut) -> list[int]:
            messages = [old.messages[index] for index in cut.kept(count)]
            if rendered is not None and len(messages) == count:
                return rendered
            return self.render(old, messages, is_open)

        def is_hopeless(cut: Cut) -> bool:
            return history.size(cut) > 2 * self._context + _CLEAR_EXCESS

        def spare(cut: Cut) -> int:
            return -1 if is_hopeless(cut) else self._context - len(tokens_of(cut)) - len(turn)

        cut = history.cut(spare, max_tokens)
        new = old.after_cut(cut)
        if is_hopeless(cut):
            self._check_not_huge(new.messages)
        tokens = tokens_of(cut)
        reply_start = len(tokens) + (old.reply_start - old.turn_start if turn else 0)
        return replace(new, tokens=tokens + turn, turn_start=len(tokens), reply_start=reply_start)

    def _length_without_messages(self, like: Conversation, estimator: SizeEstimator) -> int:
        """The tokens of any raw preamble, of the tools, and of the template's own words."""
        try:
            length = len(self.render(replace(like, prompted=True), [QUESTION]))
        except TemplateError:  # it may still take the real conversation
            return like.preamble
        return length - estimator.sizes([QUESTION])[0]

    def _new_estimator(self, template_options: str) -> SizeEstimator:
        return SizeEstimator(self._template, self.vocabulary, json.loads(template_options))

    def _check_not_huge(self, messages: Sequence[Message]) -> None:
        # A template may leave out an assistant's reasoning.
        self.check_not_huge("".join(message.text for message in messages if message.role != "assistant"))


def _awaiting(old: Conversation, messages: tuple[Message, ...], settings: Settings) -> Conversation:
    """With other messages, whose tokens are still to be rendered."""
    prompted = bool(messages) and messages[-1].role in ("user", "tool")
    cut = old.cut if old.cut and old.cut.start <= len(old.messages) else None  # an undo or a rewind may have passed it
    rendering = settings.changed(RENDERING)
    return replace(old.with_rendering(rendering), messages=messages, prompted=prompted, turn=None, cut=cut)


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
