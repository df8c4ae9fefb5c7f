"""A whole Python process from its launch to its first token, and its peak memory (as Linux reports it).

Both sides use their defaults and have their bytecode, as after `pip install`. The model's file is in the system's page
cache. A first start has an empty `cache_dir`.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks.harness import Result, Setup, alternate

_TARGETS = {"1B-Q4_K_M": 0.8, "Qwen3.5-35B-A3B-Q4_K_M": 1.0}
_PROMPT = "What is the capital of France? Answer in one short sentence."
_OURS = """
from ovenbird import Engine
session = Engine(model, threads=int(threads), cache_dir=cache).session()
session.add_query_chunk(prompt)
session.predict(max_tokens=1)
"""
_PEER = """
from llama_cpp import Llama
llama = Llama(model, n_threads=int(threads), n_threads_batch=int(threads), verbose=False)
llama(prompt, max_tokens=1)
"""
_FRAME = """
import sys
model, threads, cache, prompt = sys.argv[1:]
{}
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0], flush=True)
"""


class _Start(NamedTuple):
    seconds: float
    megabytes: float


def run(setup: Setup) -> Iterator[Result]:
    for file in setup.chosen(*_TARGETS):
        first, warm, peer = _race(setup, setup.model(file))
        first_times, _ = zip(*first, strict=True)
        times, peaks = zip(*warm, strict=True)
        peer_times, peer_peaks = zip(*peer, strict=True)
        name = "llama-cpp-python"
        yield Result("Warm start to first token", file, "s", times, peer_times, name, at_most=_TARGETS.get(file))
        yield Result("First start to first token", file, "s", first_times, peer_times, name, at_most=8, difference=True)
        yield Result("Peak memory of a warm start", file, "MiB", peaks, peer_peaks, name, at_most=0.9)
        size = setup.model(file).stat().st_size / 2**20
        sizes = [size] * len(peaks)
        yield Result("Peak memory of a warm start", file, "MiB", peaks, sizes, "the file", at_most=1.15 + 200 / size)


def peak_megabytes(setup: Setup, model: Path, starts: int = 2) -> float:
    """Of the last of our `starts`. The first finds an empty cache."""
    with tempfile.TemporaryDirectory(dir=setup.folder) as cache:
        return [_start(_OURS, setup, model, cache, Path(cache) / "bytecode") for _ in range(starts)][-1].megabytes


def _race(setup: Setup, model: Path) -> list[list[_Start]]:
    def start(script: str, cache: str) -> _Start:
        return _start(script, setup, model, cache, bytecode)

    def first_start() -> _Start:
        with tempfile.TemporaryDirectory(dir=setup.folder) as empty:
            return start(_OURS, empty)

    with tempfile.TemporaryDirectory(dir=setup.folder) as cache:
        bytecode = Path(cache) / "bytecode"
        start(_PEER, cache)
        start(_OURS, cache)
        return alternate(setup.rounds, first_start, lambda: start(_OURS, cache), lambda: start(_PEER, cache))


def _start(script: str, setup: Setup, model: Path, cache: str, bytecode: Path) -> _Start:
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(bytecode)}
    command = [sys.executable, "-c", _FRAME.format(script), model, str(setup.threads), cache, _PROMPT]
    launched = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as process:
        peak = process.stdout.readline()
        elapsed = time.perf_counter() - launched
    if process.returncode:
        raise RuntimeError(f"this script failed with status {process.returncode}:{script}")
    return _Start(elapsed, int(peak) / 1024)
