"""Dropping a connection, which an ASGI application cannot do. To the routes it looks like a hang-up."""

import asyncio
import socket

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from ovenbird.server import limits

_STOPPING_SECONDS = 2  # at the end of the drain time, for dropped requests to end and the process to exit


class Connection(H11Protocol):
    """An HTTP connection that is dropped if its client stops reading."""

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


class DrainingServer(uvicorn.Server):
    """A server that drops the connections which are left as its drain time runs out."""

    def __init__(self, config: uvicorn.Config, drain_seconds: float) -> None:
        super().__init__(config)
        self._patience = max(drain_seconds - _STOPPING_SECONDS, drain_seconds / 2)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().call_later(self._patience, self._drop_all)
        await super().shutdown(sockets)

    def _drop_all(self) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()
