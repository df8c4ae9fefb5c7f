"""Prefill of 512 tokens, and decode of the 64 after them."""

from collections.abc import Iterator

from benchmarks import generation
from benchmarks.generation import PROMPT_TOKENS, REPLY_TOKENS
from benchmarks.harness import Result, Setup, alternate
from benchmarks.llama import Peer
from benchmarks.models import FLOATS, MIXTURES, SMALL


def run(setup: Setup) -> Iterator[Result]:
    for file in setup.chosen(*SMALL, *FLOATS):
        yield from race(setup, file)


def race(setup: Setup, file: str, prompt: int = PROMPT_TOKENS, reply: int = REPLY_TOKENS) -> Iterator[Result]:
    path = setup.model(file)
    target = 1.1 if file in SMALL else 1.3 if file in MIXTURES else 1.0
    with setup.open(path) as engine, Peer(path, setup.threads) as peer:
        contexts = [peer.context(prompt + reply, flash=flash) for flash in (True, False)]
        for_prefill = max(contexts, key=lambda context: generation.peer_prefill(context, prompt))
        peer_decode, for_decode = generation.better_decoder(contexts)
        generation.our_round(engine, prompt=32, reply=4)
        ours, theirs = alternate(
            setup.rounds,
            lambda: generation.our_round(engine, prompt, reply),
            lambda: (generation.peer_prefill(for_prefill, prompt), peer_decode(reply)),
        )
    works = [(f"Prefill, {prompt} tokens", for_prefill), (f"Decode, {reply} tokens", for_decode)]
    for phase, (work, context) in enumerate(works):
        speeds = ([pair[phase] for pair in side] for side in (ours, theirs))
        yield Result(work, file, "tok/s", *speeds, at_least=target, note=generation.flash_note(context))
