"""Runs the scheduler's steps for callers on any number of threads.

There is no scheduler thread. Whoever waits for a result runs the next step for everybody, unless another caller is
already doing so. A lone caller therefore never hands a token to another thread, and an idle engine does nothing.
"""

import atexit
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from ovenbird.backends.batch import Batch
from ovenbird.backends.program import Arrays, Program
from ovenbird.base.errors import StateError
from ovenbird.results import Stats
from ovenbird.runtime.interrupts import Uninterrupted
from ovenbird.runtime.job import Job
from ovenbird.runtime.prefix_cache import Store
from ovenbird.runtime.scheduler import Scheduler, Work
from ovenbird.runtime.sequence import Sequence

T = TypeVar("T")

MAX_SPECULATING = 4  # a larger batch is bound by arithmetic, which wrong guesses would only add to
_STALL_SECONDS = 0.01


class Runner:
    """The lock guards the store, the scheduler and the jobs. It is released while the program computes."""

    def __init__(self, program: Program, inputs: Callable[[Work], Arrays | None]) -> None:
        self.program = program
        self.store = Store(program.cache, program.limits)
        self._inputs = inputs
        self._scheduler = Scheduler(self.store)
        self._retired: deque[Sequence] = deque()
        self._closed = False
        self._reset_threading()
        _runners.add(self)
        atexit.unregister(_close_all)  # registered last, it runs before the backend's own clean-up
        atexit.register(_close_all)

    def _reset_threading(self) -> None:
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._program_in_use = False
        self._borrowers = 0  # callers waiting to have the program to themselves, who go before the next step
        self._sleepers = 0
        self._background: threading.Thread | None = None

    @contextmanager
    def locked(self) -> Iterator[None]:
        """For work on page numbers alone, which does not wait for the step in progress."""
        with Uninterrupted(), self._lock:
            yield

    @contextmanager
    def exclusive(self) -> Iterator[Program]:
        """The program and its cache, between two steps."""
        self._borrow()
        try:
            self.check_open()
            yield self.program
        finally:
            self._give_back()

    def check_open(self) -> None:
        if self._closed:
            raise StateError("the engine is closed")

    def submit(self, job: Job) -> None:
        """Call this under `locked`. A job with a listener is run by a background thread, the others by `wait`."""
        self.check_open()
        self._scheduler.jobs.append(job)
        if job.listener and not self._background:
            self._background = threading.Thread(target=self.wait, args=[self._unneeded], name="ovenbird", daemon=True)
            self._background.start()

    def make_room(self, sequence: Sequence, stop: int) -> bool:
        """Pages for a cache that is to be imported up to `stop`, taken from no job. Needs `exclusive` and `locked`."""
        self._tidy()
        return self.store.prepare(sequence, stop, stop, {job.sequence for job in self._scheduler.admitted()})

    def retire(self, sequence: Sequence) -> None:
        """Close a sequence, and cancel its job, before the next step. Takes no lock, so a finalizer may call it."""
        self._retired.append(sequence)

    def wait(self, ready: Callable[[], object]) -> None:
        """Run steps, or sleep while others do, until `ready()`."""
        with self._lock:
            try:
                while not ready():
                    if self._program_in_use or self._borrowers:
                        self._sleep()
                        continue
                    with Uninterrupted():
                        progressed = self._tidy() or self._step()
                    if not progressed:  # a save or a load holds the pages that are needed
                        self._sleep(_STALL_SECONDS)
            finally:
                self._wake()  # someone else must take over

    def stats(self) -> Stats:
        with self.locked():
            if not self._program_in_use:
                self._tidy()
            pools, cached = self.store.pools, self.store.cached_pages()
            running = len(self._scheduler.admitted())
            return Stats(
                running=running,
                queued=len(self._scheduler.jobs) - running,
                used_pages=sum(pool.used for pool in pools) - cached,
                cached_pages=cached,
                total_pages=sum(pool.size for pool in pools),
                cache_bytes=sum(pool.used * pool.group.page_bytes for pool in pools),
            )

    def close(self) -> None:
        """Wait for the step in progress, cancel every job and close the program."""
        self._borrow()
        try:
            with self.locked():
                was_open, self._closed = not self._closed, True
                background = self._background
                self._cancel_all()
            if was_open:
                self.program.close()
        finally:
            self._give_back()
        if background:
            background.join()

    def _step(self) -> bool:
        """Returns False if nothing could be done."""
        scheduler = self._scheduler
        if len(scheduler.jobs) <= MAX_SPECULATING:
            for job in [job for job in scheduler.jobs if job.speculates]:
                self._speculate(job)
        work: Work = []
        try:
            if not (work := scheduler.plan()):
                return False
            batch, outputs = Batch([span for _, span in work]), sorted({job.output for job, _ in work})
            started = time.perf_counter()
            results = self._unlocked(self.program.run, batch, self._inputs(work), outputs)
        except BaseException as error:
            for job in [job for job, _ in work] or [*scheduler.admitted()]:
                job.sequence.truncate(0)  # its pages may be half written
                self._end(job, error)
            if not isinstance(error, Exception):
                raise
            return True
        self._deliver(work, results, time.perf_counter() - started)
        return True

    def _speculate(self, job: Job) -> None:
        try:
            guess = self._unlocked(job.guess)
        except Exception as error:
            self._end(job, error)
        else:
            job.sequence.suppose(guess)

    def _deliver(self, work: Work, results: Arrays, seconds: float) -> None:
        row = 0
        for job, span in work:
            job.sequence.pages.length = span.stop
            rows = results[job.output][row : row + span.outputs]
            row += span.outputs
            try:
                complete = job.cancelled or job.receive(span, rows, seconds)
            except Exception as error:
                self._end(job, error)
                continue
            if complete:
                self._end(job)
            elif job.streaming and span.outputs:
                self._announce(job)

    def _unlocked(self, compute: Callable[..., T], *arguments: object) -> T:
        self._program_in_use = True
        self._lock.release()
        try:
            return compute(*arguments)
        finally:
            self._lock.acquire()
            self._program_in_use = False
            if self._borrowers:
                self._wake()

    def _end(self, job: Job, error: BaseException | None = None) -> None:
        self._scheduler.jobs.remove(job)
        job.error = error
        job.conclude()
        job.done = True
        self._announce(job)
        job.listener = None

    def _announce(self, job: Job) -> None:
        if job.listener:
            job.listener()
        self._wake()

    def _tidy(self) -> bool:
        """End the jobs that were cancelled and close the sequences that were retired. Returns whether a job ended."""
        retired = dict.fromkeys(self._retired.popleft() for _ in range(len(self._retired))) if self._retired else ()
        ended = [job for job in self._scheduler.jobs if job.cancelled or job.sequence in retired]
        for job in ended:
            job.cancelled = True
            self._end(job)
        for sequence in retired:
            self.store.close(sequence)
        return bool(ended)

    def _cancel_all(self) -> None:
        for job in self._scheduler.jobs:
            job.cancelled = True
        self._tidy()

    def _unneeded(self) -> bool:
        if not any(job.listener for job in self._scheduler.jobs):
            self._background = None
        return self._background is None

    def _borrow(self) -> None:
        with self._lock:
            self._borrowers += 1
            try:
                while self._program_in_use:
                    self._sleep()
                self._program_in_use = True
            finally:
                self._borrowers -= 1
                self._wake()

    def _give_back(self) -> None:
        with self._lock:
            self._program_in_use = False
            self._wake()

    def _sleep(self, seconds: float | None = None) -> None:
        self._sleepers += 1
        try:
            self._changed.wait(seconds)
        finally:
            self._sleepers -= 1

    def _wake(self) -> None:
        if self._sleepers:
            self._changed.notify_all()


_runners: "weakref.WeakSet[Runner]" = weakref.WeakSet()
_forking: list[Runner] = []


def _close_all() -> None:
    """At exit no thread may still be in native code."""
    for runner in list(_runners):
        runner.close()


def _before_fork() -> None:
    for runner in list(_runners):
        runner._borrow()
        runner._lock.acquire()
        _forking.append(runner)


def _after_fork_in_parent() -> None:
    while _forking:
        runner = _forking.pop()
        runner._lock.release()
        runner._give_back()


def _after_fork_in_child() -> None:
    """The threads that waited for the jobs in progress do not exist here."""
    while _forking:
        runner = _forking.pop()
        runner._reset_threading()
        for job in runner._scheduler.jobs:
            job.cancelled, job.listener = True, None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child)
