"""The races take minutes on real models, so this checks on a tiny one only that they run. Nothing is timed here."""

import importlib
from dataclasses import replace

import pytest

from benchmarks import models, random_models
from benchmarks.harness import Setup
from ovenbird import Engine
from ovenbird.formats.gguf import read_gguf
from tests.support import SMOLLM, relative_error

pytestmark = pytest.mark.peers


@pytest.fixture(scope="module")
def setup(tmp_path_factory):
    setup = Setup(tmp_path_factory.mktemp("models"), threads=1, rounds=1, files=["1B-Q8_0"])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(models, "SMOLLM", SMOLLM)
        patch.setitem(
            random_models.DESIGNS, "1B", random_models.Design("llama", 50_000, 1, 64, 64, 2, 1, 32, 4096, 1e4)
        )
        setup.model("1B-Q8_0")
    return setup


def test_a_models_types_are_made_together_and_nothing_else_is_left(setup):
    assert {path.stem for path in setup.folder.glob("*.gguf")} == {f"1B-{kind}" for kind in models.TYPES}
    assert read_gguf(setup.model("1B-Q4_0")).tensors["blk.0.ffn_up.weight"].type.name == "Q4_0"


@pytest.mark.parametrize(
    ("race", "results"), [("speed", 2), ("depth", 1), ("busy", 2), ("start", 4), ("steps", 3), ("neighbour", 1)]
)
def test_a_race_gives_a_figure_for_each_side(setup, race, results):
    found = list(importlib.import_module(f"benchmarks.races.{race}").run(setup))
    assert [min(*result.ours, *result.peer) > 0 for result in found] == [True] * results


def test_both_sides_are_close_to_the_reference(setup):
    (result,) = importlib.import_module("benchmarks.races.accuracy").run(setup)
    assert 0 < min(*result.ours, *result.peer) <= max(*result.ours, *result.peer) < 0.1


@pytest.mark.parametrize("file", models.HEADLINE)
def test_a_headline_shape_has_the_tensors_that_its_architecture_needs(file, tmp_path, monkeypatch):
    """With its real heads, but narrow and with few experts."""
    from benchmarks.llama import Peer

    name = file.rpartition("-")[0]
    design = random_models.DESIGNS[name]
    extra = design.extra | ({"expert_count": 8} if "expert_count" in design.extra else {})
    narrow = replace(design, vocabulary=50_000, width=256, hidden=256, extra=extra)
    monkeypatch.setitem(random_models.DESIGNS, name, narrow)
    monkeypatch.setattr(models, "SMOLLM", SMOLLM)
    path = models.ensure_model(tmp_path, file)
    tokens = [1000, 2000, 3000]
    with Engine(path, device="reference") as engine, Peer(path, 1) as peer:
        context = peer.context(32, flash=False)
        context.feed(tokens, outputs=3)
        # The peer rounds its activations, and Gemma does not scale its scores down. Unrelated logits would give 1.4.
        assert relative_error(context.logits(3), engine.logits(tokens)) < 0.3
