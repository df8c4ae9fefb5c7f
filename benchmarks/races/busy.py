"""Ovenbird beside a process that keeps one core busy, against Ovenbird undisturbed."""

import subprocess
import sys
from collections.abc import Iterator

from benchmarks import generation
from benchmarks.harness import Result, Setup, alternate
from ovenbird import Engine

# It says when it has started, and stops by itself if the race is killed.
_SPIN = "import os; parent = os.getppid(); print(flush=True)\nwhile os.getppid() == parent: sum(range(100_000))"


def run(setup: Setup) -> Iterator[Result]:
    for file in setup.chosen("360M-Q4_0"):
        with setup.open(setup.model(file)) as engine:
            generation.our_round(engine, prompt=32, reply=4)
            rounds = alternate(setup.rounds, lambda: _disturbed(engine), lambda: generation.our_round(engine))
        for phase, work in enumerate(("Prefill", "Decode")):
            speeds = ([pair[phase] for pair in side] for side in rounds)
            yield Result(f"{work} beside a busy process", file, "tok/s", *speeds, peer_name="undisturbed", at_least=0.4)


def _disturbed(engine: Engine) -> tuple[float, float]:
    with subprocess.Popen([sys.executable, "-c", _SPIN], stdout=subprocess.PIPE) as neighbour:
        try:
            neighbour.stdout.readline()
            return generation.our_round(engine)
        finally:
            neighbour.kill()
