"""The one way for a request to do blocking work: off the event loop, in turns, and no longer than it is wanted."""

import asyncio
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

from ovenbird.base.cancellation import Scope, Turns

_T = TypeVar("_T")

_AT_ONCE = 4  # Each thread that runs Python keeps the event loop waiting for the interpreter's lock.
_threads = ThreadPoolExecutor(1024, "ovenbird-request")


class Workers:
    """A queue of blocking calls, each on a thread and in a cancellation scope of its own.

    Only a few compute at once. One that waits for a model's steps is not among them, so a long call holds up no other.
    """

    def __init__(self) -> None:
        self._turns = Turns(_AT_ONCE)

    @contextmanager
    def running(self, call: Callable[..., _T], *arguments: Any) -> Iterator[Future[_T]]:
        """Start a call. Leaving the block cancels it, and every job that it has begun."""
        scope = Scope(self._turns)

        def work() -> _T:
            with scope:
                scope.take_turn()
                return call(*arguments)

        try:
            yield _threads.submit(work)
        finally:
            scope.cancel()

    async def run(self, call: Callable[..., _T], *arguments: Any) -> _T:
        with self.running(call, *arguments) as future:
            return await asyncio.wrap_future(future)


# For work that needs no model, such as parsing a body. Each model has its own, where it holds up no other's requests.
WORKERS = Workers()
