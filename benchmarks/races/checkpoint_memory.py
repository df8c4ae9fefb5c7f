"""The peak memory of a process that opens a quantised checkpoint for the first time, and so converts it too."""

from collections.abc import Iterator

from benchmarks.harness import Result, Setup
from benchmarks.races import start
from benchmarks.races.checkpoints import FORMATS, checkpoint


def run(setup: Setup) -> Iterator[Result]:
    for name in FORMATS:
        folder = checkpoint(setup, name)
        size = sum(path.stat().st_size for path in folder.iterdir()) / 2**20
        peak = start.peak_megabytes(setup, folder, starts=1)
        target = round(1.25 + 200 / size, 2)
        yield Result("Peak memory of a first start", folder.name, "MiB", [peak], [size], "its files", at_most=target)
