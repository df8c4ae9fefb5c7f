"""Address space that costs nothing until it is used.

Other systems hand out memory as it is first written. Windows charges for all of an ordinary mapping at once, so there
the addresses are only reserved, and are committed as the part in use grows.
"""

import ctypes
import sys
import weakref

import numpy as np

from ovenbird.base.errors import DeviceError
from ovenbird.base.host import reserve

_STEP = 2 << 20  # committed at a time


class _WindowsMemory:
    _COMMIT = 0x1000
    _RESERVE = 0x2000
    _RELEASE = 0x8000
    _READ_WRITE = 0x04

    def __init__(self) -> None:
        kernel = ctypes.WinDLL("kernel32")  # type: ignore[attr-defined]
        place = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_uint32)
        self._allocate = ctypes.CFUNCTYPE(ctypes.c_void_p, *place, ctypes.c_uint32)(("VirtualAlloc", kernel))
        self._free = ctypes.CFUNCTYPE(ctypes.c_int, *place)(("VirtualFree", kernel))

    def reserve(self, size: int) -> int | None:
        return self._allocate(None, size, self._RESERVE, self._READ_WRITE)

    def commit(self, address: int, size: int) -> bool:
        return bool(self._allocate(address, size, self._COMMIT, self._READ_WRITE))

    def release(self, address: int) -> None:
        self._free(address, 0, self._RELEASE)


_SYSTEM = _WindowsMemory() if sys.platform == "win32" else None


class Reservation:
    """A range of addresses that takes memory only as it is committed.

    `memory` is `size` zero bytes. Touch only as many from its start as were given to `commit`.
    """

    def __init__(self, size: int) -> None:
        self._system = _SYSTEM if size else None
        self._committed = 0 if self._system else size
        if not self._system:
            self.memory = reserve(size, huge_pages=True)
            return
        if not (address := self._system.reserve(size)):
            raise DeviceError(f"cannot reserve {size:,} bytes of memory")
        owner = (ctypes.c_uint8 * size).from_address(address)
        release = weakref.finalize(owner, self._system.release, address)  # once no view of it is left
        release.atexit = False  # a thread may still be using it then
        self.memory = np.frombuffer(memoryview(owner), np.uint8)

    @property
    def complete(self) -> bool:
        return self._committed == len(self.memory)

    def commit(self, size: int) -> None:
        if self._system and size > self._committed:
            end = min(size + _STEP, len(self.memory))
            if not self._system.commit(self.memory.ctypes.data + self._committed, end - self._committed):
                raise DeviceError("the system has no memory left for the cache; close other programs")
            self._committed = end
