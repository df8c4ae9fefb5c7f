"""The example of an architecture in a package of its own."""

import os
import subprocess
import sys
import tomllib

import pytest

from ovenbird import Engine, ModelError
from ovenbird.loading.sources import locate
from tests.models.test_families import assert_matches, converted, gguf_of
from tests.models.test_outside_packages import forget_architectures
from tests.support import ROOT, fixture_path

PACKAGE = ROOT / "examples/gpt_neox"
PYTHIA = "EleutherAI/pythia-70m"
PROMPT = "The meaning of life is"
COMPLETE = f"""
import sys, ovenbird
with ovenbird.Engine({PYTHIA!r}, threads=1, cache_dir=sys.argv[1]) as engine:
    print(repr(engine.complete({PROMPT!r}, temperature=0, max_tokens=32).text))
"""


@pytest.fixture
def registered(tmp_path, monkeypatch):
    """The package's entry points, as pip would write them."""
    (group,) = tomllib.loads((PACKAGE / "pyproject.toml").read_text("utf-8"))["project"]["entry-points"].items()
    info = tmp_path / "example-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: example\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[{group[0]}]\n" + "".join(f"{k} = {v}\n" for k, v in group[1].items()))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.syspath_prepend(PACKAGE)
    forget_architectures()
    yield
    forget_architectures()


@pytest.mark.parametrize("form", ["model.gguf", "checkpoint"])
def test_without_it_the_error_points_to_it(form):
    with pytest.raises(ModelError, match=r"is not supported; .*examples/gpt_neox"):
        Engine(fixture_path(f"families/gptneox/{form}"))


@pytest.mark.parametrize(
    "device", ["reference", *(pytest.param(d, marks=pytest.mark.peers) for d in ("cpu", "openvino"))]
)
def test_both_forms_match_transformers(device, registered, tmp_path):
    assert_matches("gptneox", gguf_of("gptneox"), device)
    assert_matches("gptneox", converted("gptneox", tmp_path), device)


@pytest.mark.peers
def test_installed_it_writes_transformers_text_with_the_real_pythia(registered, tmp_path):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    site = tmp_path / "site"
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", site, PACKAGE], check=True)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(site), str(ROOT / "src")])}
    command = [sys.executable, "-c", COMPLETE, tmp_path / "cache"]
    ours = subprocess.run(command, env=environment, stdout=subprocess.PIPE, encoding="utf-8", check=True).stdout

    folder = locate(PYTHIA).path
    tokenizer = AutoTokenizer.from_pretrained(folder)
    ids = tokenizer(PROMPT, return_tensors="pt").input_ids
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    written = model.generate(ids, max_new_tokens=32, do_sample=False)[0, ids.shape[1] :]
    assert ours.strip() == repr(tokenizer.decode(written))
