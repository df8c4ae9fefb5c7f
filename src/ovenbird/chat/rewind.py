"""Cutting a conversation at a token, and its messages with it."""

import bisect
from collections.abc import Callable
from dataclasses import replace
from os.path import commonprefix

from ovenbird.base.tokens import common_prefix, indivisible, spans_in
from ovenbird.chat.conversation import Conversation
from ovenbird.chat.editor import ConversationEditor
from ovenbird.chat.messages import MediaPart, Message, TextPart

_PROBE = "\ue000"  # a private-use character, with which no message starts


def rewind(editor: ConversationEditor, old: Conversation, length: int) -> Conversation:
    length = indivisible(old.tokens, length).start
    if length == len(old.tokens):
        return old
    new = replace(old, tokens=old.tokens[:length], preamble=min(old.preamble, length))
    if length < old.reply_start:
        new = replace(new, reply_start=old.turn_start, constraints={})
    if length >= old.turn_start:
        turn = _cut_reply(editor, new, old.turn, old.turn_start) if old.turn and length > old.turn_start else None
        return replace(new, turn=turn)

    new = replace(new, prompted=True, turn=None, turn_start=length, reply_start=length)
    if not old.messages or length <= old.preamble:
        return replace(new, messages=())
    begin = _locator(editor, old)
    count = _count_begun(old.messages, begin, length)
    if not count:
        return replace(new, messages=())
    start = begin(count - 1)
    earlier = old.messages[: count - 1]
    last = old.messages[count - 1]
    is_whole = not editor.vocabulary.end_ids.isdisjoint(new.tokens[start:])
    if last.media:
        last = last if is_whole else _cut_among_media(editor, last, new.tokens[start:])
    elif last.role == "assistant" and earlier:
        turn = last if is_whole else _cut_reply(editor, new, last, start)
        return replace(new, messages=earlier, turn=turn, turn_start=start, reply_start=length if is_whole else start)
    elif not is_whole:
        last = replace(last, content=_kept(last.text, editor.vocabulary.decode(new.tokens[start:])))
    return replace(new, messages=(*earlier, last))


def _locator(editor: ConversationEditor, conversation: Conversation) -> Callable[[int], int]:
    """Finds where a message begins among the tokens, for any template: change it, and see what changes first."""
    messages = conversation.messages
    rendered = editor.render(conversation, messages)

    def begin(index: int) -> int:
        changed = replace(messages[index], content=_PROBE, reasoning="", tool_calls=())
        probed = (*messages[:index], changed, *messages[index + 1 :])
        return common_prefix(rendered, editor.render(conversation, probed))

    return begin


def _count_begun(messages: tuple[Message, ...], begin: Callable[[int], int], length: int) -> int:
    first = int(messages[0].role == "system")  # some templates move it into a later turn
    count = bisect.bisect_left(range(len(messages)), length, first, key=begin)
    return 0 if count == first and begin(0) >= length else count


def _cut_reply(editor: ConversationEditor, conversation: Conversation, message: Message, start: int) -> Message:
    """What the tokens from `start` leave of an assistant's message. A call that is cut is no call."""
    reader = editor.read(conversation, start, [], conversation.tokens[start:])
    pairs = zip(message.tool_calls, reader.tool_calls, strict=False)
    return Message(
        "assistant",
        content=_kept(message.text, reader.text),
        reasoning=_kept(message.reasoning, reader.reasoning),
        tool_calls=tuple(call for call, read in pairs if call.arguments == read.arguments),
    )


def _cut_among_media(editor: ConversationEditor, message: Message, tokens: list[int]) -> Message:
    """What `tokens` leave of a message: its parts up to the last medium that they begin, and some text after it."""
    assert not isinstance(message.content, str)
    parts = message.content
    spans = spans_in(tokens)
    begun = sum(media.part == 0 for *_, media in spans)
    places = [-1, *(index for index, part in enumerate(parts) if isinstance(part, MediaPart)), len(parts)]
    kept = parts[: places[begun] + 1]
    following = replace(message, content=parts[len(kept) : places[begun + 1]])
    text_start = spans[-1][0] + spans[-1][1] if spans else 0
    text = _kept(following.text, editor.vocabulary.decode(tokens[text_start:], special=False))
    return replace(message, content=(*kept, TextPart(text)) if kept and text else kept or text)


def _kept(whole: str, seen: str) -> str:
    """The start of `whole` that is in `seen`. Templates may strip a message, so leading space does not count."""
    body = whole.lstrip()
    return whole[: len(whole) - len(body)] + commonprefix([body, seen.lstrip()])  # noqa: RUF071
