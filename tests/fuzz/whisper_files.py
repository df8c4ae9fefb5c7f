"""whisper.cpp files, with edits to the sizes, the vocabulary and the start of each tensor."""

from functools import cache

import numpy as np

from benchmarks.whisper_models import write_whisper_cpp
from ovenbird import Transcriber
from ovenbird.formats.whisper_cpp import read_whisper_cpp
from tests.formats.test_whisper_cpp import FILTERS_END
from tests.fuzz.running import written
from tests.speech.sounds import syllable
from tests.speech.toy import write_toy

SYLLABLE = np.pad(syllable(), (4000, 0))


@cache
def _seed(folder, kind):
    write_whisper_cpp(write_toy(folder / "toy"), path := folder / kind, kind)
    content = path.read_bytes()
    names = [content.index(name.encode()) for name in read_whisper_cpp(path).tensors]
    tensors = [name + shift for name in names for shift in range(-24, 64, 4)]
    return content, (range(4, 56, 4), range(FILTERS_END, names[0]), tensors)


def run(choices, folder, device):
    content, regions = _seed(folder, choices.pick(("q5_1", "f16", "q8_0")))
    for _ in choices.times(2):
        content = choices.patched(content, choices.pick(regions))
    with Transcriber(written(folder / "ggml.bin", content), device=device, threads=1) as transcriber:
        yield "loaded"
        assert transcriber.transcribe(SYLLABLE, prompt="a", temperature=1).duration == 0.55
        yield "ran"
