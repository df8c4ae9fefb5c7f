"""The process's one memory budget."""

import subprocess
import sys

import pytest

from ovenbird import OptionError
from ovenbird.base import memory
from ovenbird.base.memory import BUDGET, Budget
from ovenbird.base.sizes import parse_size
from tests.engines import alone, memory_for, prompt, started, tiny_engine
from tests.support import ROOT

GB = 1 << 30


@pytest.fixture
def ten_gigabytes_free(monkeypatch):
    monkeypatch.setattr(memory, "free_memory", lambda: 10 * GB)


@pytest.mark.parametrize(
    ("text", "size"), [("8G", 8 * GB), (" 1.5 GiB", 3 * GB // 2), ("500mb", 500 << 20), ("4096", 4096)]
)
def test_sizes_as_people_write_them(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", [" ", "0", "-1G", "lots", "1,5G", "8 cores"])
def test_a_bad_size_is_named(text, monkeypatch):
    monkeypatch.setenv("OVENBIRD_MEMORY", text)
    with pytest.raises(OptionError, match=r"OVENBIRD_MEMORY: .* is not a size"):
        Budget().room()


def test_weights_come_before_the_cache(ten_gigabytes_free, monkeypatch):
    assert Budget().cache_share(7 * GB) == 3 * GB // 2
    assert 0 < Budget().cache_share(20 * GB) < 2 * GB
    monkeypatch.setenv("OVENBIRD_MEMORY", "4G")
    assert Budget().cache_share(2 * GB) == GB


def test_a_new_model_makes_reclaimers_close_as_many_others_as_it_needs():
    budget = Budget()
    budget.limit = 100
    idle = [budget.open(30) for _ in range(3)]

    def close_one():
        idle.pop().close()
        return True

    budget.reclaimers.append(close_one)
    account = budget.open(60)
    assert (len(idle), budget.left) == (1, 10)
    del account
    assert budget.left == 70


def test_caches_of_several_engines_stay_within_the_budget_together(monkeypatch):
    monkeypatch.setattr(BUDGET, "_accounts", set())
    full = memory_for("llama", 512)
    with tiny_engine() as probe:
        weights = probe._model.resident_bytes * 5 // 4  # with its working memory
    monkeypatch.setattr(BUDGET, "limit", 2 * weights + 3 * full)
    with tiny_engine(cache_memory=10 * full) as first, tiny_engine(cache_memory=10 * full) as second:
        engines = [first, second] * 6
        streams = [started(engine, prompt(400, seed)).stream() for seed, engine in enumerate(engines)]
        replies = [list(stream)[-1].reply for stream in streams]
        assert 2 * full < first.stats().cache_bytes + second.stats().cache_bytes <= 3 * full
    monkeypatch.setattr(BUDGET, "limit", None)
    assert [reply.tokens for reply in replies[-2:]] == [alone(prompt(400, seed)).tokens for seed in (10, 11)]


LIMITED = """
import resource
resource.setrlimit(resource.RLIMIT_AS, (4 << 30, 4 << 30))
from ovenbird import Engine
from tests.support import SMOLLM
print(Engine(SMOLLM, quantize="q8_0", threads=2).complete("The capital of France is", temperature=0, max_tokens=1).text)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces a limit on address space")
def test_a_model_opens_under_a_limit_on_address_space():
    assert subprocess.check_output([sys.executable, "-c", LIMITED], cwd=ROOT, text=True).strip() == "Paris"
