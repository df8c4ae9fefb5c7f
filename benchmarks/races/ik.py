"""The `speed` race against ik_llama.cpp, the fastest other CPU engine that we know."""

from collections.abc import Iterator

from benchmarks import generation, ik_llama
from benchmarks.generation import PROMPT_TOKENS, REPLY_TOKENS
from benchmarks.harness import Result, Setup, alternate
from benchmarks.models import FLOATS, TYPES
from benchmarks.report import DECODE, PREFILL
from ovenbird import Engine


def run(setup: Setup) -> Iterator[Result]:
    for file in setup.chosen(*(f"1B-{kind}" for kind in TYPES), *FLOATS):
        yield from _race(setup, file)


def _race(setup: Setup, file: str) -> Iterator[Result]:
    path = setup.model(file)
    peers = ik_llama.best_settings(setup.ik, path, setup.threads)
    with Engine(path, threads=setup.threads) as engine:
        generation.our_round(engine, prompt=32, reply=4)
        rounds = alternate(
            setup.rounds,
            lambda: generation.our_round(engine),
            lambda: (peers[0].prefill(PROMPT_TOKENS), peers[1].decode(PROMPT_TOKENS, REPLY_TOKENS)),
        )
    target = 1.0 if file in FLOATS else 1.1
    for phase, work in enumerate((PREFILL, DECODE)):
        speeds = ([pair[phase] for pair in side] for side in rounds)
        yield Result(work, file, "tok/s", *speeds, ik_llama.NAME, at_least=target, note=peers[phase].note)
