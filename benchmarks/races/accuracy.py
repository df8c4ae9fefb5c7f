"""Speed must not be bought with accuracy. Nothing here is timed.

Each side's predictions are compared with those of the `reference` device, which computes in floats from the same
file. The figure is the mean Kullback-Leibler divergence, in millinats.
"""

from collections.abc import Callable, Iterator
from pydoc_data.topics import topics

import numpy as np

from benchmarks.harness import Result, Setup
from benchmarks.llama import Peer
from benchmarks.models import TYPES
from ovenbird import Engine
from ovenbird.cli.perplexity import cut_into_chunks

CONTEXT = 512
CHUNKS = 4
TEXT = " ".join(topics["specialnames"].split())  # English prose that comes with Python
WORK = "Divergence from `reference`"


def run(setup: Setup) -> Iterator[Result]:
    for file in setup.chosen(*(f"360M-{kind}" for kind in TYPES), "1.7B-Q4_K_M"):
        yield from _race(setup, file)


def _race(setup: Setup, file: str) -> Iterator[Result]:
    path = setup.model(file)
    with Engine(path, device="reference") as reference:
        chunks = cut_into_chunks(reference.tokenizer, TEXT, CONTEXT)[:CHUNKS]
        exact = [_log_softmax(reference.logits(chunk)) for chunk in chunks]

    def divergence(logits_of: Callable[[list[int]], np.ndarray]) -> list[float]:
        pairs = zip(exact, map(_log_softmax, map(logits_of, chunks)), strict=True)
        return [1000 * float(np.mean([(np.exp(p) * (p - q)).sum(axis=1, dtype=np.float64) for p, q in pairs]))]

    with setup.open(path) as engine:
        ours = divergence(engine.logits)
    with Peer(path, setup.threads) as peer:
        context = peer.context(CONTEXT, flash=False)  # its flash attention sums in float16, and is less exact

        def peer_logits(chunk: list[int]) -> np.ndarray:
            context.clear()
            context.feed(chunk, outputs=CONTEXT)
            return context.logits(CONTEXT)

        theirs = divergence(peer_logits)
    note = f"{len(chunks) * CONTEXT:,} tokens of Python's language reference"
    yield Result(WORK, file, "millinats", ours, theirs, at_most=1.15, note=note)
    if file == "360M-Q8_0":
        with setup.open(path, cache_type="q8_0") as engine:
            quantised = divergence(engine.logits)
        yield Result(f"{WORK}, Q8_0 cache", file, "millinats", quantised, ours, "float16 cache")


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(axis=1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))
