"""One vector for each text: the model's hidden states, pooled."""

from collections.abc import Iterable

import numpy as np

from ovenbird.base.errors import InputError, ModelError
from ovenbird.chat.editor import Editor
from ovenbird.loading.model import Model
from ovenbird.runtime.driver import Driver
from ovenbird.runtime.job import Readout

_TEXTS_AT_ONCE = 256


class Embedder:
    def __init__(self, model: Model, driver: Driver, editor: Editor) -> None:
        self._model = model
        self._driver = driver
        self._editor = editor

    def embed(self, texts: Iterable[str | Iterable[int]]) -> np.ndarray:
        model = self._model
        if model.graph is None:
            raise ModelError(f"{model.name} gives logits only, so it cannot embed; use a GGUF file or a checkpoint")
        if isinstance(texts, str) or not isinstance(texts, Iterable):
            raise InputError("embed takes a list of texts; put a single one in a list")
        inputs = [self._checked(text, f"text {index}") for index, text in enumerate(texts)]
        vectors = np.empty((len(inputs), model.width), np.float32)
        for first in range(0, len(inputs), _TEXTS_AT_ONCE):
            jobs = [self._pooling(ids) for ids in inputs[first : first + _TEXTS_AT_ONCE]]
            self._driver.complete(jobs)
            for index, job in enumerate(jobs, first):
                divisor = (np.linalg.norm(job.result) or 1) if model.head.normalized else len(job.rows)
                vectors[index] = job.result / divisor
        return vectors

    def tokens(self, text: str) -> list[int]:
        vocabulary = self._model.vocabulary
        return vocabulary.frame(vocabulary.encode(text))

    def _checked(self, text: str | Iterable[int], what: str) -> list[int]:
        if isinstance(text, str):
            self._editor.check_not_huge(text, what)
            text = self.tokens(text)
        ids = self._model.vocabulary.check_ids(text)
        self._editor.check_length(len(ids), what)
        if not ids:
            raise InputError(f"{what} is empty, and {self._model.name} has no vector for that")
        return ids

    def _pooling(self, ids: list[int]) -> Readout:
        model = self._model
        everything = range(len(ids))
        pooling = model.head.pooling or ("last" if model.causal else "mean")
        rows = {"mean": everything, "cls": everything[:1], "last": everything[-1:]}[pooling]
        job = Readout(self._driver.new_sequence(tokens=ids), "hidden", model.width, rows, summed=True)
        job.chunkable = model.causal
        return job
