"""Packed weights mapped from the cache, against the default of packing them into private memory at each start."""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks import generation
from benchmarks.harness import Result, Setup, alternate
from ovenbird import Engine


def run(setup: Setup) -> Iterator[Result]:
    for file in setup.chosen("1B-Q4_K_M"):
        with tempfile.TemporaryDirectory(dir=setup.folder) as cache:
            side = partial(_open_and_decode, setup.model(file), threads=setup.threads, cache_dir=cache)
            side(map_weights=True)
            rounds = alternate(setup.rounds, partial(side, map_weights=True), partial(side, map_weights=False))
        for index, (work, unit) in enumerate([("Time to open", "s"), ("Decode", "tok/s")]):
            figures = ([pair[index] for pair in each] for each in rounds)
            yield Result(f"{work} with `map_weights`", file, unit, *figures, peer_name="private memory")


def _open_and_decode(model: Path, **options: object) -> tuple[float, float]:
    with Engine(model, draft="off", **options) as engine:
        return engine.startup.compile, generation.our_round(engine, prompt=8, reply=24)[1]
