"""The time that the two commands take to make a Q4_K_M file of an F16 one, without calibration."""

import subprocess
import sys
from collections.abc import Iterator

from benchmarks.harness import Result, Setup, alternate, seconds
from benchmarks.races.quantisation import tools_for


def run(setup: Setup) -> Iterator[Result]:
    tools = tools_for(setup, "GPT-2")
    target = tools.model.with_suffix(".timed.gguf")
    command = [sys.executable, "-m", "ovenbird", "convert", tools.model, target, "--quantize", "q4_k_m"]

    def ours() -> None:
        subprocess.run([*command, "--threads", str(setup.threads)], check=True, capture_output=True)

    ours()  # which compiles its kernels
    times = alternate(setup.rounds, lambda: seconds(ours), lambda: seconds(lambda: tools.quantize(target, "Q4_K_M")))
    yield Result("Quantising", "GPT-2-Q4_K_M", "s", *times, "`llama-quantize`", at_most=1.0)
