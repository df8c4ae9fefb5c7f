"""Python threads that work in native code, and come back to Python only to sleep."""

import atexit
import ctypes
import os
import sys
import threading

import numpy as np

from ovenbird.backends.cpu.codegen.compiler import Compiler
from ovenbird.backends.cpu.threads.walking import LINE_WORDS, RANGES, STOP, YIELD, Follow, Lead
from ovenbird.base.host import reserve
from ovenbird.base.options import MAX_THREADS

_WORD = ctypes.c_int64


class ThreadPool:
    """Runs one plan at a time, on the calling thread and as many workers as the plan asks for."""

    def __init__(self) -> None:
        self._users = 0
        self._reset()

    def _reset(self) -> None:
        self._words = reserve(8 * (RANGES + MAX_THREADS * LINE_WORDS)).view(np.int64)
        self._words[YIELD] = _address_of_yield()
        self._address = self._words.ctypes.data
        self._turn = threading.RLock()
        self._wake = threading.Condition()
        self._workers: list[threading.Thread] = []
        self._wanted = self._asleep = 0

    def join(self, compiler: Compiler) -> None:
        """Every program joins once, and leaves when it closes."""
        with self._turn:
            self._lead = ctypes.CFUNCTYPE(None, _WORD, _WORD, _WORD)(compiler.address(Lead()))
            self._follow = ctypes.CFUNCTYPE(None, _WORD, _WORD)(compiler.address(Follow()))
            self._users += 1

    def leave(self) -> None:
        with self._turn:
            self._users -= 1
            if not self._users:
                self.stop()

    def run(self, plan: int, batch: int, threads: int) -> None:
        with self._turn:
            while len(self._workers) < threads - 1:
                index = len(self._workers) + 1
                worker = threading.Thread(target=self._serve, args=(index,), name=f"ovenbird-cpu-{index}", daemon=True)
                worker.start()
                self._workers.append(worker)
            try:
                self._wanted = threads
                if self._asleep:  # a worker counts itself before it reads `_wanted`, so none is missed
                    with self._wake:
                        self._wake.notify_all()
                self._lead(self._address, plan, batch)
            finally:
                self._wanted = 0

    def stop(self) -> None:
        with self._turn:
            self._words[STOP] = 1
            with self._wake:
                self._wake.notify_all()
            while self._workers:
                self._workers.pop().join()
            self._words[STOP] = 0

    def _serve(self, index: int) -> None:
        while True:
            with self._wake:
                self._asleep += 1
                self._wake.wait_for(lambda: self._wanted > index or self._words[STOP])
                self._asleep -= 1
            if self._words[STOP]:
                return
            self._follow(self._address, index)


def _address_of_yield() -> int:
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value or 0


POOL = ThreadPool()
atexit.register(POOL.stop)  # before the interpreter frees the code that workers may be spinning in
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=POOL._reset)
