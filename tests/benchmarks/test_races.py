"""The races take minutes on real models, so this checks on a tiny one only that they run. Nothing is timed here."""

import importlib

import pytest

from benchmarks import models, random_models
from benchmarks.harness import Setup
from ovenbird.formats.gguf import read_gguf
from tests.support import SMOLLM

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
    ("race", "results"), [("speed", 2), ("depth", 1), ("busy", 2), ("start", 3), ("steps", 3), ("neighbour", 1)]
)
def test_a_race_gives_a_figure_for_each_side(setup, race, results):
    found = list(importlib.import_module(f"benchmarks.races.{race}").run(setup))
    assert [min(*result.ours, *result.peer) > 0 for result in found] == [True] * results


def test_both_sides_are_close_to_the_reference(setup):
    (result,) = importlib.import_module("benchmarks.races.accuracy").run(setup)
    assert 0 < min(*result.ours, *result.peer) <= max(*result.ours, *result.peer) < 0.1
