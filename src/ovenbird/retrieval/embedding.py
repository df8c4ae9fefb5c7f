"""One vector for each text: the model's hidden states, pooled and passed through its head."""

import itertools
import numbers
from collections.abc import Collection, Iterable, Iterator

import numpy as np

from ovenbird.base.errors import InputError, ModelError, OptionError
from ovenbird.retrieval.inputs import Encoded, InputEncoder
from ovenbird.retrieval.pooling import JOBS_AT_ONCE, Pooled, check_truncate, in_groups, private_namespace
from ovenbird.runtime.driver import Driver

Text = str | Iterable[int]


class Embedder:
    """An engine's maker of embeddings. `width` is the length of a whole vector."""

    def __init__(self, encoder: InputEncoder, driver: Driver) -> None:
        self._model = encoder.model
        self._encoder = encoder
        self._driver = driver
        self.width = self._model.head.width(self._model.width)

    def embed(self, texts: Iterable[Text], truncate: bool, dimensions: int | None, prompt: str | None) -> np.ndarray:
        self._check_model()
        if isinstance(texts, str) or not isinstance(texts, Iterable):
            raise InputError("embed takes a list of texts; put a single one in a list")
        check_truncate(truncate)
        self._encoder.prompt_text(prompt)  # which checks the name, even if there are no texts
        width = self._kept_width(dimensions)

        def frame(index: int, text: Text) -> Encoded:
            return self._encoder.text(text, f"text {index}", truncate=truncate, prompt=prompt)

        count = -1
        if isinstance(texts, Collection):
            count = len(texts)
            # A text that is too long should not come to light after hours of work. Keeping the ids would cost memory.
            for index, text in itertools.islice(enumerate(texts), JOBS_AT_ONCE, None):
                if not truncate and isinstance(text, Collection) and len(text) > self._encoder.context // 4:
                    frame(index, text)
        vectors = self._vectors(itertools.starmap(frame, enumerate(texts)), width)
        return np.fromiter(vectors, np.dtype((np.float32, (width,))), count)

    def tokens(self, text: Text, truncate: bool, prompt: str | None) -> list[int]:
        check_truncate(truncate)
        return self._encoder.tokens(text, truncate=truncate, prompt=prompt)

    def _vectors(self, texts: Iterable[Encoded], width: int) -> Iterator[np.ndarray]:
        head = self._model.head
        namespace = private_namespace()
        for group in in_groups(texts):
            jobs = [Pooled(self._model, self._driver, namespace, text) for text in group]
            self._driver.complete(jobs)
            for job in jobs:
                if not head.normalized:
                    yield head.apply(job.mean)[:width]
                    continue
                vector = (head.apply(job.mean) if head.layers else job.result)[:width]
                yield vector / (np.linalg.norm(vector) or 1)

    def _check_model(self) -> None:
        model = self._model
        if model.graph is None:
            raise ModelError(f"{model.name} gives logits only, so it cannot embed; use a GGUF file or a checkpoint")
        if model.head.reranks:
            raise ModelError(f"{model.name} is a reranker, which gives scores and no vectors; use Engine.rerank")
        if model.head.labels:
            raise ModelError(f"{model.name} is a classifier, which gives labels and no vectors; use Engine.classify")

    def _kept_width(self, dimensions: int | None) -> int:
        if dimensions is None:
            return self.width
        is_whole = isinstance(dimensions, numbers.Integral) and not isinstance(dimensions, bool)
        if not is_whole or not 1 <= dimensions <= self.width:
            message = f"dimensions must be a whole number from 1 to {self.width}, not {dimensions!r:.40}"
            raise OptionError(message, field="dimensions")
        return int(dimensions)
