"""The limits that Linux's control groups put on this process: a container's, a systemd unit's or a Slurm job's.

Groups nest, and the limit of every group above the process holds too.
"""

import math
import re
from collections.abc import Iterator
from pathlib import Path

_PROCESS = Path("/proc/self")
# The two versions of cgroups name their files differently, so each group is asked for the files of both.
_MEMORY_LIMITS = ("memory.max", "memory.high", "memory.limit_in_bytes")
_MEMORY_HELD = re.compile(r"^(?:anon|total_rss) (\d+)$", re.MULTILINE)  # pages of files can be dropped


def cpu_quota() -> int | None:
    """The most cores that the process may keep busy, rounded up."""
    quotas = []
    for group in _groups("cpu"):
        match _numbers(group, "cpu.max") or _numbers(group, "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota, period] if quota > 0:
                quotas.append(math.ceil(quota / period))
    return min(quotas, default=None)


def memory_left(own: int) -> int | None:
    """The bytes that the tightest limit leaves, after all the processes that share it. This one holds `own`."""
    left = []
    for group in _groups("memory"):
        held = max([own, *map(int, _MEMORY_HELD.findall(_text(group / "memory.stat")))])
        left += [limit - held for name in _MEMORY_LIMITS for limit in _numbers(group, name)]
    return min(left, default=None)


def _groups(controller: str) -> Iterator[Path]:
    """The folders of the process's group and of those above it, as far up as they are mounted."""
    places: dict[str, Path] = {}
    for line in _text(_PROCESS / "cgroup").splitlines():
        _, controllers, place = line.split(":", 2)
        places |= dict.fromkeys(controllers.split(","), Path(place))  # version 2 has one tree, and names none
    for line in _text(_PROCESS / "mountinfo").splitlines():
        mount, _, system = line.partition(" - ")
        if system.startswith("cgroup2 "):
            place_in_tree = places.get("")
        elif system.startswith("cgroup ") and controller in system.split()[-1].split(","):
            place_in_tree = places.get(controller)
        else:
            continue
        root, top = (Path(_unescaped(field)) for field in mount.split()[3:5])
        if place_in_tree and place_in_tree.is_relative_to(root) and ".." not in place_in_tree.parts:
            inner = place_in_tree.relative_to(root)
            yield from (top / folder for folder in (inner, *inner.parents))
        else:
            yield top


def _unescaped(field: str) -> str:
    """`mountinfo` writes a space or a backslash in octal."""
    return re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), field)


def _numbers(group: Path, *names: str) -> list[int]:
    """The numbers in these control files; none if a file says "max"."""
    try:
        return [int(word) for name in names for word in _text(group / name).split()]
    except ValueError:
        return []


def _text(path: Path) -> str:
    try:
        return path.read_text("utf-8", "surrogateescape")
    except OSError:
        return ""
