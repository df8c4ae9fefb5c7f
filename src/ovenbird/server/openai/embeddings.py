"""/v1/embeddings"""

import base64
from typing import Literal

import numpy as np
from pydantic import Field

from ovenbird import ContextOverflowError, Engine
from ovenbird.server import limits
from ovenbird.server.catalog import Catalog
from ovenbird.server.errors import ApiError
from ovenbird.server.openai.request import Answer, Request, Texts, check_may_fit, listed

_TEXTS_PER_CALL = 16  # Between calls, the work of a client that has left can be dropped.


class EmbeddingRequest(Request):
    INPUT = "input"

    input: Texts = Field(examples=["A sentence."])
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None

    async def answer(self, catalog: Catalog) -> Answer:
        served, texts = catalog.find(self.model, "embeddings"), listed(self.input)
        engine: Engine = served.runner
        if len(texts) > limits.EMBEDDING_INPUTS:
            raise ApiError(f"{len(texts):,} texts are over the limit of {limits.EMBEDDING_INPUTS:,}", param="input")
        if self.dimensions not in (None, engine.width):
            raise ApiError(f"{served.name} gives {engine.width}, and cannot shorten them", param="dimensions")
        vectors: list[np.ndarray] = []
        with self.naming_fields():
            tokens = await served.run(_tokenize, engine, texts)
            for start in range(0, len(tokens), _TEXTS_PER_CALL):
                vectors.extend(await served.run(engine.embed, tokens[start : start + _TEXTS_PER_CALL]))
        count = sum(map(len, tokens))
        yield {
            "object": "list",
            "model": served.name,
            "data": [
                {"object": "embedding", "index": index, "embedding": self._encode(vector)}
                for index, vector in enumerate(vectors)
            ],
            "usage": {"prompt_tokens": count, "total_tokens": count},
        }

    def _encode(self, vector: np.ndarray) -> str | list[float]:
        if self.encoding_format == "base64":
            return base64.b64encode(vector.astype("<f4").tobytes()).decode()
        return vector.tolist()


def _tokenize(engine: Engine, texts: list[str | list[int]]) -> list[list[int]]:
    """Checks them all first, so that one bad text costs no work and is named by its place in the request."""
    tokens = []
    for index, text in enumerate(texts):
        if not text:
            raise ApiError(f"text {index} is empty", param="input")
        check_may_fit(len(text), engine, f"text {index}")
        tokens.append(engine.embedding_tokens(text) if isinstance(text, str) else text)
        if len(tokens[-1]) > engine.context_length:
            sizes = f"has {len(tokens[-1]):,} tokens, and the context holds {engine.context_length:,}"
            raise ContextOverflowError(f"text {index} {sizes}; split it")
    return tokens
