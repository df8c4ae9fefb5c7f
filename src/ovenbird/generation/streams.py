"""The ways to follow a reply as it is written: an iterator, an async iterator and a future."""

import threading
import weakref
from collections.abc import Callable, Generator
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from ovenbird.generation.generation import Generation
from ovenbird.results import Chunk, Reply
from ovenbird.runtime.driver import Driver

if TYPE_CHECKING:
    import asyncio
    from concurrent.futures import Future


class _Follower:
    """The reader of a reply's chunks.

    Closing or dropping it cancels the reply. `session` is only kept alive, since its end would too.
    """

    def __init__(self, driver: Driver, job: Generation, session: object) -> None:
        self._driver = driver
        self._job = job
        self._session = session
        self._closed = False
        job.owner = weakref.ref(self)

    def close(self) -> None:
        self._job.cancel()
        self._closed = True

    def _has_news(self) -> bool:
        return bool(self._job.chunks) or self._job.done or self._closed

    def _take(self, end: type[Exception]) -> Chunk:
        job = self._job
        was_closed = self._closed
        if job.chunks and not was_closed:
            return job.chunks.popleft()
        self.close()
        raise job.error if job.error and not was_closed else end


class Stream(_Follower):
    """An iterator over a reply's chunks. Closing or dropping it cancels the reply."""

    def __iter__(self) -> "Stream":
        return self

    def __next__(self) -> Chunk:
        try:
            while not self._has_news():
                if self._job.paused:
                    self._driver.resume(self._job)
                self._driver.wait(lambda: self._has_news() or self._job.paused)
        except BaseException:
            self.close()
            raise
        return self._take(StopIteration)


class AsyncStream(_Follower):
    """An async iterator over a reply's chunks. Closing or dropping it cancels the reply."""

    def __init__(self, driver: Driver, job: Generation, session: object) -> None:
        super().__init__(driver, job, session)
        self._waiting: list[asyncio.Future[None]] = []
        waiting = self._waiting  # the job must not keep its follower alive
        job.listener = lambda: _wake(waiting)

    def __aiter__(self) -> "AsyncStream":
        return self

    async def __anext__(self) -> Chunk:
        import asyncio

        try:
            while not self._has_news():
                self._waiting.append(news := asyncio.get_running_loop().create_future())
                if self._job.paused:
                    self._driver.resume(self._job)
                if not self._has_news():  # some may have come before the future was in the list
                    await news
        except BaseException:
            self.close()
            raise
        return self._take(StopAsyncIteration)

    async def aclose(self) -> None:
        self.close()


class StartingStream:
    """An async iterator over a reply that starts, on a thread, when it is first awaited or read.

    Rendering a prompt or compiling a grammar is too slow for an event loop. Closing or dropping it cancels the reply.
    """

    def __init__(self, start: Callable[[], AsyncStream]) -> None:
        self._start = start
        self._stream: AsyncStream | None = None
        self._closed = False

    def __await__(self) -> Generator[Any, None, "StartingStream"]:
        return self._started().__await__()

    def __aiter__(self) -> "StartingStream":
        return self

    async def __anext__(self) -> Chunk:
        await self._started()
        if self._stream is None:
            raise StopAsyncIteration
        return await anext(self._stream)

    async def aclose(self) -> None:
        self._closed = True
        if self._stream:
            self._stream.close()

    async def _started(self) -> "StartingStream":
        import asyncio

        if self._stream or self._closed:
            return self
        starting = asyncio.ensure_future(asyncio.to_thread(self._start))
        try:
            self._stream = await asyncio.shield(starting)
        except BaseException:
            self._closed = True
            with suppress(Exception):  # a thread cannot be stopped, and must not leave a reply running
                (await starting).close()
            raise
        if self._closed:
            self._stream.close()
        return self


def _wake(waiting: "list[asyncio.Future[None]]") -> None:
    while waiting:
        news = waiting.pop()
        with suppress(RuntimeError):  # its loop has closed
            news.get_loop().call_soon_threadsafe(_resolve, news)


def _resolve(news: "asyncio.Future[None]") -> None:
    if not news.done():  # its task may have been cancelled
        news.set_result(None)


def follow_in_background(
    driver: Driver, job: Generation, session: object, callback: Callable[[Chunk], object] | None
) -> "Future[Reply]":
    """Once there is news, a thread of the reply's own takes over, so the caller's code can hold up nobody else."""
    from concurrent.futures import Future

    future: Future[Reply] = Future()
    stream = Stream(driver, job, session)

    def deliver() -> None:
        try:
            for chunk in stream:
                if callback:
                    callback(chunk)
        except BaseException as error:
            stream.close()
            driver.wait(lambda: job.done)
            if future.set_running_or_notify_cancel():
                future.set_exception(error)
        else:
            if future.set_running_or_notify_cancel():
                assert job.reply
                future.set_result(job.reply)

    def take_over() -> None:
        with suppress(RuntimeError):  # the interpreter is exiting
            threading.Thread(target=deliver, name="ovenbird-reply", daemon=True).start()
            job.listener = None

    job.listener = take_over
    future.add_done_callback(lambda _: job.cancel())
    return future
