"""The threads that run plans. Python only starts and ends them: they work, wait and sleep in native code."""

import atexit
import ctypes
import os
import threading
import time
from itertools import count

import numpy as np

from ovenbird.backends.cpu.compiler import Compiler
from ovenbird.backends.cpu.threads.shared import POOL_WORDS, SLICE_TICKS, system_functions
from ovenbird.backends.cpu.threads.stealing import CLOSE, OPEN, READ_CLOCK, Control, Follow, Lead
from ovenbird.backends.cpu.threads.turns import SLICE_SECONDS
from ovenbird.base.host import reserve
from ovenbird.base.options import MAX_THREADS

_WORD = ctypes.c_int64
_CALIBRATION_SECONDS = 0.0002


class _Crew:
    """One generation of workers, and the memory that they share.

    Every statement here leaves it usable, since a signal handler may raise between any two. At worst a spare worker
    is started, or one is missing until the next plan, and its chunks are stolen.
    """

    def __init__(self, compiler: Compiler) -> None:
        self._lead = ctypes.CFUNCTYPE(None, _WORD, _WORD, _WORD)(compiler.address(Lead()))
        self._follow = ctypes.CFUNCTYPE(None, _WORD, _WORD)(compiler.address(Follow()))
        self._control = ctypes.CFUNCTYPE(_WORD, _WORD, _WORD)(compiler.address(Control()))
        self.reset()

    def reset(self) -> None:
        self._words = reserve(8 * POOL_WORDS).view(np.int64)
        self._address = self._words.ctypes.data
        functions = system_functions()
        self._words[: len(functions)] = functions
        self._words[SLICE_TICKS] = SLICE_SECONDS * self._ticks_per_second()
        self._control(self._address, OPEN)
        self._workers: list[threading.Thread] = []
        self._indices = count(1)

    def run(self, plan: int, batch: int, threads: int) -> None:
        while len(self._workers) < threads - 1:
            worker = threading.Thread(target=self._serve, name=f"ovenbird-cpu-{len(self._workers) + 1}", daemon=True)
            worker.start()
            self._workers.append(worker)
        self._lead(self._address, plan, batch)

    def dismiss(self) -> None:
        self._control(self._address, CLOSE)
        for worker in self._workers:
            worker.join()

    def _serve(self) -> None:
        if (index := next(self._indices)) < MAX_THREADS:
            self._follow(self._address, index)

    def _ticks_per_second(self) -> float:
        """The middle one of three trials, as the system may pause this thread between its looks at the two clocks."""
        rates = []
        for _ in range(3):
            started = time.perf_counter()
            first = self._control(self._address, READ_CLOCK)
            time.sleep(_CALIBRATION_SECONDS)
            rates.append((self._control(self._address, READ_CLOCK) - first) / (time.perf_counter() - started))
        return sorted(rates)[1]


class ThreadPool:
    """The process's worker threads.

    Runs each plan on its calling thread and as many workers as it asks for. Plans share the workers by time.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._users = 0
        self._crew: _Crew | None = None

    def join(self, compiler: Compiler) -> None:
        """Every program joins once, and leaves when it closes."""
        with self._lock:
            self._crew = self._crew or _Crew(compiler)
            self._users += 1

    def leave(self) -> None:
        with self._lock:
            self._users -= 1
            if not self._users and (crew := self._crew):
                self._crew = None
                crew.dismiss()

    def run(self, plan: int, batch: int, threads: int) -> None:
        assert self._crew, "join the pool first"
        self._crew.run(plan, batch, threads)

    def _at_exit(self) -> None:
        """Before the interpreter frees the code that workers may be spinning in."""
        if self._crew:
            self._crew.dismiss()

    def _after_fork(self) -> None:
        """The child has none of the parent's other threads, which may have held any lock."""
        self._lock = threading.RLock()
        if self._crew:
            self._crew.reset()


POOL = ThreadPool()
atexit.register(POOL._at_exit)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=POOL._after_fork)
