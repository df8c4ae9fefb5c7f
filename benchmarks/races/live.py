"""Live transcription against the clock: speech at 48 kHz, in pieces of 0.2 s.

No time is spent in waiting for a piece. A clock of the race's own jumps to the moment at which it would arrive, and
otherwise runs with the work, so the delays are those that a speaker would see.
"""

import difflib
import re
import statistics
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import av
import numpy as np

from benchmarks.harness import Result, Setup, alternate
from benchmarks.races.whisper import MODEL, RECORDING
from ovenbird import Transcriber

RATE = 48_000
_PIECE = RATE // 5


class Run(NamedTuple):
    """The seconds of work, the median delay from a segment's end until it was final, and the text."""

    busy: float
    delay: float
    text: str


def run(setup: Setup) -> Iterator[Result]:
    samples = _at_48_khz()
    duration = [len(samples) / RATE] * setup.rounds
    file = "whisper-base-Q8_0"
    with Transcriber(MODEL, quantize="q8_0", threads=setup.threads) as transcriber:
        whole = _words(transcriber.transcribe(samples, sample_rate=RATE).text)
        guessing = {"on_provisional": lambda text: None}
        listen(transcriber, samples[: 3 * RATE], **guessing)  # compiles the short encoder
        sides = alternate(
            setup.rounds, lambda: listen(transcriber, samples), lambda: listen(transcriber, samples, **guessing)
        )
    for runs, manner in zip(sides, ("", ", with provisional text"), strict=True):
        busy, delays, texts = zip(*runs, strict=True)
        blocks = difflib.SequenceMatcher(None, whole, _words(texts[0]), autojunk=False).get_matching_blocks()
        note = f"{sum(block.size for block in blocks) / len(whole):.1%} of the whole file's words"
        yield Result(f"Live: time at work{manner}", file, "s", busy, duration, "the speech", at_most=1.0, note=note)
        allowed = [2.5] * setup.rounds
        yield Result(f"Live: median delay{manner}", file, "s", delays, allowed, "the target", at_most=1.0)


def listen(transcriber: Transcriber, samples: np.ndarray, **settings: Any) -> Run:
    began = time.perf_counter()
    skipped = 0.0

    def now() -> float:
        return time.perf_counter() - began + skipped

    def pieces() -> Iterator[np.ndarray]:
        nonlocal skipped
        for start in range(0, len(samples), _PIECE):
            piece = samples[start : start + _PIECE]
            skipped += max(0, (start + len(piece)) / RATE - now())
            yield piece

    found = [(now() - each.end, each.text) for each in transcriber.listen(pieces(), sample_rate=RATE, **settings)]
    delays, texts = zip(*found, strict=True)
    return Run(time.perf_counter() - began, statistics.median(delays), "".join(texts))


def _at_48_khz() -> np.ndarray:
    resampler = av.AudioResampler("flt", "mono", RATE)
    with av.open(RECORDING) as container:
        frames = [*container.decode(audio=0), None]
    return np.concatenate([block.to_ndarray()[0] for frame in frames for block in resampler.resample(frame)])


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", text.lower())
