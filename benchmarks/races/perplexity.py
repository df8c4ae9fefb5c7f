"""Perplexity on the same tokens of the same files: speed must not be bought with accuracy. Nothing here is timed."""

from collections.abc import Iterator
from pydoc_data.topics import topics

import numpy as np

from benchmarks.harness import Result, Setup
from benchmarks.llama import Peer
from benchmarks.models import TYPES
from ovenbird import Engine
from ovenbird.cli.perplexity import cut_into_chunks, score

CONTEXT, CHUNKS = 512, 8
TEXT = " ".join(topics["specialnames"].split())  # English prose that comes with Python


def run(setup: Setup) -> Iterator[Result]:
    for file in setup.chosen(*(f"360M-{kind}" for kind in TYPES)):
        result = _race(setup, file)
        yield result
        if file == "360M-Q8_0":
            with Engine(setup.model(file), threads=setup.threads, cache_type="q8_0") as engine:
                quantised = score(engine.logits, _chunks(engine)).perplexity
            yield Result("Perplexity with a Q8_0 cache", file, "", [quantised], result.ours, "float16 cache")


def _chunks(engine: Engine) -> list[list[int]]:
    return cut_into_chunks(engine.tokenizer, TEXT, CONTEXT)[:CHUNKS]


def _race(setup: Setup, file: str) -> Result:
    with Engine(setup.model(file), threads=setup.threads) as engine, Peer(setup.model(file), setup.threads) as peer:
        chunks = _chunks(engine)
        context = peer.context(CONTEXT, flash=True)

        def peer_logits(chunk: list[int]) -> np.ndarray:
            context.clear()
            context.feed(chunk, outputs=CONTEXT // 2)
            return context.logits(CONTEXT // 2)

        ours, theirs = (score(logits, chunks).perplexity for logits in (engine.logits, peer_logits))
    note = f"{len(chunks)} chunks of {CONTEXT} tokens of Python's language reference"
    return Result("Perplexity", file, "", [ours], [theirs], at_least=0.995, at_most=1.005, note=note)
