"""The `speed` race on a hybrid recurrent model, one with sliding windows and four mixtures of experts."""

from collections.abc import Iterator

from benchmarks.harness import Result, Setup
from benchmarks.models import MIXTURES, SHAPES
from benchmarks.races.speed import race


def run(setup: Setup) -> Iterator[Result]:
    for file in setup.chosen(*SHAPES, *MIXTURES):
        yield from race(setup, file)
