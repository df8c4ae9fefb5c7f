"""The processor's physical cores, and which of them are its fastest kind.

A step waits for its slowest thread, so efficiency cores hold the performance cores back more than they help.
"""

import ctypes
import struct
import sys
from pathlib import Path
from typing import NamedTuple

_DEVICES = Path("/sys/devices")
_MIN_CAPACITY = 0.6  # of the fastest Arm core's. Its "big" cores are above that, and its "little" ones far below.


class Core(NamedTuple):
    """A physical core. `cpus` are the system's numbers for the core's hardware threads."""

    cpus: frozenset[int]
    fast: bool


def physical_cores() -> list[Core]:
    """Empty if the system does not tell."""
    if sys.platform == "win32":
        return parse_windows_cores(_windows_core_records())
    if sys.platform == "darwin":
        return [Core(frozenset({number}), True) for number in range(_apple_performance_cores())]
    return _linux_cores()


def _linux_cores() -> list[Core]:
    folders = {int(path.name[3:]): path for path in _DEVICES.glob("system/cpu/cpu[0-9]*")}
    siblings = {_cpu_list(folder / "topology/thread_siblings_list") for folder in folders.values()}
    capacities = {cpu: int(_text(folder / "cpu_capacity") or 1) for cpu, folder in folders.items()}
    least = _MIN_CAPACITY * max(capacities.values(), default=1)
    # Intel's hybrid processors name their performance cores, and Arm's give each core a capacity.
    fast = _cpu_list(_DEVICES / "cpu_core/cpus") or {cpu for cpu, size in capacities.items() if size >= least}
    return [Core(cpus, cpus <= fast) for cpus in siblings if cpus]


def _cpu_list(path: Path) -> frozenset[int]:
    """A file such as "0-3,8"."""
    ranges = [part.split("-") for part in _text(path).split(",") if part]
    return frozenset(cpu for ends in ranges for cpu in range(int(ends[0]), int(ends[-1]) + 1))


def _text(path: Path) -> str:
    try:
        return path.read_text("ascii").strip()
    except OSError:
        return ""


def _apple_performance_cores() -> int:
    count = ctypes.c_int(0)
    size = ctypes.c_size_t(ctypes.sizeof(count))
    name = b"hw.perflevel0.physicalcpu"
    ctypes.CDLL(None).sysctlbyname(name, ctypes.byref(count), ctypes.byref(size), None, ctypes.c_size_t(0))
    return count.value


def _windows_core_records() -> bytes:
    query = ctypes.WinDLL("kernel32").GetLogicalProcessorInformationEx  # type: ignore[attr-defined]
    relation_core = 0
    size = ctypes.c_uint32(0)
    query(relation_core, None, ctypes.byref(size))
    records = ctypes.create_string_buffer(size.value)
    return records.raw if query(relation_core, records, ctypes.byref(size)) else b""


def parse_windows_cores(records: bytes) -> list[Core]:
    """From SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX records, in which a faster core has a higher efficiency class."""
    found = []
    offset = 0
    while offset < len(records):
        size, efficiency_class, mask, group = struct.unpack_from("<4xIxB22xQH", records, offset)
        found.append((frozenset(64 * group + bit for bit in range(64) if mask >> bit & 1), efficiency_class))
        offset += size
    fastest = max((efficiency_class for _, efficiency_class in found), default=0)
    return [Core(cpus, efficiency_class == fastest) for cpus, efficiency_class in found]
