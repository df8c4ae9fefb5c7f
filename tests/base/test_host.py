import psutil
import pytest

from ovenbird.base import host


@pytest.fixture
def sixteen_cores(monkeypatch, tmp_path):
    monkeypatch.setattr(host, "_CGROUP", tmp_path)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical=True: 32 if logical else 16)
    monkeypatch.setattr(psutil.Process, "cpu_affinity", lambda self: list(range(32)), raising=False)
    (tmp_path / "cpu").mkdir()
    return tmp_path


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 16),
        ({"cpu.max": "max 100000"}, 16),
        ({"cpu.max": "250000 100000"}, 3),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 16),
        ({"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, 1),
    ],
)
def test_threads_follow_the_containers_quota(sixteen_cores, files, cores):
    for name, content in files.items():
        (sixteen_cores / name).write_text(content)
    assert host.usable_cores() == cores


def test_memory_follows_the_containers_limit(sixteen_cores):
    (sixteen_cores / "memory.max").write_text(f"{(limit := psutil.Process().memory_info().rss + 1_000_000)}\n")
    assert 0 < host.free_memory() < limit


def test_reserved_memory_is_taken_only_where_written():
    before = psutil.Process().memory_info().rss
    memory = host.reserve(1 << 30, huge_pages=True)
    memory[12345] = 1
    assert len(memory) == 1 << 30
    assert psutil.Process().memory_info().rss - before < 64 << 20
