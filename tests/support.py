"""What tests in every folder share."""

import gc
import os
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest

from ovenbird.formats.gguf_header import Strings

ROOT = Path(__file__).parents[1]
_FOLDERS = (ROOT / "tests/fixtures", Path(os.environ.get("OVENBIRD_FIXTURES", ROOT.parent / "shared/fixtures")))
_OUTSIDE = ("vocab/", "audio/jfk", "vision/", "audio-models/", "families/")

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEVICES = ("reference", "cpu", "openvino")
MODELS = sorted(path.name for path in (_FOLDERS[0] / "models").iterdir())


def fixture_path(name):
    """A committed fixture, or a file from outside the project. Only for want of an outside file does a test skip."""
    for folder in _FOLDERS:
        for path in (folder / name, folder / f"more-{name}"):  # the larger set has its models in two folders
            if path.exists():
                return path
    if str(name).startswith(_OUTSIDE) or "/checkpoint" in str(name):
        pytest.skip(f"{name} is not committed; set OVENBIRD_FIXTURES as tests/fixtures/README.md says")
    raise FileNotFoundError(f"{name} is missing from tests/fixtures")


def llama_cpp_path(name):
    """A file of llama.cpp's source tree."""
    tree = os.environ.get("OVENBIRD_LLAMA_CPP")
    if not tree:
        pytest.skip(f"llama.cpp's {name} is not ours to commit; point OVENBIRD_LLAMA_CPP at its source tree")
    return Path(tree) / name


def unmap_dropped_files():
    """Windows does not let a mapped file change, and a dropped model's map may last until it is collected."""
    if sys.platform == "win32":
        gc.collect()


def write_gguf(path, metadata, tensors=()):
    """A GGUF file with this metadata and these `Tensor`s, as `read_gguf` gives them."""
    writer = gguf.GGUFWriter(path, metadata.get("general.architecture", "llama"))
    for key, value in metadata.items():
        value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
        value = list(value) if isinstance(value, Strings) else value
        if key != "general.architecture":
            kind = gguf.GGUFValueType.UINT32 if key.endswith("_token_id") else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind)
    for name, tensor in dict(tensors).items():
        writer.add_tensor(name, tensor.data.reshape(*tensor.shape[:-1], -1), raw_dtype=tensor.type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def expected_logits(model):
    """The tokens of a tiny model's test prompt, and transformers' logits for them."""
    expected = np.load(fixture_path(f"models/{model}/expected.npz"))
    return expected["tokens"].tolist(), expected["logits"]


def relative_error(actual, expected):
    assert np.shape(actual) == np.shape(expected)
    return float(np.linalg.norm(np.subtract(actual, expected)) / np.linalg.norm(expected))
