"""The headline: prefill and decode against ik_llama.cpp, the fastest other CPU engine that we know."""

import statistics
from collections.abc import Iterator, Sequence
from functools import partial

from benchmarks import generation, ik_llama
from benchmarks.generation import PROMPT_TOKENS, REPLY_TOKENS
from benchmarks.harness import Result, Setup, alternate
from benchmarks.ik_llama import IkLlama
from benchmarks.models import FLOATS, HEADLINE, TYPES
from ovenbird.backends.cpu.isa.choice import candidates


def run(setup: Setup) -> Iterator[Result]:
    for file in setup.chosen(*HEADLINE, *(f"1B-{kind}" for kind in TYPES), *FLOATS):
        peers = ik_llama.settings(setup.ik, setup.model(file), setup.threads)
        targets = (1.7, 1.15) if file in HEADLINE else (1.0, 1.0) if file in FLOATS else (1.1, 1.1)
        yield from race(setup, file, peers, targets)
        # With bfloat16 instructions the peer rounds more than Ovenbird does, so the two also race on equal terms.
        if file in FLOATS and candidates("bf16")[0].multiplies_bfloat16:
            if file.endswith("BF16"):
                yield next(race(setup, file, peers, targets, terms=', `precision="bf16"`', precision="bf16"))
            else:  # its repacking turns F16 weights into BF16
                yield next(race(setup, file, peers[:1], targets, terms=", exact weights"))


def race(
    setup: Setup,
    file: str,
    peers: Sequence[IkLlama],
    targets: tuple[float, float],
    prompt: int = PROMPT_TOKENS,
    terms: str = "",
    precision: str = "f32",
) -> Iterator[Result]:
    """All of `peers` run in every round. Each phase is compared with the one whose median is best at it."""
    with setup.open(setup.model(file), precision=precision) as engine:
        generation.our_round(engine, prompt=32, reply=4)
        sides = [partial(peer.round, prompt, REPLY_TOKENS) for peer in peers]
        ours, *theirs = alternate(setup.rounds, partial(generation.our_round, engine, prompt), *sides)
    works = (f"Prefill, {prompt:,} tokens{terms}", f"Decode after {prompt:,} tokens{terms}")
    for phase, (work, target) in enumerate(zip(works, targets, strict=True)):
        speeds = {peer: [pair[phase] for pair in rounds] for peer, rounds in zip(peers, theirs, strict=True)}
        best = max(speeds, key=lambda peer: statistics.median(speeds[peer]))
        our_speeds = [pair[phase] for pair in ours]
        yield Result(work, file, "tok/s", our_speeds, speeds[best], ik_llama.NAME, at_least=target, note=best.note)
