"""Greedy prose from SmolLM2-1.7B with the 135M model as its draft, against no draft. Both are Q8_0."""

from collections.abc import Iterator
from functools import partial

from benchmarks.harness import Result, Setup
from benchmarks.races.lookup import PROSE, in_turns
from ovenbird import Engine

REPLY_TOKENS = 64


def run(setup: Setup) -> Iterator[Result]:
    file = "1.7B-Q8_0"
    opened = partial(Engine, setup.model(file), threads=setup.threads)
    messages = [{"role": "user", "content": PROSE}]
    with opened(draft=setup.model("135M-Q8_0")) as drafting, opened(draft="off") as plain:
        rounds = [in_turns(messages, drafting, plain, length=REPLY_TOKENS) for _ in range(setup.rounds)]
    (ours, _), (theirs, _) = rounds[0]
    assert ours.tokens == theirs.tokens, "speculation must not change the reply"
    note = f"{len(ours.tokens)} tokens; {ours.usage.accepted_tokens} of {ours.usage.drafted_tokens} guesses right"
    speeds = ([speed for _, speed in side] for side in zip(*rounds, strict=True))
    yield Result("Decode with a 135M draft model", file, "tok/s", *speeds, "no draft", at_least=1.3, note=note)
