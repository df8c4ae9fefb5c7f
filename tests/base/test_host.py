import struct
import sys

import psutil
import pytest

from ovenbird.base import cgroups, host, topology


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
    monkeypatch.setattr(cgroups, "_PROCESS", tmp_path)
    monkeypatch.setattr(topology, "_DEVICES", tmp_path)
    return describe


SMT = [(core, core + 16) for core in range(16)]
I7_12700H = [(2 * core, 2 * core + 1) for core in range(6)] + [(cpu,) for cpu in range(12, 20)]
HYBRID = {"cpu_core/cpus": "0-11"}
RK3588 = {f"system/cpu/cpu{cpu}/cpu_capacity": 414 if cpu < 4 else 1024 for cpu in range(8)}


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


# The process's place, then the part of the tree that is mounted, and how.
CONTAINER = ("0::/", "/", "cgroup2 cgroup2 rw")
SYSTEMD = ("0::/system.slice/a.service", "/", "cgroup2 cgroup2 rw")
SLURM = ("4:cpu,memory:/slurm/job/step\n0::/", "/", "cgroup cgroup rw,cpu,memory")
INSIDE_DOCKER = ("4:cpu,memory:/docker/id/job", "/docker/id", "cgroup cgroup rw,cpu,memory")
MOVED_OUT = ("0::/../other", "/", "cgroup2 cgroup2 rw")


@pytest.fixture
def limited(machine, tmp_path):
    def describe(layout, files):
        place, root, system = layout
        top = str(tmp_path / "c group").replace("\\", "\\134").replace(" ", "\\040")
        mounts = f"1 0 0:1 / / rw - ext4 /dev/a rw\n2 1 0:2 {root} {top} rw shared:9 - {system}"
        groups = {f"c group/{name}": content for name, content in files.items()}
        machine(SMT, files={"cgroup": place, "mountinfo": mounts} | groups)

    return describe


@pytest.mark.parametrize(
    ("layout", "files", "cores"),
    [
        (CONTAINER, {}, 16),
        (CONTAINER, {"cpu.max": "max 100000"}, 16),
        (CONTAINER, {"cpu.max": "250000 100000"}, 3),
        (MOVED_OUT, {"cpu.max": "250000 100000"}, 3),
        (SYSTEMD, {"system.slice/a.service/cpu.max": "200000 100000", "system.slice/cpu.max": "400000 100000"}, 2),
        (SYSTEMD, {"system.slice/a.service/cpu.max": "max 100000", "system.slice/cpu.max": "400000 100000"}, 4),
        (SYSTEMD, {"system.slice/b.service/cpu.max": "100000 100000"}, 16),
        (SLURM, {"cpu.cfs_quota_us": -1, "cpu.cfs_period_us": 100000}, 16),
        (SLURM, {"slurm/job/cpu.cfs_quota_us": 50000, "slurm/job/cpu.cfs_period_us": 100000}, 1),
        (INSIDE_DOCKER, {"job/cpu.cfs_quota_us": 500000, "job/cpu.cfs_period_us": 100000}, 5),
    ],
)
def test_threads_follow_the_tightest_quota(limited, layout, files, cores):
    limited(layout, files)
    assert host.usable_cores() == cores


TERABYTE = 1 << 40


@pytest.mark.parametrize(
    ("layout", "limit", "statistics", "held"),
    [
        (CONTAINER, "memory.max", "memory.stat", "anon"),
        (SYSTEMD, "system.slice/a.service/memory.high", "system.slice/a.service/memory.stat", "anon"),
        (SYSTEMD, "system.slice/memory.max", "system.slice/memory.stat", "anon"),
        (SLURM, "slurm/job/memory.limit_in_bytes", "slurm/job/memory.stat", "total_rss"),
    ],
)
def test_memory_is_what_the_other_processes_of_a_group_leave(limited, layout, limit, statistics, held):
    limited(layout, {limit: TERABYTE + 1000, statistics: f"file 7\n{held} {TERABYTE}\n{held}_thp 5"})
    assert host.free_memory() == 1000


def test_a_group_without_statistics_counts_this_process(limited):
    limit = psutil.Process().memory_info().rss + 1_000_000
    limited(CONTAINER, {"memory.max": limit})
    assert 0 < host.free_memory() < limit


def test_reserved_memory_is_taken_only_where_written():
    before = psutil.Process().memory_info().rss
    memory = host.reserve(1 << 30, huge_pages=True)
    memory[12345] = 1
    assert len(memory) == 1 << 30
    assert psutil.Process().memory_info().rss - before < 64 << 20
