"""whisper-base with 8-bit weights and greedy decoding, against whisper.cpp and faster-whisper.

Every side gets the same samples and the language, writes timestamps, and is not shown its earlier text.
"""

import difflib
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.harness import Result, Setup, alternate, seconds
from benchmarks.whisper_models import write_ctranslate2, write_whisper_cpp
from ovenbird import Transcriber
from ovenbird.speech.audio import open_recording
from ovenbird.speech.mel import SAMPLE_RATE

MODEL = "openai/whisper-base"
RECORDING = Path(__file__).parents[2] / "tests/fixtures/audio/story.ogg"
CLIP_SECONDS = 13  # three sentences

Side = Callable[[np.ndarray], str]


def run(setup: Setup) -> Iterator[Result]:
    setup.folder.mkdir(parents=True, exist_ok=True)
    with Transcriber(MODEL, quantize="q8_0", threads=setup.threads) as transcriber:
        sides: dict[str, Side] = {
            "Ovenbird": lambda samples: transcriber.transcribe(samples, language="en").text,
            "whisper.cpp": _whisper_cpp(setup),
            "faster-whisper": _faster_whisper(setup),
        }
        for samples in (story()[: CLIP_SECONDS * SAMPLE_RATE], story()):
            texts = {name: side(samples) for name, side in sides.items()}  # and the warm-up
            duration = len(samples) / SAMPLE_RATE
            times = alternate(setup.rounds, *(partial(seconds, partial(side, samples)) for side in sides.values()))
            speeds = {name: [duration / time for time in found] for name, found in zip(sides, times, strict=True)}
            ours = speeds.pop("Ovenbird")
            for name, peer in speeds.items():
                note = f"{_agreement(texts['Ovenbird'], texts[name]):.0%} of the words agree"
                work = f"Transcribe {duration:.0f} s"
                yield Result(work, "whisper-base-Q8_0", "x real time", ours, peer, name, at_least=1.0, note=note)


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


def _faster_whisper(setup: Setup) -> Side:
    from faster_whisper import WhisperModel

    path = setup.folder / "ctranslate2-base-int8"
    if not path.exists():
        write_ctranslate2(MODEL, path)
    model = WhisperModel(str(path), device="cpu", compute_type="int8", cpu_threads=setup.threads)
    greedy = {"beam_size": 1, "temperature": 0.0, "condition_on_previous_text": False}
    return lambda samples: "".join(segment.text for segment in model.transcribe(samples, language="en", **greedy)[0])


def _agreement(*texts: str) -> float:
    """A side that skipped part of the speech would be fast for nothing."""
    return difflib.SequenceMatcher(None, *(re.findall(r"\w+", text.lower()) for text in texts), autojunk=False).ratio()
