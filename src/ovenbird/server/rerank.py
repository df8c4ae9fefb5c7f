"""/v1/rerank, as Cohere, Jina and llama-server have it."""

from collections.abc import Sequence

import numpy as np
from pydantic import Field

from ovenbird import Engine
from ovenbird.base.cancellation import checkpoint
from ovenbird.models.head import sigmoid
from ovenbird.server.embed import check_count, check_may_fit, in_turns, overflow
from ovenbird.server.request import Answer, Json, List, Request, Shape, new_id
from ovenbird.server.served import Served


class Document(Shape):
    """A text to rank, given as an object."""

    text: str


class RerankRequest(Request):
    """A request to put documents in the order of their relevance to a query."""

    JOB = "rerank"
    INPUT = "documents"

    query: str = Field(examples=["Which bird builds with clay?"])
    documents: List[str | Document] = Field(examples=[["The ovenbird does.", "It rained."]])
    top_n: int | None = Field(None, ge=0)  # vLLM's clients send 0 for all
    return_documents: bool = False
    raw_scores: bool = False
    truncate: bool | None = None

    async def respond(self, served: Served[Engine]) -> Answer:
        engine = served.runner
        check_count(self.documents)
        texts = [document if isinstance(document, str) else document.text for document in self.documents]
        truncate = served.truncate if self.truncate is None else self.truncate
        scores, tokens = await served.run(self._score, engine, texts, truncate)
        served.activity.input_tokens = tokens
        yield {
            "id": new_id("rerank-"),
            "object": "list",
            "model": served.name,
            "results": self._results(texts, np.array(scores, np.float64)),
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        }

    def _score(self, engine: Engine, texts: Sequence[str], truncate: bool) -> tuple[list[float], int]:
        lengths = self._count_tokens(engine, texts, truncate)
        scores: list[float] = []
        for some in in_turns(texts, lengths):
            scores.extend(engine.rerank(self.query, some, truncate=truncate))
        return scores, sum(lengths)

    def _count_tokens(self, engine: Engine, texts: Sequence[str], truncate: bool) -> list[int]:
        """Checks them all first, so that one bad document costs no work and is named by its place in the request."""
        lengths = []
        for index, text in enumerate(texts):
            checkpoint()
            what = f"document {index} with the query"
            if not truncate:
                check_may_fit(self.query + text, engine, what)
            length = len(engine.reranking_tokens(self.query, text, truncate=truncate))
            if length > engine.context_length:
                raise overflow(f"{what} has {length:,} tokens", engine, length)
            lengths.append(length)
        return lengths

    def _results(self, texts: Sequence[str], scores: np.ndarray) -> list[Json]:
        """The best first. Clients compare `relevance_score` with thresholds between 0 and 1."""
        relevance = scores if self.raw_scores else sigmoid(scores)
        results = []
        for index in np.argsort(-scores, kind="stable")[: self.top_n or None].tolist():
            result: Json = {"index": index, "relevance_score": float(relevance[index])}
            if self.return_documents:
                result["document"] = {"text": texts[index]}
            results.append(result)
        return results
