"""The race `quantisation` on SmolLM2-1.7B, whose rows are long enough for true K types. It takes about 20 minutes."""

from collections.abc import Iterator

from benchmarks.harness import Result, Setup
from benchmarks.races.quantisation import calibrated, tools_for, uncalibrated


def run(setup: Setup) -> Iterator[Result]:
    tools = tools_for(setup, "SmolLM2-1.7B")
    yield uncalibrated(tools, "Q4_K_M")
    yield calibrated(tools, "Q4_K_M")
