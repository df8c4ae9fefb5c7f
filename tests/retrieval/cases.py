"""The tiny embedding models and rerankers, and the texts for which their fixtures hold the right answers."""

import numpy as np

from ovenbird import Engine
from tests.support import fixture_path

EMBEDDERS = ("xlm-roberta", "roberta", "distilbert", "mpnet", "modernbert", "embedding-gemma", "qwen3-embedding")
RERANKERS = ("bert-reranker", "xlm-roberta-reranker", "modernbert-reranker", "qwen3-reranker")
WITH_GGUF = ("xlm-roberta", "roberta", "modernbert", "embedding-gemma", *RERANKERS[1:])  # from llama.cpp's converter

SHORT_TEXTS = [
    "The ovenbird builds its nest of clay.",
    "Größere Vögel bauen ihre Nester über der Straße.",
    "カマドドリは粘土で巣を作ります。",
    "  ＡＢＣ ﬁne\tweather 🐦🐦 and\n\nrain ",
    "",
]
LONG_TEXT = " ".join(f"Nest {number} was built of clay in {1900 + number}." for number in range(200))
TEXTS = [*SHORT_TEXTS, LONG_TEXT]
QUERY = "What is the nest made of?"
LONG_QUERY = LONG_TEXT[:700]


def retrieval_engine(kind, source="checkpoint", **options):
    return Engine(fixture_path(f"retrieval/{kind}/{source}"), **{"device": "reference", "threads": 1} | options)


def expected(kind, name):
    """What sentence-transformers gave, or for Qwen3-Reranker transformers, used as the model's card says."""
    return np.load(fixture_path(f"retrieval/{kind}/expected.npz"))[name]
