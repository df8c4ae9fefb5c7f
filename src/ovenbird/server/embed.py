"""The one way to embeddings, whatever the dialect."""

from collections.abc import Sequence

import numpy as np

from ovenbird import ContextOverflowError, Engine, InputError
from ovenbird.server import limits
from ovenbird.server.errors import ApiError
from ovenbird.server.request import check_may_fit
from ovenbird.server.served import Served

_TEXTS_PER_CALL = 16  # Between calls, the work of a client that has left can be dropped.


async def embed(
    served: Served[Engine], texts: Sequence[str | list[int]], *, truncate: bool = False, dimensions: int | None = None
) -> tuple[list[np.ndarray], int]:
    """A vector for each text, and the number of tokens in them all."""
    engine = served.runner
    if len(texts) > limits.EMBEDDING_INPUTS:
        raise InputError(f"{len(texts):,} texts are over the limit of {limits.EMBEDDING_INPUTS:,}")
    if dimensions not in (None, engine.width):
        raise ApiError(f"{served.name} gives {engine.width}, and cannot shorten them", field="dimensions")
    tokens = await served.run(_tokenize, engine, texts)
    vectors: list[np.ndarray] = []
    for start in range(0, len(tokens), _TEXTS_PER_CALL):
        vectors.extend(await served.run(engine.embed, tokens[start : start + _TEXTS_PER_CALL]))
    return vectors, sum(map(len, tokens))


def _tokenize(engine: Engine, texts: Sequence[str | list[int]]) -> list[list[int]]:
    """Checks them all first, so that one bad text costs no work and is named by its place in the request."""
    tokens = []
    for index, text in enumerate(texts):
        if not text:
            raise InputError(f"text {index} is empty")
        check_may_fit(len(text), engine, f"text {index}")
        tokens.append(engine.embedding_tokens(text) if isinstance(text, str) else text)
        if len(tokens[-1]) > engine.context_length:
            sizes = f"has {len(tokens[-1]):,} tokens, and the context holds {engine.context_length:,}"
            raise ContextOverflowError(f"text {index} {sizes}; split it")
    return tokens
