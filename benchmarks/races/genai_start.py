"""The `openvino` backend from a process's launch to its first token: cold, warm, and against openvino-genai.

Each side has a cache folder of its own, filled by an earlier start. The model's file is in the system's page cache.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import Result, Setup, alternate
from benchmarks.races.genai import FILES, PEER

_LARGE_FILE = "1B-Q4_K_M"
_MAX_GIGABYTES = 2.0
_OURS = """
from ovenbird import Engine
session = Engine(model, device="openvino", threads=int(threads), cache_dir=cache).session(ignore_eos=True)
session.add_query_chunk(prompt)
generate = lambda count: session.predict(max_tokens=count)
"""
_PEER = """
from openvino_genai import LLMPipeline
pipeline = LLMPipeline(model, "CPU", INFERENCE_NUM_THREADS=int(threads), CACHE_DIR=cache)
generate = lambda count: pipeline.generate(prompt, max_new_tokens=count, ignore_eos=True, apply_chat_template=False)
"""
_FRAME = """
import sys, time
model, threads, cache = sys.argv[1:]
prompt = "What is the capital of France? Answer in one short sentence."
{}
generate(1)
first_token = time.time()
generate(4)
import psutil
print(first_token, psutil.Process().memory_info().rss / 1e9)
"""


def run(setup: Setup) -> Iterator[Result]:
    for file in setup.chosen(*FILES):
        with tempfile.TemporaryDirectory(dir=setup.folder) as folder:
            yield from _race(setup, file, Path(folder))


def _race(setup: Setup, file: str, folder: Path) -> Iterator[Result]:
    def start(script: str, cache: Path) -> tuple[float, float]:
        """The seconds to the first token, and the resident gigabytes after a short answer."""
        command = [sys.executable, "-c", _FRAME.format(script), setup.model(file), str(setup.threads), cache]
        launched = time.time()
        printed = subprocess.check_output(command, env=os.environ | {"OPENVINO_TELEMETRY_OPTOUT": "1"})
        first_token, gigabytes = map(float, printed.split()[-2:])
        return first_token - launched, gigabytes

    def cold_start() -> tuple[float, float]:
        with tempfile.TemporaryDirectory(dir=folder) as empty:
            return start(_OURS, Path(empty))

    sides = [lambda: start(_OURS, folder / "ours"), lambda: start(_PEER, folder / "peer")]
    for side in sides:
        side()
    results = alternate(setup.rounds, *sides, *[cold_start] * (file == _LARGE_FILE))
    (times, sizes), (peer_times, peer_sizes), *cold = (zip(*side, strict=True) for side in results)
    yield Result("OpenVINO warm start to first token", file, "s", times, peer_times, PEER, at_most=round(1 / 1.5, 3))
    for cold_times, cold_sizes in cold:
        yield Result("OpenVINO warm start to first token", file, "s", times, cold_times, "a cold start", at_most=0.75)
        work = "OpenVINO memory after the first answer"
        larger = list(map(max, sizes, cold_sizes))
        most = min(1.0, _MAX_GIGABYTES / max(peer_sizes))
        yield Result(work, file, "GB", larger, peer_sizes, PEER, at_most=most, note="the larger of warm and cold")
