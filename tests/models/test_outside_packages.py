"""An architecture from another package, installed as pip would leave it."""

import re
import sys

import pytest

from ovenbird import Engine, ModelError, layers
from ovenbird.models import architectures
from tests.loading.test_convert import Checkpoint
from tests.models.running import tiny
from tests.support import ROOT, expected_logits, relative_error, write_gguf

ENTRY_POINTS = """
[ovenbird.architectures]
wren = wren_model:ARCHITECTURE
broken = broken_model:ARCHITECTURE
misnamed = wren_model:ARCHITECTURE
"""


@pytest.fixture(autouse=True)
def package(tmp_path, monkeypatch):
    """Its module is the example in the manual."""
    site = tmp_path / "site"
    (site / "wren-1.0.dist-info").mkdir(parents=True)
    (site / "wren-1.0.dist-info/METADATA").write_text("Metadata-Version: 2.1\nName: wren\nVersion: 1.0\n")
    (site / "wren-1.0.dist-info/entry_points.txt").write_text(ENTRY_POINTS)
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/extending.md").read_text("utf-8"), re.DOTALL)
    (site / "wren_model.py").write_text(example)
    (site / "broken_model.py").write_text("import a_library_that_is_missing")
    monkeypatch.syspath_prepend(site)
    forget_architectures()
    yield
    forget_architectures()


def forget_architectures():
    architectures._outside.cache_clear()
    architectures.all_architectures.cache_clear()
    sys.modules.pop("wren_model", None)


def gguf_named(name, tmp_path):
    file = tiny("qwen3")
    metadata = {re.sub(r"^qwen3\.", f"{name}.", key): value for key, value in file.metadata.items()}
    return write_gguf(tmp_path / "model.gguf", metadata | {"general.architecture": name}, file.tensors)


def error_of(model, tmp_path):
    tokens, expected = expected_logits("qwen3")
    with Engine(model, device="reference", cache_dir=tmp_path / "cache") as engine:
        return relative_error(engine.logits(tokens), expected)


@pytest.mark.parametrize("name", ["wren", "qwen3"])
def test_a_gguf_and_a_checkpoint_run_beside_the_broken_entries(name, tmp_path):
    assert error_of(gguf_named(name, tmp_path), tmp_path) < 0.002
    checkpoint = Checkpoint(tmp_path, "qwen3")
    checkpoint.configure(model_type=name)
    assert error_of(checkpoint.folder, tmp_path) < 0.002


def test_the_manual_has_every_public_name():
    page = (ROOT / "docs/extending.md").read_text("utf-8")
    assert [name for name in layers.__all__ if not re.search(rf"[`#] ?{name}\b", page)] == []


def test_a_field_that_it_declares_and_does_not_read_is_refused(tmp_path):
    checkpoint = Checkpoint(tmp_path, "qwen3")
    checkpoint.configure(model_type="wren", use_sliding_window=True)
    with pytest.raises(ModelError, match="use_sliding_window = True is not supported"):
        checkpoint.convert()


@pytest.mark.parametrize(
    ("name", "message"), [("broken", "a_library_that_is_missing"), ("misnamed", "not an Architecture named 'misnamed'")]
)
def test_the_model_of_a_broken_entry_gets_the_cause(name, message, tmp_path):
    with pytest.raises(ModelError, match=message):
        Engine(gguf_named(name, tmp_path))
    checkpoint = Checkpoint(tmp_path, "qwen3")
    checkpoint.configure(model_type=name)
    with pytest.raises(ModelError, match=message):
        checkpoint.convert()
