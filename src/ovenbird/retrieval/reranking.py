"""A score for each document, from a model that reads it together with the query.

A cross-encoder pools the pair and passes it through its classifier. Qwen3-Reranker is a language model that is asked
whether the document answers the query, and its score is the logit of "yes" minus that of "no".
"""

import logging
from collections.abc import Iterable, Iterator

import numpy as np

from ovenbird.backends.batch import Span
from ovenbird.backends.program import Arrays
from ovenbird.base.errors import InputError, ModelError
from ovenbird.base.tokens import common_prefix
from ovenbird.loading.model import Model
from ovenbird.retrieval.inputs import Encoded, InputEncoder
from ovenbird.retrieval.pooling import Pooled, check_truncate, in_groups, private_namespace
from ovenbird.runtime.driver import Driver
from ovenbird.runtime.job import Readout
from ovenbird.runtime.sequence import Namespace

log = logging.getLogger(__name__)

_ANSWERS = ("yes", "no")


class Reranker:
    """An engine's scorer of documents against a query. `declared` is whether the model says that it reranks."""

    def __init__(self, encoder: InputEncoder, driver: Driver) -> None:
        self._model = model = encoder.model
        self._encoder = encoder
        self._driver = driver
        self._answer_ids = _answer_ids(model)
        labels = f"{model.metadata.get('general.architecture')}.classifier.output_labels"
        says_so = "rerank" in model.name.lower() or labels in model.metadata
        self.declared = model.head.reranks or (says_so and bool(self._answer_ids))
        self._warned = False

    def rerank(self, query: str, documents: Iterable[str], truncate: bool) -> np.ndarray:
        self._check_model()
        if isinstance(documents, str) or not isinstance(documents, Iterable):
            raise InputError("rerank takes a list of documents; put a single one in a list")
        check_truncate(truncate)
        pairs = (
            self._encoder.pair(query, document, f"document {index}", truncate=truncate)
            for index, document in enumerate(documents)
        )
        return np.fromiter(self._scores(pairs), np.float32)

    def tokens(self, query: str, document: str, truncate: bool) -> list[int]:
        self._check_model()
        check_truncate(truncate)
        return self._encoder.unchecked_pair(query, document, "the document", truncate=truncate).ids

    def _scores(self, pairs: Iterable[Encoded]) -> Iterator[float]:
        for group in in_groups(pairs):
            namespace = private_namespace()
            jobs = [self._job(namespace, pair) for pair in group]
            if self._model.causal:
                self._complete_after_first(*jobs)
            else:
                self._driver.complete(jobs)
            for job in jobs:
                logits = self._model.head.apply(job.mean) if isinstance(job, Pooled) else job.result[0]
                yield logits[0] - logits[1] if len(logits) == len(_ANSWERS) else logits[0]

    def _complete_after_first(self, first: Readout, *others: Readout) -> None:
        """The first pair's pages stay for as long as the others can find the query in them."""
        sequence = first.sequence
        sequence.prompt_ends = {common_prefix(sequence.tokens, job.sequence.tokens) for job in others}
        first.cached = True
        try:
            self._driver.run([first])
            self._driver.complete(others)
        finally:
            first.cached = False
            if first.done:
                self._driver.unpin(sequence, keep=False)
            self._driver.retire(sequence)

    def _job(self, namespace: Namespace, pair: Encoded) -> Readout:
        if self._model.head.reranks:
            return Pooled(self._model, self._driver, namespace, pair)
        return _Answer(self._driver, namespace, pair.ids, self._answer_ids)

    def _check_model(self) -> None:
        name = self._model.name
        if not self.declared and self._model.head.labels:
            raise ModelError(f"{name} has several labels and no one score; give Engine.classify the pairs")
        if not self.declared and not self._answer_ids:
            raise ModelError(f"{name} is not a reranker; use a cross-encoder or Qwen3-Reranker")
        if not self.declared and not self._warned:
            self._warned = True
            log.warning("%s does not say that it is a reranker; unless it is Qwen3-Reranker, its scores are poor", name)


class _Answer(Readout):
    """The job that keeps the last position's logits of a few tokens."""

    def __init__(self, driver: Driver, namespace: Namespace, ids: list[int], answer_ids: list[int]) -> None:
        super().__init__(driver.new_sequence(namespace, ids), "logits", len(answer_ids), range(len(ids))[-1:])
        self._answer_ids = answer_ids

    def receive(self, span: Span, rows: Arrays, seconds: float) -> bool:
        return super().receive(span, {"logits": rows["logits"][:, self._answer_ids]}, seconds)


def _answer_ids(model: Model) -> list[int]:
    """The tokens "yes" and "no", if the model is a language model of a family that has such rerankers."""
    if not (model.architecture and model.architecture.ranking_question) or not model.can_generate or model.head.pooling:
        return []
    ids = [token for token in map(model.vocabulary.find, _ANSWERS) if token is not None]
    return ids if len(ids) == len(_ANSWERS) else []
