"""What the machine offers this process: cores and memory."""

import mmap
from contextlib import suppress

import numpy as np

from ovenbird.base import cgroups
from ovenbird.base.errors import DeviceError
from ovenbird.base.topology import physical_cores

_HUGE_PAGE = 2 << 20


def usable_cores() -> int:
    """The performance cores that this process may use, after its affinity mask and its cgroups' quotas."""
    import psutil

    process = psutil.Process()
    everything = range(psutil.cpu_count() or 1)
    allowed = set(process.cpu_affinity() if hasattr(process, "cpu_affinity") else everything)
    usable = [core for core in physical_cores() if core.cpus & allowed]
    cores = sum(core.fast for core in usable) or len(usable)
    cores = cores or min(len(allowed), psutil.cpu_count(logical=False) or len(allowed))
    return min(cores, cgroups.cpu_quota() or cores)


def free_memory() -> int:
    """Bytes that can be taken without swapping, within the limits of its cgroups and that of `ulimit -v`."""
    import psutil

    process = psutil.Process()
    free = psutil.virtual_memory().available
    taken = process.memory_info()
    if (left := cgroups.memory_left(taken.rss - getattr(taken, "shared", 0))) is not None:
        free = min(free, left)
    if hasattr(process, "rlimit") and (limit := process.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
        free = min(free, limit - taken.vms)
    return max(0, free)


def reserve(size: int, *, huge_pages: bool = False) -> np.ndarray:
    """`size` zero bytes, aligned to a page, that take memory only where they are written."""
    huge_pages = huge_pages and size >= _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE")
    try:
        region = mmap.mmap(-1, max(size, 1) + huge_pages * _HUGE_PAGE, access=mmap.ACCESS_COPY)
    except (OSError, OverflowError) as error:
        raise DeviceError(f"cannot reserve {size:,} bytes of memory: {error}") from error
    memory = np.frombuffer(region, np.uint8)
    if not huge_pages:
        return memory[:size]
    with suppress(OSError):  # a kernel built without huge pages
        region.madvise(mmap.MADV_HUGEPAGE)
    return memory[-memory.ctypes.data % _HUGE_PAGE :][:size]
