"""Linux's read leases. While one is held, whoever opens the file to write has to wait."""

import signal
import sys
from contextlib import suppress
from io import FileIO

if sys.platform == "linux":
    import fcntl


class Lease:
    """For one holder at a time, and cheap enough to take at every step. Where none can be had, it does nothing."""

    def __init__(self, descriptor: int) -> None:
        self._file: FileIO | None = None
        if sys.platform == "linux":
            with suppress(OSError):  # a lease belongs to an open file, so each holder opens the file for itself
                self._file = FileIO(f"/proc/self/fd/{descriptor}")

    def acquire(self) -> None:
        if sys.platform == "linux" and self._file:
            try:
                fcntl.fcntl(self._file, fcntl.F_SETSIG, signal.SIGURG)  # ignored by default, where SIGIO would kill
                fcntl.fcntl(self._file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
            except OSError:  # another user's file, a file system without leases, or a writer has it open
                return

    def release(self) -> None:
        if sys.platform == "linux" and self._file:
            try:
                fcntl.fcntl(self._file, fcntl.F_SETLEASE, fcntl.F_UNLCK)
            except OSError:  # none was given, or the system took it back when a writer had waited too long
                return

    def close(self) -> None:
        if self._file:
            self._file.close()
            self._file = None
