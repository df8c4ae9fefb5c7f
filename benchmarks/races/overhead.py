"""The share of a decode step that is spent outside its one native call, sampling and text included."""

import time
from collections.abc import Iterator
from unittest.mock import patch

from benchmarks import generation
from benchmarks.harness import Result, Setup
from ovenbird import Session
from ovenbird.backends.cpu.threads.pool import POOL

WAYS = {
    "greedy": {"temperature": 0},
    "default sampling": {},
    "top-p 0.9": {"top_p": 0.9},
    "top-k 40, top-p 0.95, min-p 0.05": {"top_k": 40, "top_p": 0.95, "min_p": 0.05},
}


def run(setup: Setup) -> Iterator[Result]:
    for file in setup.chosen("360M-Q4_0"):
        with setup.open(setup.model(file)) as engine:
            _, session = generation.our_prefill(engine)
            for way, settings in WAYS.items():
                outside, whole = zip(*(step_times(session, settings) for _ in range(setup.rounds)), strict=True)
                yield Result(f"Python in a streamed step, {way}", file, "µs", outside, whole, "the step", at_most=0.05)


def step_times(parent: Session, settings: dict[str, float]) -> tuple[float, float]:
    """The mean microseconds outside native code, and in all."""
    native = 0.0
    run = POOL.run

    def timed_run(*arguments: int) -> None:
        nonlocal native
        before = time.perf_counter()
        run(*arguments)
        native += time.perf_counter() - before

    with parent.clone() as session:
        stream = session.stream(max_tokens=generation.REPLY_TOKENS + 1, **settings)
        next(stream)  # it copies the page that the clone shares
        with patch.object(POOL, "run", timed_run):
            started = time.perf_counter()
            steps = sum(1 for _ in stream)
            whole = time.perf_counter() - started
    return 1e6 * (whole - native) / steps, 1e6 * whole / steps
