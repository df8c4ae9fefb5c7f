"""The three ways to follow a reply as it is written: an iterator, an async iterator and a future."""

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from ovenbird.generation.generation import Generation
from ovenbird.results import Chunk, Reply
from ovenbird.runtime.driver import Runner

if TYPE_CHECKING:
    import asyncio
    from concurrent.futures import Future


class _Follower:
    """Closing or dropping a follower cancels its reply. `session` is only kept alive, since its end would too."""

    def __init__(self, runner: Runner, job: Generation, session: object) -> None:
        self._runner, self._job, self._session = runner, job, session
        self._closed = False

    def close(self) -> None:
        self._closed = self._job.cancelled = True

    __del__ = close

    def _has_news(self) -> bool:
        return bool(self._job.chunks) or self._job.done or self._closed

    def _take(self, end: type[Exception]) -> Chunk:
        job, was_closed = self._job, self._closed
        if job.chunks and not was_closed:
            return job.chunks.popleft()
        self.close()
        raise job.error if job.error and not was_closed else end


class Stream(_Follower):
    def __iter__(self) -> "Stream":
        return self

    def __next__(self) -> Chunk:
        try:
            if not self._has_news():
                self._runner.wait(self._has_news)
        except BaseException:
            self.close()
            raise
        return self._take(StopIteration)


class AsyncStream(_Follower):
    def __init__(self, runner: Runner, job: Generation, session: object) -> None:
        super().__init__(runner, job, session)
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
                if not self._has_news():  # some may have come just before the line above
                    await news
        except BaseException:
            self.close()
            raise
        return self._take(StopAsyncIteration)

    async def aclose(self) -> None:
        self.close()


def _wake(waiting: "list[asyncio.Future[None]]") -> None:
    while waiting:
        news = waiting.pop()
        with suppress(RuntimeError):  # its loop has closed
            news.get_loop().call_soon_threadsafe(_resolve, news)


def _resolve(news: "asyncio.Future[None]") -> None:
    if not news.done():  # its task may have been cancelled
        news.set_result(None)


def follow_in_background(
    runner: Runner, job: Generation, session: object, callback: Callable[[Chunk], object] | None
) -> "Future[Reply]":
    """Once there is news, a thread of the reply's own takes over, so the caller's code can hold up nobody else."""
    from concurrent.futures import Future

    future: Future[Reply] = Future()
    stream = Stream(runner, job, session)

    def deliver() -> None:
        try:
            for chunk in stream:
                if callback:
                    callback(chunk)
        except BaseException as error:
            stream.close()
            runner.wait(lambda: job.done)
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
    future.add_done_callback(lambda _: setattr(job, "cancelled", True))
    return future
