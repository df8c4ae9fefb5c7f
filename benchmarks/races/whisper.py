"""whisper-base with 8-bit weights, against faster-whisper and whisper.cpp.

Every side gets the same samples and the language, writes timestamps, and is not shown its earlier text.
"""

import difflib
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import Result, Setup, alternate, seconds
from benchmarks.whisper_models import write_ctranslate2, write_whisper_cpp
from ovenbird import Transcriber
from ovenbird.formats.sound import SAMPLE_RATE
from ovenbird.formats.sound.recording import open_recording

MODEL = "openai/whisper-base"
RECORDING = Path(__file__).parents[2] / "tests/fixtures/audio/story.ogg"

Side = Callable[[np.ndarray], str]


def run(setup: Setup) -> Iterator[Result]:
    setup.folder.mkdir(parents=True, exist_ok=True)
    with Transcriber(MODEL, quantize="q8_0", threads=setup.threads) as transcriber:

        def ours(**settings: Any) -> Side:
            return lambda samples: transcriber.transcribe(samples, language="en", **settings).text

        faster_whisper = _faster_whisper(setup)
        yield _race(setup, "Transcribe, greedy", ours(), _whisper_cpp(setup), "whisper.cpp", 1.0)
        for beams, manner in ((1, "greedy"), (5, "5 beams")):
            settings = {"beam_size": beams, "word_timestamps": True}
            sides = ours(**settings), partial(faster_whisper, **settings)
            yield _race(setup, f"Transcribe with word timestamps, {manner}", *sides, "faster-whisper", 2.0)


def _race(setup: Setup, work: str, ours: Side, peer: Side, name: str, target: float) -> Result:
    samples = story()
    duration = len(samples) / SAMPLE_RATE
    agreement = _agreement(ours(samples), peer(samples))  # and the warm-up
    times = alternate(setup.rounds, *(partial(seconds, partial(side, samples)) for side in (ours, peer)))
    speeds = ([duration / time for time in side] for side in times)
    note = f"{duration:.0f} s; {agreement:.0%} of the words agree"
    return Result(work, "whisper-base-Q8_0", "x real time", *speeds, name, at_least=target, note=note)


def story() -> np.ndarray:
    """69 seconds of English, spoken by eSpeak NG."""
    with open_recording(RECORDING) as recording:
        return recording.peek(3600 * SAMPLE_RATE)


def _whisper_cpp(setup: Setup) -> Side:
    from pywhispercpp.model import Model

    path = setup.folder / "ggml-base-q8_0.bin"
    if not path.exists():
        write_whisper_cpp(MODEL, path, "q8_0")
    greedy = {"temperature_inc": 0.0, "greedy": {"best_of": 1}, "n_max_text_ctx": 0}
    model = Model(str(path), redirect_whispercpp_logs_to=None, n_threads=setup.threads, print_progress=False, **greedy)
    return lambda samples: " ".join(segment.text for segment in model.transcribe(samples, language="en"))


def _faster_whisper(setup: Setup) -> Callable[..., str]:
    from faster_whisper import WhisperModel

    path = setup.folder / "ctranslate2-base-int8"
    if not path.exists():
        write_ctranslate2(MODEL, path)
    model = WhisperModel(str(path), device="cpu", compute_type="int8", cpu_threads=setup.threads)
    transcribe = partial(model.transcribe, language="en", temperature=0.0, condition_on_previous_text=False)
    return lambda samples, **settings: "".join(segment.text for segment in transcribe(samples, **settings)[0])


def _agreement(*texts: str) -> float:
    """A side that skipped part of the speech would be fast for nothing."""
    return difflib.SequenceMatcher(None, *(re.findall(r"\w+", text.lower()) for text in texts), autojunk=False).ratio()
