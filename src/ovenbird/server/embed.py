"""The one way to embeddings, whatever the dialect."""

import logging
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from typing import TypeVar

import numpy as np

from ovenbird import ContextOverflowError, Engine, InputError
from ovenbird.base.cancellation import checkpoint
from ovenbird.loading.ollama.name import plain
from ovenbird.server import limits
from ovenbird.server.served import Served

log = logging.getLogger(__name__)

_T = TypeVar("_T")

_TEXTS_PER_TURN = 16
_TOKENS_PER_TURN = 2048
_HOW_TO_TRUNCATE = 'send "truncate": true, or start the server with --truncate'


async def embed(
    served: Served[Engine],
    texts: Sequence[str | list[int]],
    *,
    truncate: bool = False,
    dimensions: int | None = None,
    prompt: str | None = None,
) -> tuple[list[np.ndarray], int]:
    """A vector for each text, and the number of tokens in them all."""
    engine = served.runner
    check_count(texts)
    embed_some = partial(engine.embed, truncate=truncate, dimensions=dimensions, prompt=prompt)

    def embed_all() -> tuple[list[np.ndarray], int]:
        embed_some([])  # which checks the model and the settings
        lengths = _count_tokens(engine, texts, truncate, prompt)
        served.activity.input_tokens = sum(lengths)
        return [vector for some in in_turns(texts, lengths) for vector in embed_some(some)], sum(lengths)

    return await served.run(embed_all)


def reply_name(asked_for: str, served: Served[Engine]) -> str:
    """The model's real name. Vectors of two models cannot be mixed, so a stand-in is worth a warning."""
    if plain(asked_for) not in map(plain, ("", served.name, *served.spellings)):
        _warn_of_stand_in(asked_for[:100], served.name, "chat" in served.jobs and not served.card.is_embedder)
    return served.name


def in_turns(texts: Sequence[_T], lengths: Sequence[int]) -> Iterator[list[_T]]:
    """A few texts at a time. Jobs run in order of arrival, so a later request would otherwise wait for them all."""
    some: list[_T] = []
    tokens = 0
    for text, length in zip(texts, lengths, strict=True):
        some.append(text)
        tokens += length
        if len(some) == _TEXTS_PER_TURN or tokens >= _TOKENS_PER_TURN:
            yield some
            checkpoint()
            some = []
            tokens = 0
    if some:
        yield some


def check_count(texts: Sequence[object]) -> None:
    if len(texts) > limits.EMBEDDING_INPUTS:
        raise InputError(f"{len(texts):,} texts are over the limit of {limits.EMBEDDING_INPUTS:,}")


def check_may_fit(text: str, engine: Engine, what: str) -> None:
    """Refuse a hopeless text at once: tokenising megabytes, only to count them, takes seconds."""
    if len(text) > engine.context_length * limits.CHARACTERS_PER_TOKEN:
        raise overflow(f"{what} has {len(text):,} characters", engine)


def overflow(problem: str, engine: Engine, tokens: int | None = None) -> ContextOverflowError:
    holds = f"the context holds {engine.context_length:,} tokens"
    message = f"{problem}, and {holds}; split it, {_HOW_TO_TRUNCATE}"
    return ContextOverflowError(message, tokens=tokens, context_length=engine.context_length)


def _count_tokens(engine: Engine, texts: Sequence[str | list[int]], truncate: bool, prompt: str | None) -> list[int]:
    """Checks them all first, so that one bad text costs no work and is named by its place in the request."""
    lengths = []
    for index, text in enumerate(texts):
        checkpoint()
        what = f"text {index}"
        if text == "" and not truncate:
            raise InputError(f"{what} is empty; leave it out, {_HOW_TO_TRUNCATE}")
        if isinstance(text, str) and not truncate:
            check_may_fit(text, engine, what)
        length = len(engine.embedding_tokens(text, truncate=truncate, prompt=prompt))
        if not length:
            raise InputError(f"{what} is empty, and {engine.name} has no vector for that")
        if length > engine.context_length:
            raise overflow(f"{what} has {length:,} tokens", engine, length)
        lengths.append(length)
    return lengths


@lru_cache(256)  # once for each name
def _warn_of_stand_in(asked_for: str, name: str, is_chat_model: bool) -> None:
    advice = "; a chat model's vectors are poor for search, so add --embedding-model" if is_chat_model else ""
    log.warning("%r is not served, so its embeddings come from %s%s", asked_for, name, advice)
