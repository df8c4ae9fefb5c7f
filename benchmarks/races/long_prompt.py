"""The `ik` race with a prompt of 8,000 tokens, where attention is much of the work."""

from collections.abc import Iterator

from benchmarks import ik_llama
from benchmarks.harness import Result, Setup
from benchmarks.races.ik import race

TOKENS = 8000


def run(setup: Setup) -> Iterator[Result]:
    for file in setup.chosen("Qwen3.5-4B-Q4_K_M"):
        peers = ik_llama.settings(setup.ik, setup.model(file), setup.threads)
        yield from race(setup, file, peers, targets=(2.0, 1.15), prompt=TOKENS)
