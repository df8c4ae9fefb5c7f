"""LiteRT prints some thirty lines of progress through C's `stderr`, and its Python package has no switch for that.

glibc and macOS let a program point that C variable at another stream. The process's standard error, descriptor 2,
is never touched, so Python's own output and that of child processes go where they always did. On other systems
LiteRT's lines appear.
"""

import atexit
import ctypes
import logging
import os
import platform
import re
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

log = logging.getLogger(__name__)

_LITERT_LINE = re.compile("(VERBOSE|INFO|WARNING|ERROR): |└ ".encode())  # the corner starts an error's cause
_lock = threading.Lock()


@contextmanager
def logged() -> Iterator[None]:
    """Send what LiteRT prints inside the block to the log."""
    if sys.platform != "darwin" and platform.libc_ver()[0] != "glibc":
        yield
        return
    with _lock, _capture(os.getpid()).redirected():
        yield


class _Capture:
    """A C stream into a temporary file. It is never closed, since another thread may have just picked it up."""

    def __init__(self) -> None:
        self._libc = ctypes.CDLL(None)
        self._libc.fdopen.restype = ctypes.c_void_p
        self._file = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115
        self._stream = ctypes.c_void_p(self._libc.fdopen(os.dup(self._file.fileno()), b"a"))
        self._stderr = ctypes.c_void_p.in_dll(self._libc, "__stderrp" if sys.platform == "darwin" else "stderr")
        atexit.register(self._end)

    @contextmanager
    def redirected(self) -> Iterator[None]:
        original = self._stderr.value
        try:
            self._stderr.value = self._stream.value
            yield
        finally:
            self._stderr.value = original
            self._libc.fflush(self._stream)
            self._file.seek(0)
            lines = self._file.read().splitlines(keepends=True)
            self._file.truncate(0)
            for line in lines:
                if _LITERT_LINE.match(line):
                    log.debug("%s", line.decode(errors="replace").rstrip())
                else:  # from another library, on another thread
                    self._libc.fputs(line, self._stderr)

    def _end(self) -> None:
        """LiteRT's C++ destructors also print, after Python has ended."""
        self._stderr.value = self._stream.value
        self._file.close()


@cache
def _capture(process: int) -> _Capture:
    """One for each process, as a forked child would share its parent's file."""
    return _Capture()
