"""Cancellation scopes, and taking turns: how blocking work for one caller stops when asked and holds up no other.

A thread enters a `Scope`, and what it calls needs no argument for that. The driver adds each job that the thread
submits to the scope, a long loop calls `checkpoint`, and whatever waits does so `standing_aside`.
"""

import itertools
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from queue import Empty, SimpleQueue
from typing import Protocol, Self

from ovenbird.base.errors import StateError

_TURN_SECONDS = 0.05
_POLL_SECONDS = 0.1  # how soon a thread that waits for a turn notices that it is cancelled


class CancelledError(StateError):
    """The error that unwinds the work of a cancelled scope."""


class Cancellable(Protocol):
    """Work that any thread may end, such as a job."""

    def cancel(self) -> None: ...


class Scope:
    """A cancellation scope: all that one thread does, or starts, for one caller.

    With `turns`, the thread computes only while it has one of them, and gives it up whenever it waits.
    `abandoned` says whether the caller has left, for one that will not call `cancel`.
    """

    def __init__(self, turns: "Turns | None" = None, abandoned: Callable[[], bool] = lambda: False) -> None:
        self._turns = turns
        self._abandoned = abandoned
        self._cancelled = False
        self._turn_ends = 0.0
        self._lock = threading.Lock()
        self._members: weakref.WeakSet[Cancellable] = weakref.WeakSet()

    def __enter__(self) -> Self:
        _thread.scope = self
        return self

    def __exit__(self, *_: object) -> None:
        _thread.scope = None
        self.give_up_turn()

    def cancel(self) -> None:
        """End its work, even what has outlasted the block. Any thread may call this."""
        with self._lock:
            self._cancelled = True
            for member in self._members:
                member.cancel()

    def add(self, *members: Cancellable) -> None:
        """Raises if it is too late for them to start."""
        with self._lock:
            self.check()
            self._members.update(members)

    def check(self) -> None:
        if self._cancelled or self._abandoned():
            raise CancelledError("the work was cancelled")

    def take_turn(self) -> None:
        """Unless its turn has only just begun, the thread goes behind those that are waiting."""
        self.check()
        if self._turns and time.monotonic() >= self._turn_ends:
            self._turns.leave()
            self._turns.enter(self)
            self._turn_ends = time.monotonic() + _TURN_SECONDS

    def give_up_turn(self) -> None:
        self._turn_ends = 0.0
        if self._turns:
            self._turns.leave()


class Turns:
    """A semaphore that serves threads in order of arrival.

    It has no lock, so neither a signal handler nor the child of a fork can find it held.
    """

    def __init__(self, at_once: int) -> None:
        self._at_once = at_once
        self._line: dict[tuple[int, int], SimpleQueue[None]] = {}  # how to wake each thread; the first have a turn

    @contextmanager
    def taken(self) -> Iterator[None]:
        try:
            if not self._join():
                with standing_aside() as scope:
                    self.enter(scope)
                checkpoint()
            yield
        finally:
            self.leave()

    def enter(self, scope: Scope | None) -> None:
        while not self._join():
            with suppress(Empty):
                self._line[_this_thread()].get(timeout=_POLL_SECONDS)
            if scope:
                scope.check()

    def leave(self) -> None:
        before = self._served()
        if self._line.pop(_this_thread(), None):
            for thread, alarm in self._served().items():
                if thread not in before:
                    alarm.put(None)

    def _join(self) -> bool:
        """Get in line, or stay there. Returns whether this thread has a turn."""
        self._line.setdefault(_this_thread(), SimpleQueue())
        return _this_thread() in self._served()

    def _served(self) -> dict[tuple[int, int], SimpleQueue[None]]:
        process = os.getpid()  # after a fork, the parent's threads are gone
        line = (entry for entry in self._line.copy().items() if entry[0][0] == process)
        return dict(itertools.islice(line, self._at_once))


class _ThreadState(threading.local):
    scope: Scope | None = None


_thread = _ThreadState()


def current_scope() -> Scope | None:
    return _thread.scope


def checkpoint() -> None:
    """Raise if this thread's work is cancelled, and let others have their turn. Outside a scope it does nothing.

    The caller must hold no lock that other callers want, unless that is one of some `Turns`.
    """
    if scope := _thread.scope:
        scope.take_turn()


@contextmanager
def standing_aside() -> Iterator[Scope | None]:
    """Leave this thread's scope for a while, to wait or to work for others. The next `checkpoint` takes a new turn."""
    if scope := _thread.scope:
        scope.give_up_turn()
    _thread.scope = None
    try:
        yield scope
    finally:
        _thread.scope = scope


def _this_thread() -> tuple[int, int]:
    return os.getpid(), threading.get_ident()
