"""The time of a decode step for several sessions, over that of a step for one."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import count

from benchmarks import generation
from benchmarks.harness import Result, Setup, alternate, seconds
from ovenbird import Session

PROMPT_TOKENS = 32
STEPS = 16
TARGETS = {2: 1.2, 4: 1.5, 8: 2.2}

_seeds = count(1)  # so that no round finds an earlier one's tokens in the prefix cache


def run(setup: Setup) -> Iterator[Result]:
    for file in setup.chosen("1B-Q4_K_M"):
        with setup.open(setup.model(file)) as engine:
            sessions = [generation.our_prefill(engine, PROMPT_TOKENS)[1] for _ in range(max(TARGETS))]
            sides = [partial(_step_milliseconds, sessions[:size]) for size in (1, *TARGETS)]
            alone, *together = alternate(setup.rounds, *sides)
        for (size, target), times in zip(TARGETS.items(), together, strict=True):
            yield Result(f"A step for {size} sessions", file, "ms", times, alone, "a step for one", at_most=target)


def _step_milliseconds(sessions: Sequence[Session]) -> float:
    def decode() -> None:
        futures = [session.predict_async(max_tokens=STEPS, seed=next(_seeds)) for session in sessions]
        assert all(len(future.result().tokens) == STEPS for future in futures)

    return 1000 * seconds(decode) / STEPS
