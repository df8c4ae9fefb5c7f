"""Dropping a connection, which an ASGI application cannot do. To the routes it looks like a hang-up."""

import asyncio

from uvicorn.protocols.http.h11_impl import H11Protocol

from ovenbird.server import limits

UNWINDING_SECONDS = 1  # of uvicorn's wait at a shutdown, for the dropped requests to end by themselves


class Connection(H11Protocol):
    """An HTTP connection that is dropped if its client stops reading, or if it outlasts the drain time."""

    _watch: asyncio.TimerHandle | None = None

    def pause_writing(self) -> None:
        super().pause_writing()
        self._expect_progress()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._stop_watching()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._stop_watching()

    def shutdown(self) -> None:
        super().shutdown()
        assert self.config.timeout_graceful_shutdown
        self.loop.call_later(self.config.timeout_graceful_shutdown - UNWINDING_SECONDS, self.transport.abort)

    def _expect_progress(self) -> None:
        unsent = self.transport.get_write_buffer_size()
        self._watch = self.loop.call_later(limits.READER_IDLE_SECONDS, self._drop_if_stalled, unsent)

    def _drop_if_stalled(self, unsent: int) -> None:
        if self.transport.get_write_buffer_size() < unsent:
            self._expect_progress()
        else:
            self.transport.abort()

    def _stop_watching(self) -> None:
        if self._watch:
            self._watch.cancel()
