"""The `speed` race against ik_llama.cpp, the fastest other CPU engine that we know."""

from collections.abc import Iterator
from dataclasses import replace

from benchmarks import generation, ik_llama
from benchmarks.generation import PROMPT_TOKENS, REPLY_TOKENS
from benchmarks.harness import Result, Setup, alternate
from benchmarks.models import FLOATS, TYPES
from benchmarks.report import DECODE, PREFILL
from ovenbird import Engine
from ovenbird.backends.cpu.isa.choice import candidates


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
    # With bfloat16 instructions the peer rounds more than Ovenbird does, so the two also race on equal terms.
    if file in FLOATS and candidates("bf16")[0].multiplies_bfloat16:
        if file.endswith("BF16"):
            yield _race_prefill(setup, file, '`precision="bf16"`', peers[0], precision="bf16")
        else:  # its repacking turns F16 weights into BF16
            yield _race_prefill(setup, file, "exact weights", replace(peers[0], repack=False), precision="f32")


def _race_prefill(setup: Setup, file: str, terms: str, peer: ik_llama.IkLlama, precision: str) -> Result:
    with Engine(setup.model(file), threads=setup.threads, precision=precision) as engine:
        generation.our_round(engine, prompt=32, reply=1)
        sides = (lambda: generation.our_round(engine, reply=1)[0], lambda: peer.prefill(PROMPT_TOKENS))
        speeds = alternate(setup.rounds, *sides)
    return Result(f"{PREFILL}, {terms}", file, "tok/s", *speeds, ik_llama.NAME, at_least=1.0, note=peer.note)
