import re
from pydoc_data.topics import topics

import numpy as np

from ovenbird import Engine
from tests.examples.test_examples import run
from tests.support import fixture_path, relative_error


def test_a_peft_folder_becomes_a_judged_file(tmp_path):
    (samples := tmp_path / "samples.txt").write_text(topics["specialnames"][:1200], "utf-8")
    base = fixture_path("models/llama/checkpoint")
    printed = run("ship_adapter.py", fixture_path("lora/peft"), samples, tmp_path / "tuned.gguf", "--base", base)
    assert int(re.search(r"is (\d+)%", printed)[1]) < 40
    assert 0 < float(re.search(r"divergence ([\d.]+)", printed)[1]) < 0.05
    expected = np.load(fixture_path("lora/expected.npz"))
    with Engine(tmp_path / "tuned.gguf", device="reference") as tuned, Engine(base, device="reference") as plain:
        errors = [
            relative_error(each.logits(expected["tokens"].tolist()), expected["logits"]) for each in (tuned, plain)
        ]
    assert errors[0] < 0.6 * errors[1]
