"""Prefill and decode while their pages are written to the prefix cache on disk, against the same without it."""

import tempfile
from collections.abc import Iterator
from functools import partial

from benchmarks import generation
from benchmarks.harness import Result, Setup, alternate
from benchmarks.races.restart import FILES
from ovenbird import Engine


def run(setup: Setup) -> Iterator[Result]:
    for file in setup.chosen(*FILES):
        with tempfile.TemporaryDirectory(dir=setup.folder) as cache:
            start = partial(Engine, setup.model(file), threads=setup.threads, cache_dir=cache, draft="off")
            with start(disk_cache=10 << 30) as engine:
                generation.our_round(engine, prompt=32, reply=1)  # closing waits for the weights' digest
            with start(disk_cache=10 << 30) as storing, start() as plain:
                for engine in (storing, plain):
                    generation.our_round(engine, prompt=64, reply=4)
                rounds = alternate(setup.rounds, *(partial(generation.our_round, each) for each in (storing, plain)))
        for index, work in enumerate(["Prefill", "Decode"]):
            speeds = ([pair[index] for pair in side] for side in rounds)
            yield Result(f"{work} with `disk_cache`", file, "tok/s", *speeds, "no disk cache", at_least=0.97)
