"""The fuzzers' targets on seeded inputs, without atheris."""

import random
from collections import Counter
from contextlib import suppress

import pytest

from ovenbird import OvenbirdError
from tests.fuzz import bundles, gguf_files, sessions, tool_calls, whisper_files
from tests.fuzz.choices import Choices

INPUTS = {gguf_files: 100, whisper_files: 80, bundles: 200, sessions: 100, tool_calls: 200}


@pytest.mark.parametrize("target", INPUTS, ids=lambda target: target.__name__)
def test_any_input_runs_or_gives_our_error(target, tmp_path):
    stages = Counter()
    for seed in range(INPUTS[target]):
        with suppress(OvenbirdError):
            stages.update(target.run(Choices(random.Random(seed).randbytes(64)), tmp_path, "reference"))
    assert stages["ran"] >= 10  # or the edits are too rough to test anything but the first check
