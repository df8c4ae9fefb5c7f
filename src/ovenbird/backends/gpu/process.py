"""The GPU is driven from a process of its own, as in a browser.

wgpu's library aborts if a device turns out to be lost as it submits or waits, and a driver may crash. Either ends only
that process, and is an error here.
"""

import logging
import marshal
import os
import re
import struct
import subprocess
import sys
import tempfile
import threading
import weakref
from collections import deque
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import IO, Any

import numpy as np

from ovenbird.base.errors import DeviceError
from ovenbird.base.signals import DeferredSignals

log = logging.getLogger(__name__)

# A request is its size, and then in `marshal`'s format the objects to release, a method of `Driver`, and its arguments.
_REQUEST = struct.Struct("=Q")
# A reply is a status, the seconds spent waiting for the device so far, and the size of the bytes that follow.
_REPLY = struct.Struct("=BdQ")
_DONE, _OUT_OF_MEMORY, _FAILED = range(3)
_PIPE_BYTES = 1 << 20  # a row of logits then crosses in one piece


class Handle:
    """An object, such as a buffer or a pipeline, in the GPU process. It is released when nothing refers to it."""

    def __init__(self, number: int, released: deque[int]) -> None:
        self.number = number
        self.size = 0  # a buffer's
        self._released = released

    def __del__(self) -> None:
        self._released.append(self.number)


class GpuProcess:
    """A running `driver.py`, which any thread may call. Errors name it by its `label`."""

    def __init__(self, label: str) -> None:
        self.label = label
        self.seconds_waited = 0.0  # for the device
        self._failed = False
        self._owner = os.getpid()
        self._numbers = count()
        self._released: deque[int] = deque()
        self._lock = threading.Lock()
        try:
            self._printed = tempfile.TemporaryFile()  # noqa: SIM115 (`_stop` closes it)
            self._child: Any = subprocess.Popen(
                [sys.executable, "-P", str(Path(__file__).with_name("driver.py"))],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._printed,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
                start_new_session=True,
            )
        except OSError as error:
            raise DeviceError(f"cannot start the process that drives a GPU ({error})", field="device") from error
        _widen(self._child.stdout)
        stop = weakref.finalize(self, _stop, self._child, self._printed, self._owner)
        stop.atexit = False  # an engine may need it while closing, and it ends by itself with its pipe

    @property
    def is_sound(self) -> bool:
        """Whether a new model may use it. After a failure the device may be lost."""
        return not self._failed and os.getpid() == self._owner and self._child.poll() is None

    def create(self, method: str, *arguments: object) -> Handle:
        """Call a method that makes an object."""
        handle = Handle(next(self._numbers), self._released)
        self.call(method, handle.number, *arguments)
        return handle

    def call(self, method: str, *arguments: object) -> np.ndarray:
        """The bytes of the reply."""
        if os.getpid() != self._owner:
            raise DeviceError("a model on a GPU cannot be used by a forked process; open it after the fork")
        with DeferredSignals(), self._lock:  # an exchange that stopped halfway would garble the next
            try:
                status, content = self._exchange(method, arguments)
            except (OSError, EOFError) as error:
                raise self._failure(self._last_words()) from error
            except BaseException:
                self._child.kill()
                raise
        if status == _OUT_OF_MEMORY:
            advice = "close other programs, lower cache_memory or chunk_size, or set offload_layers"
            raise DeviceError(f"{self.label} is out of memory; {advice}", field="device")
        if status == _FAILED:
            raise self._failure(content.tobytes().decode())
        return content

    def _exchange(self, method: str, arguments: tuple[Any, ...]) -> tuple[int, np.ndarray]:
        released = [self._released.popleft() for _ in range(len(self._released))]
        request = marshal.dumps((released, method, arguments))
        self._child.stdin.write(_REQUEST.pack(len(request)))
        self._child.stdin.write(request)
        self._child.stdin.flush()
        status, self.seconds_waited, size = _REPLY.unpack(self._receive(_REPLY.size).data)
        return status, self._receive(size)

    def _receive(self, size: int) -> np.ndarray:
        content = np.empty(size, np.uint8)
        if self._child.stdout.readinto(content) < size:
            raise EOFError
        return content

    def _last_words(self) -> str:
        self._child.kill()
        status = self._child.wait()
        self._printed.seek(0)
        printed = self._printed.read().decode(errors="replace")
        log.debug("the GPU process ended with status %s, and had printed: %s", status, printed)
        causes = re.findall(r"Caused by:\s+(.+)|^(\w+Error: .+)", printed, re.MULTILINE)  # Rust's, or Python's
        return "".join(causes[-1]) if causes else f"its driver ended with status {status}"

    def _failure(self, message: str) -> DeviceError:
        self._failed = True
        cause = message.strip().rpartition("\n")[2].strip()
        return DeviceError(f"{self.label} failed ({cause}); open the model again, or use device='cpu'", field="device")


def _widen(pipe: Any) -> None:
    if sys.platform == "linux":
        import fcntl

        with suppress(PermissionError):  # the system's limit may be lower
            fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)


def _stop(child: "subprocess.Popen[bytes]", printed: IO[bytes], owner: int) -> None:
    if os.getpid() == owner:
        with suppress(OSError), printed, child:  # leaving `child` closes its pipes, and waits for it
            child.kill()
