"""The codebook types against llama.cpp: speed on a short prompt, and the peak memory of a process."""

from collections.abc import Iterator

from benchmarks.harness import Result, Setup
from benchmarks.models import LOW_BIT
from benchmarks.races import speed, start

PROMPT_TOKENS = 32
REPLY_TOKENS = 16


def run(setup: Setup) -> Iterator[Result]:
    for file in setup.chosen(*LOW_BIT):
        yield from speed.race(setup, file, PROMPT_TOKENS, REPLY_TOKENS)
        size = setup.model(file).stat().st_size / 2**20
        peak = start.peak_megabytes(setup, setup.model(file))
        target = round(1.15 + 200 / size, 2)
        yield Result("Peak memory", file, "MiB", [peak], [size], "the file", at_most=target)
