"""What tests in every folder share."""

import os
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[1]
_FOLDERS = (ROOT / "tests/fixtures", Path(os.environ.get("OVENBIRD_FIXTURES", ROOT.parent / "shared/fixtures")))

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEVICES = ("reference", "cpu", "openvino")
MODELS = sorted(path.name for path in (_FOLDERS[0] / "models").iterdir())


def fixture_path(name):
    """A file of the committed fixtures, or of the larger set outside the project; skips the test if neither has it."""
    for folder in _FOLDERS:
        if (folder / name).exists():
            return folder / name
    pytest.skip(f"{name} is only in the larger fixture set; point OVENBIRD_FIXTURES at it")


def expected_logits(model):
    """The tokens of a tiny model's test prompt, and transformers' logits for them."""
    expected = np.load(fixture_path(f"models/{model}/expected.npz"))
    return expected["tokens"].tolist(), expected["logits"]


def relative_error(actual, expected):
    assert np.shape(actual) == np.shape(expected)
    return float(np.linalg.norm(np.subtract(actual, expected)) / np.linalg.norm(expected))
