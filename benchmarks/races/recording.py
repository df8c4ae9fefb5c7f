"""Ten minutes of speech against one, each in its own process: the time, and the peak memory as Linux reports it."""

import subprocess
import sys
import tempfile
import wave
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.harness import Result, Setup, alternate
from benchmarks.races.whisper import MODEL, story
from ovenbird.formats.sound import SAMPLE_RATE

_SCRIPT = """
import sys, time
from ovenbird import Transcriber
model, threads, path = sys.argv[1:]
transcriber = Transcriber(model, quantize="q8_0", threads=int(threads))
start = time.perf_counter()
transcriber.transcribe(path)
print(time.perf_counter() - start, open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""


def run(setup: Setup) -> Iterator[Result]:
    def transcribe(path: Path) -> tuple[float, float]:
        seconds, kilobytes = subprocess.check_output(
            [sys.executable, "-c", _SCRIPT, MODEL, str(setup.threads), path]
        ).split()
        return float(seconds), int(kilobytes) / 1024

    with tempfile.TemporaryDirectory() as folder:
        long, short = (_write(Path(folder, f"{minutes}.wav"), minutes) for minutes in (10, 1))
        transcribe(short)  # fills the cache
        found = alternate(setup.rounds, partial(transcribe, long), partial(transcribe, short))
    (times, peaks), (short_times, short_peaks) = (zip(*side, strict=True) for side in found)
    file = "whisper-base-Q8_0"
    other = "one minute"
    yield Result("Transcribe ten minutes", file, "s", times, short_times, other, at_most=11.0)
    yield Result("Peak memory for ten minutes", file, "MiB", peaks, short_peaks, other, at_most=1.1)


def _write(path: Path, minutes: int) -> Path:
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, SAMPLE_RATE, 0, "NONE", ""))
        file.writeframes((np.resize(story(), minutes * 60 * SAMPLE_RATE).clip(-1, 1) * 32767).astype("<i2"))
    return path
