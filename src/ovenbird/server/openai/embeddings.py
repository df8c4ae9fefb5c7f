"""/v1/embeddings"""

import base64
import re
from typing import Literal

import numpy as np
from pydantic import Field

from ovenbird import Engine, InputError
from ovenbird.server.embed import embed, reply_name
from ovenbird.server.request import Answer, Json, Request, Texts, listed
from ovenbird.server.served import Served

_OPENAI_MODEL = re.compile(r"text-embedding-(ada-002|3-small|3-large)")
_SEND_STRINGS = "send strings instead; in LangChain, set check_embedding_ctx_length=False"


class EmbeddingRequest(Request):
    """A request for a vector for each text, or list of token ids."""

    JOB = "embeddings"
    INPUT = "input"

    input: Texts = Field(examples=["A sentence."])
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    truncate: bool | None = None
    prompt_name: str | None = None

    async def respond(self, served: Served[Engine]) -> Answer:
        texts = listed(self.input)
        await served.run(self._check_ids, texts, served)
        truncate = served.truncate if self.truncate is None else self.truncate
        vectors, count = await embed(
            served, texts, truncate=truncate, dimensions=self.dimensions, prompt=self.prompt_name
        )
        yield {
            "object": "list",
            "model": reply_name(self.model, served),
            "data": await served.run(self._entries, vectors),
            "usage": {"prompt_tokens": count, "total_tokens": count},
        }

    def field_for(self, setting: str) -> str | None:
        return super().field_for("prompt_name" if setting == "prompt" else setting)

    def _check_ids(self, texts: list[str | list[int]], served: Served[Engine]) -> None:
        """LangChain sends tiktoken's ids unless told not to, and to any other model they spell nonsense."""
        for index, text in enumerate(texts):
            if isinstance(text, str):
                return
            if _OPENAI_MODEL.fullmatch(self.model):
                raise InputError(f"token ids for {self.model} mean something else to {served.name}; {_SEND_STRINGS}")
            if (largest := max(text, default=0)) >= served.runner.vocabulary_size:
                problem = f"text {index} has the token id {largest}, which is not in the vocabulary of {served.name}"
                raise InputError(f"{problem}; {_SEND_STRINGS}")

    def _entries(self, vectors: list[np.ndarray]) -> list[Json]:
        return [
            {"object": "embedding", "index": index, "embedding": self._encode(vector)}
            for index, vector in enumerate(vectors)
        ]

    def _encode(self, vector: np.ndarray) -> str | list[float]:
        if self.encoding_format == "base64":
            return base64.b64encode(vector.astype("<f4").tobytes()).decode()
        return vector.tolist()
