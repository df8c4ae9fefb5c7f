"""The job that embedding and reranking share: one text in, and one row of hidden states out.

Texts need no padding. The scheduler packs whole texts, of any lengths, onto the one token axis of a step.
"""

import itertools
import secrets
from collections.abc import Iterable, Iterator

import numpy as np

from ovenbird.backends.batch import Span
from ovenbird.backends.program import Arrays
from ovenbird.base.errors import OptionError
from ovenbird.loading.model import Model
from ovenbird.models.head import TOKEN_TYPES
from ovenbird.retrieval.inputs import Encoded
from ovenbird.runtime.driver import Driver
from ovenbird.runtime.job import Readout
from ovenbird.runtime.sequence import Namespace

JOBS_AT_ONCE = 256  # enough to fill the steps, while memory does not grow with the number of texts


class Pooled(Readout):
    """The job that sums the hidden states that the model pools: all of them, the first or the last."""

    def __init__(self, model: Model, driver: Driver, namespace: Namespace, text: Encoded) -> None:
        positions = range(len(text.ids))[text.pooled_from :]
        pooling = model.head.pooling or ("last" if model.causal else "mean")
        rows = {"mean": positions, "cls": positions[:1], "last": positions[-1:]}[pooling]
        super().__init__(driver.new_sequence(namespace, text.ids), "hidden", model.width, rows, summed=True)
        self.chunkable = model.causal
        self._document_from = text.document_from

    @property
    def mean(self) -> np.ndarray:
        return self.result / len(self.rows)

    def fill_inputs(self, span: Span, inputs: Arrays) -> None:
        if TOKEN_TYPES in inputs:
            inputs[TOKEN_TYPES][:] = np.arange(span.start, span.stop) >= self._document_from


def private_namespace() -> Namespace:
    """For the texts of one call. If calls shared prefixes, a client could tell another's query from its own speed."""
    return Namespace(salt=secrets.token_hex(16))


def in_groups(texts: Iterable[Encoded]) -> Iterator[list[Encoded]]:
    remaining = iter(texts)
    while group := list(itertools.islice(remaining, JOBS_AT_ONCE)):
        yield group


def check_truncate(truncate: object) -> None:
    if not isinstance(truncate, bool | np.bool_):
        raise OptionError(f"truncate must be True or False, not {truncate!r:.40}", field="truncate")
