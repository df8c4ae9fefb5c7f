"""The one order in which locks are taken before a fork.

A child has only the thread that forked, so no other may be halfway through shared state at that moment. Python runs
fork hooks in the reverse order of their registration, which depends on what was imported when. With one hook for each
lock, a fork could hold the compiler's lock and wait for a step that needs it.
"""

import os
import threading
from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple


class Rank(IntEnum):
    """The order of locks. A thread that holds one may wait for those after it, and never for those before."""

    DRIVERS = 1
    COMPILER = 2


class Hooks(NamedTuple):
    """What to call before a fork, and after it in each of the two processes."""

    before: Callable[[], object]
    in_parent: Callable[[], object]
    in_child: Callable[[], object]


_hooks: dict[Rank, Hooks] = {}
_held: list[Hooks] = []
_forking = threading.Lock()


def around_fork(rank: Rank, hooks: Hooks) -> None:
    _hooks[rank] = hooks


def _before() -> None:
    _forking.acquire()
    for rank in Rank:  # waiting for an earlier one gives a later one time to register
        if hooks := _hooks.get(rank):
            hooks.before()
            _held.append(hooks)


def _in_parent() -> None:
    while _held:
        _held.pop().in_parent()
    _forking.release()


def _in_child() -> None:
    while _held:
        _held.pop().in_child()
    _forking.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before, after_in_parent=_in_parent, after_in_child=_in_child)
