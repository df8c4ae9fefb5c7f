"""Reading a file at an offset, for Python and for native code.

Unlike a seek and a read, it is safe among threads and across a fork. Unlike a map, it cannot raise SIGBUS.
"""

import ctypes
import os
import threading
from functools import cache

_POSIX = os.name == "posix"
_MOST_AT_ONCE = 1 << 30  # macOS and Windows refuse 2 GiB
_seeking = threading.Lock()


def pread_into(descriptor: int, target: memoryview, offset: int) -> int:
    """Read some of the bytes at `offset` into `target`, and return how many. None are left at the end of the file."""
    target = target[:_MOST_AT_ONCE]
    if _POSIX:
        return os.preadv(descriptor, [target], offset)
    with _seeking, open(descriptor, "rb", buffering=0, closefd=False) as file:  # Windows has no pread, and no fork
        file.seek(offset)
        return file.readinto(target)


@cache
def native_pread() -> int:
    """The address of a function like C's `pread(descriptor, target, size, offset)`."""
    function = ctypes.CDLL(None).pread if _POSIX else _pread_through_python
    return ctypes.cast(function, ctypes.c_void_p).value or 0


@ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)
def _pread_through_python(descriptor: int, target: int, size: int, offset: int) -> int:
    try:
        return pread_into(descriptor, memoryview((ctypes.c_char * size).from_address(target)), offset)
    except OSError:
        return -1
