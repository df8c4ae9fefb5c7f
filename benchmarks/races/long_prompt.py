"""Prefill of 8,000 tokens against ik_llama.cpp. Attention is most of the work."""

from collections.abc import Iterator
from functools import partial

from benchmarks import generation, ik_llama
from benchmarks.harness import Result, Setup, alternate
from benchmarks.report import LONG_PROMPT
from ovenbird import Engine

TOKENS = 8000


def run(setup: Setup) -> Iterator[Result]:
    for file in setup.chosen("360M-Q4_0"):
        peer, _ = ik_llama.best_settings(setup.ik, setup.model(file), setup.threads)
        with Engine(setup.model(file), threads=setup.threads) as engine:
            _prefill(engine, 32)
            speeds = alternate(setup.rounds, partial(_prefill, engine, TOKENS), partial(peer.prefill, TOKENS))
        yield Result(LONG_PROMPT, file, "tok/s", *speeds, ik_llama.NAME, at_least=1.8, note=peer.note)


def _prefill(engine: Engine, length: int) -> float:
    speed, session = generation.our_prefill(engine, length)
    session.close()
    return speed
