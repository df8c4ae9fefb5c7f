"""/api/embed, and the older /api/embeddings"""

import time

from pydantic import Field, PrivateAttr

from ovenbird import Engine
from ovenbird.server.embed import embed, reply_name
from ovenbird.server.ollama.request import nanoseconds
from ovenbird.server.request import Answer, List, Request
from ovenbird.server.served import Served


class OllamaEmbedRequest(Request):
    """A request for the vectors of one or more texts."""

    JOB = "embeddings"
    INPUT = "input"
    HARMLESS = Request.HARMLESS | {"options", "runner"}

    input: str | List[str] = Field("", examples=["A sentence."])
    truncate: bool = True  # as in Ollama
    dimensions: int = Field(0, ge=0)

    _received: float = PrivateAttr(default_factory=time.perf_counter)

    async def respond(self, served: Served[Engine]) -> Answer:
        load_seconds = time.perf_counter() - self._received
        texts = self.input if isinstance(self.input, list) else [self.input] if self.input else []
        vectors, count = await embed(served, texts, truncate=self.truncate, dimensions=self.dimensions or None)
        yield {
            "model": reply_name(self.model, served),
            "embeddings": await served.run(lambda: [vector.tolist() for vector in vectors]),
            "total_duration": nanoseconds(time.perf_counter() - self._received),
            "load_duration": nanoseconds(load_seconds),
            "prompt_eval_count": count,
        }


class OllamaEmbeddingsRequest(Request):
    """A request for one text's vector, in the older form."""

    JOB = "embeddings"
    INPUT = "prompt"
    HARMLESS = OllamaEmbedRequest.HARMLESS

    prompt: str = Field("", examples=["A sentence."])

    async def respond(self, served: Served[Engine]) -> Answer:
        vectors, _ = await embed(served, [self.prompt] if self.prompt else [], truncate=served.truncate)
        yield {"embedding": vectors[0].tolist() if vectors else []}
