"""The one way to embeddings, whatever the dialect."""

import logging
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from typing import TypeVar

import numpy as np

from ovenbird import ContextOverflowError, Engine, InputError
from ovenbird.server import limits
from ovenbird.server.served import Served

log = logging.getLogger(__name__)

_T = TypeVar("_T")

_TEXTS_PER_CALL = 16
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
    await served.run(embed_some, [])  # which checks the model and the settings
    tokens = await served.run(_count_tokens, engine, texts, truncate, prompt)
    vectors: list[np.ndarray] = []
    for some in in_calls(texts):
        vectors.extend(await served.run(embed_some, some))
    return vectors, tokens


def reply_name(asked_for: str, served: Served[Engine]) -> str:
    """The model's real name. Vectors of two models cannot be mixed, so a stand-in is worth a warning."""
    own_names = {name.lower().removesuffix(":latest") for name in ("", served.name, *served.spellings)}
    if asked_for.lower().removesuffix(":latest") not in own_names:
        _warn_of_stand_in(asked_for[:100], served.name, "chat" in served.jobs and not served.card.is_embedder)
    return served.name


def in_calls(texts: Sequence[_T]) -> Iterator[Sequence[_T]]:
    """A few texts at a time. Between calls, the work of a client that has left can be dropped."""
    return (texts[start : start + _TEXTS_PER_CALL] for start in range(0, len(texts), _TEXTS_PER_CALL))


def check_count(texts: Sequence[object]) -> None:
    if len(texts) > limits.EMBEDDING_INPUTS:
        raise InputError(f"{len(texts):,} texts are over the limit of {limits.EMBEDDING_INPUTS:,}")


def check_may_fit(text: str, engine: Engine, what: str) -> None:
    """Refuse a hopeless text at once: tokenising megabytes, only to count them, takes seconds."""
    if len(text) > engine.context_length * limits.CHARACTERS_PER_TOKEN:
        raise overflow(f"{what} has {len(text):,} characters", engine)


def overflow(problem: str, engine: Engine) -> ContextOverflowError:
    holds = f"the context holds {engine.context_length:,} tokens"
    return ContextOverflowError(f"{problem}, and {holds}; split it, {_HOW_TO_TRUNCATE}")


def _count_tokens(engine: Engine, texts: Sequence[str | list[int]], truncate: bool, prompt: str | None) -> int:
    """Checks them all first, so that one bad text costs no work and is named by its place in the request."""
    total = 0
    for index, text in enumerate(texts):
        what = f"text {index}"
        if text == "" and not truncate:
            raise InputError(f"{what} is empty; leave it out, {_HOW_TO_TRUNCATE}")
        if isinstance(text, str) and not truncate:
            check_may_fit(text, engine, what)
        length = len(engine.embedding_tokens(text, truncate=truncate, prompt=prompt))
        if not length:
            raise InputError(f"{what} is empty, and {engine.name} has no vector for that")
        if length > engine.context_length:
            raise overflow(f"{what} has {length:,} tokens", engine)
        total += length
    return total


@lru_cache(256)  # once for each name
def _warn_of_stand_in(asked_for: str, name: str, is_chat_model: bool) -> None:
    advice = "; a chat model's vectors are poor for search, so add --embedding-model" if is_chat_model else ""
    log.warning("%r is not served, so its embeddings come from %s%s", asked_for, name, advice)
