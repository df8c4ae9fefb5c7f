import subprocess
import sys

import numpy as np
import pytest

from tests.speech.sounds import TINY, samples_of, words
from tests.support import ROOT, SMOLLM, fixture_path


@pytest.mark.peers
def test_each_turn_gets_an_answer():
    sentence = samples_of(fixture_path("audio/story.ogg"))[:52_000]
    sound = (np.tile(np.pad(sentence, (0, 32_000)), 2)[:-32_000].clip(-1, 1) * 32767).astype("<i2").tobytes()
    command = [sys.executable, ROOT / "examples/assistant.py", "--model", SMOLLM, "--speech-model", TINY]
    printed = subprocess.run(command, input=sound, stdout=subprocess.PIPE, check=True).stdout.decode()
    turns = [turn.split("Assistant:") for turn in printed.split("You:")[1:]]
    assert [("first boat" in words(heard), bool(words(answer))) for heard, answer in turns] == [(True, True)] * 2
