"""Greedy prose from SmolLM2-1.7B with the 135M model as its draft, against no draft. Both are Q8_0."""

from collections.abc import Iterator
from functools import partial

from benchmarks.harness import Result, Setup, alternate
from benchmarks.races.lookup import PROSE, decode_speed
from ovenbird import Engine

REPLY_TOKENS = 96


def run(setup: Setup) -> Iterator[Result]:
    file = "1.7B-Q8_0"
    opened = partial(Engine, setup.model(file), threads=setup.threads)
    messages = [{"role": "user", "content": PROSE}]
    with opened(draft=setup.model("135M-Q8_0")) as drafting, opened(draft="off") as plain:
        sides = [partial(engine.chat, messages, temperature=0, max_tokens=REPLY_TOKENS) for engine in (drafting, plain)]
        ours, theirs = alternate(setup.rounds, *sides)
    assert ours[0].tokens == theirs[0].tokens, "speculation must not change the reply"
    usage = ours[0].usage
    note = f"{usage.completion_tokens} tokens; {usage.accepted_tokens} of {usage.drafted_tokens} draft tokens accepted"
    speeds = ([decode_speed(reply) for reply in side] for side in (ours, theirs))
    yield Result("Decode with a 135M draft model", file, "tok/s", *speeds, "no draft", at_least=1.3, note=note)
