"""The probability of each of a classifier's labels, for a text or a pair of texts."""

from collections.abc import Iterable, Iterator

from ovenbird.base.errors import InputError, ModelError
from ovenbird.retrieval.inputs import Encoded, InputEncoder
from ovenbird.retrieval.pooling import Pooled, check_truncate, in_groups, private_namespace
from ovenbird.runtime.driver import Driver

TextOrPair = str | tuple[str, str]


def classify(
    encoder: InputEncoder, driver: Driver, texts: Iterable[TextOrPair], truncate: bool
) -> Iterator[dict[str, float]]:
    model = encoder.model
    head = model.head
    if not head.labels:
        advice = "choose" if model.can_generate else "rerank" if head.reranks else "embed"
        raise ModelError(f"{model.name} is not a classifier with labels; use Engine.{advice}")
    if isinstance(texts, str) or not isinstance(texts, Iterable):
        raise InputError("classify takes a list of texts; put a single one in a list")
    check_truncate(truncate)
    namespace = private_namespace()
    for group in in_groups(_encoded(encoder, text, f"text {index}", truncate) for index, text in enumerate(texts)):
        jobs = [Pooled(model, driver, namespace, text) for text in group]
        driver.complete(jobs)
        for job in jobs:
            yield dict(zip(head.labels, head.probabilities(job.mean).tolist(), strict=True))


def _encoded(encoder: InputEncoder, text: TextOrPair, what: str, truncate: bool) -> Encoded:
    match text:
        case str():
            encoded = encoder.text(text, what, truncate=truncate, prompt=None)
            return encoded._replace(document_from=len(encoded.ids))
        case [str(first), str(second)]:
            return encoder.pair(first, second, what, truncate=truncate)
    raise InputError(f"{what} must be a string or a pair of strings, not {text!r:.80}")
