"""The `context` of /api/generate: earlier exchanges as token ids, which the client sends back with its next prompt."""

import logging
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

from ovenbird import Engine
from ovenbird.base.tokens import common_prefix
from ovenbird.chat.messages import Message
from ovenbird.chat.overflow import History
from ovenbird.server.generate import characters_in
from ovenbird.server.request import Json, check_may_fit

log = logging.getLogger(__name__)

_OPENING_TOKENS = 3  # enough for a control token and a role


def fitted_context(context: list[int], turn: Sequence[Json], engine: Engine, settings: Mapping[str, Any]) -> list[int]:
    """What stays of `context` before the messages of `turn`, by the rule of `drop_oldest`."""
    check_may_fit(characters_in(turn), engine, "the prompt")
    bos = context[:1] if context[0] == engine.tokenizer.bos_id else []
    opening = _opening(turn, engine, settings)[len(bos) :][:_OPENING_TOKENS]
    earliest = max(len(bos) + 1, len(context) - engine.context_length)  # Nothing before this could stay.
    places = range(earliest, len(context))
    starts = [len(bos), *(at for at in places if context[at : at + len(opening)] == opening), len(context)]

    sizes = [stop - start for start, stop in pairwise(starts)]
    sizes.append(len(engine.chat_tokens(turn, **settings)))
    room = engine.context_length - len(bos)
    # To the rule, each exchange is one message.
    history = History([Message("user")] * len(sizes), sizes, room, has_tools=False, earlier=None)
    cut = history.cut(lambda cut: room - history.size(cut), settings.get("max_tokens"))
    if dropped := cut.kept(len(sizes))[0]:
        log.warning("the context of %d tokens is full; its oldest exchanges were dropped", engine.context_length)
    kept = context[starts[dropped] :]
    return bos + kept if kept else []


def _opening(turn: Sequence[Json], engine: Engine, settings: Mapping[str, Any]) -> list[int]:
    """The tokens with which the template begins such an exchange, whatever the question."""
    *system, _ = turn
    one, other = (engine.chat_tokens([*system, {"role": "user", "content": text}], **settings) for text in "a0")
    return one[: common_prefix(one, other)]
