"""How far a download, a conversion or other long work has come, for whoever asked to be told."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial

Listener = Callable[[str, int, int], None]

_listener: ContextVar[Listener | None] = ContextVar("progress", default=None)


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Call `listener(task, bytes done, bytes in all)`, from any thread, for the work started inside the block."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def reporter(task: str) -> Callable[[int, int], None]:
    """A function that takes the bytes done and the bytes in all."""
    listener = _listener.get()
    return partial(listener, task) if listener else lambda done, total: None
