"""Decode of 64 tokens after 2,048, where attention takes a large part of the time."""

from collections.abc import Iterator
from itertools import count

from benchmarks import generation
from benchmarks.harness import Result, Setup, alternate
from benchmarks.llama import Peer

DEPTH = 2048


def run(setup: Setup) -> Iterator[Result]:
    for file in setup.chosen("360M-Q4_0"):
        yield _race(setup, file)


def _race(setup: Setup, file: str) -> Result:
    path = setup.model(file)
    seeds = count(1)
    with setup.open(path) as engine, Peer(path, setup.threads) as peer:
        contexts = [peer.context(DEPTH + generation.REPLY_TOKENS, flash=flash) for flash in (True, False)]
        for context in contexts:
            generation.peer_prefill(context, DEPTH)
        peer_decode, context = generation.better_decoder(contexts)
        _, deep = generation.our_prefill(engine, DEPTH)

        def our_decode() -> float:
            with deep.clone() as session:  # with a seed of its own, so that no earlier round's tokens are reused
                return generation.our_decode(session, seed=next(seeds))

        speeds = alternate(setup.rounds, our_decode, peer_decode)
    return Result(
        f"Decode at depth {DEPTH:,}", file, "tok/s", *speeds, at_least=1.7, note=generation.flash_note(context)
    )
