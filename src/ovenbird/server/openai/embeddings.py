"""/v1/embeddings"""

import base64
from typing import Literal

import numpy as np
from pydantic import Field

from ovenbird import Engine
from ovenbird.server.embed import embed
from ovenbird.server.request import Answer, Json, Request, Texts, listed
from ovenbird.server.served import Served


class EmbeddingRequest(Request):
    JOB = "embeddings"
    INPUT = "input"

    input: Texts = Field(examples=["A sentence."])
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None

    async def respond(self, served: Served[Engine]) -> Answer:
        vectors, count = await embed(served, listed(self.input), truncate=served.truncate, dimensions=self.dimensions)
        yield {
            "object": "list",
            "model": served.name,
            "data": await served.run(self._entries, vectors),
            "usage": {"prompt_tokens": count, "total_tokens": count},
        }

    def _entries(self, vectors: list[np.ndarray]) -> list[Json]:
        return [
            {"object": "embedding", "index": index, "embedding": self._encode(vector)}
            for index, vector in enumerate(vectors)
        ]

    def _encode(self, vector: np.ndarray) -> str | list[float]:
        if self.encoding_format == "base64":
            return base64.b64encode(vector.astype("<f4").tobytes()).decode()
        return vector.tolist()
