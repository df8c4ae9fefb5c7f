import struct
import sys

import psutil
import pytest

from ovenbird.base import host, topology


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """A function that describes a processor as Linux does, from each core's list of hardware threads."""

    def write(name, text):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")

    def describe(cores, allowed=None, files=None):
        cpus = [cpu for core in cores for cpu in core]
        for core in cores:
            for cpu in core:
                write(f"system/cpu/cpu{cpu}/topology/thread_siblings_list", ",".join(map(str, core)))
        for name, text in (files or {}).items():
            write(name, text)
        monkeypatch.setattr(psutil.Process, "cpu_affinity", lambda self: list(allowed or cpus), raising=False)

    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.setattr(host, "_CGROUP", tmp_path)
    monkeypatch.setattr(topology, "_DEVICES", tmp_path)
    return describe


SMT = [(core, core + 16) for core in range(16)]
I7_12700H = [(2 * core, 2 * core + 1) for core in range(6)] + [(cpu,) for cpu in range(12, 20)]
HYBRID = {"cpu_core/cpus": "0-11"}
RK3588 = {f"system/cpu/cpu{cpu}/cpu_capacity": 414 if cpu < 4 else 1024 for cpu in range(8)}


@pytest.fixture
def sixteen_cores(machine, tmp_path):
    machine(SMT)
    (tmp_path / "cpu").mkdir()
    return tmp_path


@pytest.mark.parametrize(
    ("cores", "allowed", "files", "expected"),
    [
        (I7_12700H, None, HYBRID, 6),
        (I7_12700H, range(12, 20), HYBRID, 8),
        (SMT, range(8), None, 8),
        (SMT, [0, 1, 16, 17], None, 2),
        ([(cpu,) for cpu in range(8)], None, RK3588, 4),
        ([], [0], None, 1),
    ],
    ids=["hybrid", "only efficiency cores", "eight cores", "two cores' threads", "big and little", "no topology"],
)
def test_threads_are_the_performance_cores_allowed(machine, cores, allowed, files, expected):
    machine(cores, allowed, files)
    assert host.usable_cores() == expected


def test_windows_cores_of_the_highest_efficiency_class_are_fast():
    def record(cpus):
        mask = sum(1 << cpu for cpu in cpus)
        return struct.pack("<IIBB20sHQH6x", 0, 48, len(cpus) - 1, len(cpus) - 1, b"", 1, mask, 0)

    cores = topology.parse_windows_cores(b"".join(map(record, I7_12700H)))
    assert cores == [(set(cpus), len(cpus) == 2) for cpus in I7_12700H]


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
