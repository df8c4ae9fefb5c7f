"""Adding messages to a long rendering without rendering all of it, so that a turn's cost does not grow with the past.

Most templates write a message by itself, its neighbours and the first turn. For those, a window of the conversation
is rendered before and after the addition, and the difference is applied to the whole:

    rendered   first turn | ............ | last two turns
    window     first turn |                last two turns          -> last two turns, rewritten | added messages
"""

import json
from collections.abc import Callable, Sequence
from itertools import islice
from typing import NamedTuple

from ovenbird.base.errors import TemplateError
from ovenbird.chat.formats.samples import FIRST
from ovenbird.chat.messages import Message
from ovenbird.results import ToolCall
from ovenbird.runtime.sequence import common_prefix

MIN_MESSAGES = 24  # below this, two windows cost as much as the whole

_OVERLAP = 8  # tokens before the change that the window and the whole must share


class State(NamedTuple):
    messages: Sequence[Message]
    prompted: bool


Render = Callable[[State], list[int]]


def splice(render: Render, tokens: list[int], old: State, new: State) -> list[int] | None:
    """The tokens of `new`, given those of `old`, whose messages it goes on from. None if a window cannot tell."""
    added = new.messages[len(old.messages) :]
    if any(message.role == "system" or not message.is_plain for message in added):
        return None
    head = _second_question(old.messages, range(len(old.messages)))
    tail = _second_question(old.messages, range(len(old.messages) - 1, -1, -1))
    if head is None or tail is None or tail <= head:
        return None
    window = [*old.messages[:head], *old.messages[tail:]]
    before = render(State(window, old.prompted))
    after = render(State([*window, *added], new.prompted))
    start = max(0, common_prefix(before, after) - _OVERLAP)
    kept = len(tokens) - len(before) + start
    return tokens[:kept] + after[start:] if kept >= 0 and tokens[kept:] == before[start:] else None


def can_splice(render: Render) -> bool:
    """Whether splicing agrees with the template, which it does not if that counts turns or calls, or drops old ones."""
    messages = [Message("system", "zqsystem")]
    for turn, has_call in enumerate([False, True, False, False, True]):  # the window leaves out the second
        call = ToolCall(f"zqcallid{turn}", FIRST.name, json.dumps(FIRST.arguments))
        messages.append(Message("user", f"zqquestion {has_call}"))
        if has_call:
            messages.append(Message("assistant", reasoning=f"zqplan {turn}", tool_calls=(call,)))
            messages.append(Message("tool", f"zqresult {turn}", tool_call_id=call.id))
        messages.append(Message("assistant", f"zqanswer {turn}", reasoning=f"zqthought {turn}"))
    old = State(messages[:-5], prompted=True)
    new = State(messages[:-1], prompted=True)
    try:
        return splice(render, render(old), old, new) == render(new)
    except TemplateError:
        return False


def _second_question(messages: Sequence[Message], order: range) -> int | None:
    return next(islice((index for index in order if messages[index].role == "user"), 1, None), None)
