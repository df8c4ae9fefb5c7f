"""Runs steps for callers on any number of threads. Only this file knows locks, signals, fork and exit.

There is no scheduler thread. Whoever waits for a result runs the next step for everybody, unless another caller is
already doing so. A lone caller therefore never hands a token to another thread, and an idle engine does nothing. Only a
job's errand gets a thread, so that it holds up no step.

A job belongs to the cancellation scope of the thread that submits it. A step is for everybody, so it runs in no scope.

Signal handlers are held back for as long as a thread has the lock or the program. So a handler may raise, or call the
engine itself, and it always finds the engine between two steps.
"""

import atexit
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any

from ovenbird.backends.program import Program
from ovenbird.base.cancellation import Scope, current_scope, standing_aside
from ovenbird.base.errors import StateError
from ovenbird.base.fork import Hooks, Rank, around_fork
from ovenbird.base.signals import DeferredSignals
from ovenbird.runtime.job import Errand, Job
from ovenbird.runtime.scheduler import Scheduler
from ovenbird.runtime.sequence import Sequence
from ovenbird.runtime.step import Forward, step

_POLL_SECONDS = 0.01  # how soon a sleeper notices a signal, or pages that a save has let go


class Driver:
    """The scheduler, made safe for threads.

    One lock guards it, its jobs and their sequences. The lock is released while the program computes.
    """

    _background: threading.Thread | None  # runs steps for the jobs that have listeners
    _stepper: int | None  # the waiting thread that runs the steps

    def __init__(self, program: Program, forward: Forward, scheduler: Scheduler, release: Callable[[], None]) -> None:
        """`release` frees the program, and whatever else its jobs use, when the driver closes."""
        self.program = program
        self._forward = forward
        self._scheduler = scheduler
        self._cache = self._scheduler.cache
        self.limits = self._scheduler.limits
        self.new_sequence = self._cache.new_sequence
        self._release = release
        self._retired: deque[Sequence] = deque()
        self._closed = False
        self._reset_threading()
        _drivers[next(_numbers)] = self
        atexit.unregister(_close_all)  # registered last, it runs before the backend's own clean-up
        atexit.register(_close_all)

    def check_open(self) -> None:
        if self._closed:
            raise StateError("the engine is closed")

    def submit(self, *jobs: Job) -> None:
        """A job with a listener is run by a background thread, and the others by `wait`."""
        with DeferredSignals(), self._lock:
            self.check_open()
            if scope := current_scope():
                scope.add(*jobs)
            for job in jobs:
                self._scheduler.add(job)
                self._attend_to(job)

    def resume(self, job: Job) -> None:
        with DeferredSignals(), self._lock:
            job.paused = False
            self._attend_to(job)
            self._changed.notify_all()

    def wait(self, ready: Callable[[], object]) -> None:
        """Run steps, or sleep while another thread does, until `ready()`. That thread calls `ready` too."""
        this_thread = threading.get_ident()
        while True:
            with DeferredSignals() as signals, standing_aside(), self._lock:
                try:
                    while not signals.pending:
                        if ready():
                            return
                        longest_sleep = _POLL_SECONDS if signals.active else None
                        self._stepper = self._stepper or this_thread
                        if self._stepper != this_thread:
                            self._sleep(ready, longest_sleep)
                        elif self._program_in_use or self._borrowers:
                            self._changed.wait(longest_sleep)
                        elif not self._step():
                            self._changed.wait(_POLL_SECONDS)
                finally:
                    if self._stepper in (None, this_thread):
                        self._hand_over()

    def run(self, jobs: Collection[Job]) -> None:
        """Run jobs to their end, and raise the first error among them."""
        self.submit(*jobs)
        self.wait(lambda: all(job.done for job in jobs))
        if scope := current_scope():
            scope.check()
        if error := next((job.error for job in jobs if job.error), None):
            raise error

    def complete(self, jobs: Collection[Job]) -> None:
        """`run`, for jobs whose sequences serve nothing else."""
        try:
            self.run(jobs)
        finally:
            self._retired.extend([job.sequence for job in jobs])

    def retire(self, sequence: Sequence) -> None:
        """Close a sequence, and cancel its job, before the next step. Takes no lock, so a finalizer may call it."""
        self._retired.append(sequence)

    def clone(self, parent: Sequence, child: Sequence, tokens: list[int], *, pin: bool = False) -> None:
        """Make `child` hold `tokens`, on the pages of `parent`. Pinned, it keeps them until it is retired."""
        with DeferredSignals(), self._lock:
            child.clone_from(parent)
            child.assign(tokens)
            self._cache.classify(child)
            self._cache.touch(child)
            if pin:
                self._cache.pinned.add(child)

    def reuse_prefix(self, sequence: Sequence, most: int) -> None:
        """Pin a sequence, on the pages of the longest prefix that another has computed."""
        with self.exclusive(), self._lock:  # a step writes a recurrent state in place
            self._cache.pinned.add(sequence)
            self._cache.reuse_prefix(sequence, most)

    def allocate(self, sequence: Sequence, stop: int) -> bool:
        """Pin pages, taken from no job, for a cache that is to be imported up to `stop`."""
        with self.exclusive(), self._lock:
            self._tidy()
            self._cache.pinned.add(sequence)
            if sequence.needs_snapshots:
                sequence.set_branch_points([sequence.computed])
                sequence.snapshot()
            return self._cache.allocate(sequence, stop, stop, {job.sequence for job in self._scheduler.admitted()})

    def pin(self, sequence: Sequence) -> None:
        """Let the sequence keep its pages until it is unpinned or retired."""
        with DeferredSignals(), self._lock:
            self._cache.pinned.add(sequence)

    def unpin(self, sequence: Sequence, *, keep: bool) -> None:
        with DeferredSignals(), self._lock:
            self._cache.pinned.discard(sequence)
            if not keep:
                self._cache.evict(sequence)

    @contextmanager
    def exclusive(self) -> Iterator[Program]:
        """The program and its cache, between two steps."""
        with self._borrowed():
            self.check_open()
            yield self.program

    @contextmanager
    def errand(self) -> Iterator[None]:
        """Slow work on the caller's own thread, beside the steps. Closing and forking wait for its end."""
        with DeferredSignals():
            with self._lock:
                self.check_open()
                self._on_errands.add(threading.current_thread())
            try:
                yield
            finally:
                self._end_errand()

    def stats(self) -> dict[str, int]:
        with DeferredSignals(), self._lock:
            if not self._program_in_use:
                self._tidy()
            pools = self._cache.pools
            running = len(self._scheduler.admitted())
            in_use = self._cache.pages_in_use()
            return {
                "running": running,
                "queued": len(self._scheduler.jobs) - running,
                "used_pages": in_use,
                "cached_pages": sum(pool.used for pool in pools) - in_use,
                "total_pages": sum(pool.size for pool in pools),
                "cache_bytes": sum(pool.used * pool.group.page_bytes for pool in pools),
            }

    def close(self) -> None:
        """Wait for the step in progress, cancel every job and close the program."""
        for job in self._scheduler.jobs.copy():  # so that their errands end early
            job.cancel()
        with self._borrowed(after_errands=True), self._lock:
            background = self._background
            for job in self._scheduler.jobs:
                job.cancel()
            self._tidy()
            if not self._closed:
                self._closed = True
                self._release()
        if background:
            background.join()

    def _sleep(self, ready: Callable[[], object], seconds: float | None) -> None:
        alarm = threading.Condition(self._lock)
        self._sleepers[alarm] = ready
        alarm.wait(seconds)
        del self._sleepers[alarm]

    def _wake_the_ready(self) -> None:
        """Waking them all to look for themselves would cost a thread switch for every caller at every step."""
        for alarm, ready in self._sleepers.items():
            if ready():
                alarm.notify()

    def _hand_over(self) -> None:
        self._stepper = None
        if self._sleepers:
            next(iter(self._sleepers)).notify()

    def _step(self) -> bool:
        """Returns False if nothing could be done."""
        if self._tidy():
            return True
        before = len(self._scheduler.jobs)
        started = time.perf_counter()
        work = step(self._scheduler, self._forward, self._unlocked)
        self._start_errands()
        store = self._scheduler.store
        if store and (writing := store.keep(work, time.perf_counter() - started)):
            thread = threading.Thread(target=self._write_behind, args=[writing], name="ovenbird-errand", daemon=True)
            thread.start()
            self._on_errands.add(thread)
        news = [job for job, span in work if job.done or (job.streaming and span.outputs)]
        for job in news:
            if job.listener:
                job.listener()
        ended = len(self._scheduler.jobs) != before or any(job.done for job in news)
        if news or ended:
            self._wake_the_ready()
        return bool(work) or ended

    def _start_errands(self) -> None:
        for job in self._scheduler.jobs:
            if job.errand and job not in self._on_errands:
                threading.Thread(target=self._run_errand, args=[job], name="ovenbird-errand", daemon=True).start()
                self._on_errands.add(job)

    def _run_errand(self, job: Job) -> None:
        assert job.errand
        failure = None
        try:
            with Scope(abandoned=lambda: job.cancelled):
                job.errand()
        except BaseException as error:
            failure = error
        with self._lock:
            job.errand = None
            if failure and not job.done:
                job.error = failure
                job.cancel()
            self._on_errands.remove(job)
            self._changed.notify_all()

    def _write_behind(self, writing: Errand) -> None:
        try:
            writing()
        finally:
            self._end_errand()

    def _end_errand(self) -> None:
        with self._lock:
            self._on_errands.remove(threading.current_thread())
            self._changed.notify_all()

    def _unlocked(self, function: Callable[..., Any], *arguments: object) -> Any:
        self._program_in_use = True
        self._lock.release()
        try:
            return function(*arguments)
        finally:
            self._lock.acquire()
            self._program_in_use = False
            if self._borrowers:
                self._changed.notify_all()

    def _tidy(self) -> bool:
        """End the jobs that were cancelled and close the sequences that were retired. Returns whether a job ended."""
        retired = dict.fromkeys(self._retired.popleft() for _ in range(len(self._retired))) if self._retired else ()
        ended = [job for job in self._scheduler.jobs if job.cancelled or job.sequence in retired]
        for job in ended:
            job.cancel()
            self._scheduler.finish(job, job.error)
        for sequence in retired:
            self._cache.close(sequence)
        if ended:
            self._wake_the_ready()
            self._changed.notify_all()
        return bool(ended)

    def _attend_to(self, job: Job) -> None:
        if job.listener and not self._background:
            self._background = threading.Thread(target=self._serve_listeners, name="ovenbird", daemon=True)
            self._background.start()

    def _serve_listeners(self) -> None:
        def is_unneeded() -> bool:
            return not any(job.listener and not job.paused for job in self._scheduler.jobs)

        while True:
            self.wait(is_unneeded)
            with self._lock:
                if is_unneeded():
                    self._background = None
                    return

    @contextmanager
    def _borrowed(self, *, after_errands: bool = False) -> Iterator[None]:
        with DeferredSignals():
            with self._lock:
                self._take_program(after_errands)
            try:
                yield
            finally:
                with self._lock:
                    self._give_program_back()

    def _take_program(self, after_errands: bool) -> None:
        """An errand may borrow the program too, so both are waited for at once."""
        self._borrowers += 1
        self._changed.wait_for(lambda: not (self._program_in_use or (after_errands and self._on_errands)))
        self._borrowers -= 1
        self._program_in_use = True

    def _give_program_back(self) -> None:
        self._program_in_use = False
        self._changed.notify_all()

    def _reset_threading(self) -> None:
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._stepper = None
        self._sleepers: dict[threading.Condition, Callable[[], object]] = {}  # with what each waits for
        self._program_in_use = False
        self._borrowers = 0  # callers waiting to have the program to themselves, who go before the next step
        self._background = None
        self._on_errands: set[Job | threading.Thread] = set()


# A step may use a later driver, as it does a draft model's. So all are stopped in the order of their making.
_drivers: "weakref.WeakValueDictionary[int, Driver]" = weakref.WeakValueDictionary()
_numbers = count()
_forking: list[Driver] = []


def _close_all() -> None:
    """At exit no thread may still be in native code."""
    for driver in list(_drivers.values()):
        driver.close()


def _before_fork() -> None:
    for driver in list(_drivers.values()):
        driver._lock.acquire()
        driver._take_program(after_errands=True)
        _forking.append(driver)


def _after_fork_in_parent() -> None:
    while _forking:
        driver = _forking.pop()
        driver._give_program_back()
        driver._lock.release()


def _after_fork_in_child() -> None:
    """The threads that waited for the jobs in progress do not exist here."""
    while _forking:
        driver = _forking.pop()
        driver._reset_threading()
        for job in driver._scheduler.jobs:
            job.cancel()
            job.listener = None


around_fork(Rank.DRIVERS, Hooks(_before_fork, _after_fork_in_parent, _after_fork_in_child))
