"""Prefill of 512 tokens, and decode of the 64 after them."""

from collections.abc import Iterator

from benchmarks import generation
from benchmarks.harness import Result, Setup, alternate
from benchmarks.llama import Peer
from benchmarks.models import HEADLINE, MIXTURES
from benchmarks.report import DECODE, PREFILL
from ovenbird import Engine


def run(setup: Setup) -> Iterator[Result]:
    for file in setup.chosen(*HEADLINE):
        yield from race(setup, file)


def race(setup: Setup, file: str) -> Iterator[Result]:
    path = setup.model(file)
    target = 1.3 if file in MIXTURES else 1.1 if file in HEADLINE else 1.0
    with Engine(path, threads=setup.threads) as engine, Peer(path, setup.threads) as peer:
        contexts = [peer.context(generation.PROMPT_TOKENS + generation.REPLY_TOKENS, flash=f) for f in (True, False)]
        for_prefill = max(contexts, key=generation.peer_prefill)
        peer_decode, for_decode = generation.better_decoder(contexts)
        generation.our_round(engine, prompt=32, reply=4)
        ours, theirs = alternate(
            setup.rounds,
            lambda: generation.our_round(engine),
            lambda: (generation.peer_prefill(for_prefill), peer_decode()),
        )
    for phase, (work, context) in enumerate([(PREFILL, for_prefill), (DECODE, for_decode)]):
        speeds = ([pair[phase] for pair in side] for side in (ours, theirs))
        yield Result(work, file, "tok/s", *speeds, at_least=target, note=generation.flash_note(context))
