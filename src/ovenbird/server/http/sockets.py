"""The WebSocket route. It moves a session's events, and bounds what a client can make it hold."""

import asyncio
import json
from contextlib import suppress
from typing import Any

from starlette.websockets import WebSocket, WebSocketDisconnect

from ovenbird.server import limits
from ovenbird.server.catalog import Catalog
from ovenbird.server.errors import ApiError
from ovenbird.server.openai.realtime import RealtimeSession
from ovenbird.server.request import Json, parse_json
from ovenbird.server.workers import WORKERS

SOCKET_ROUTES = ("/v1/realtime", "/realtime")
KEY_PROTOCOL = "openai-insecure-api-key."  # a browser can set no header, so it sends its key as a subprotocol

_PROTOCOL = "realtime"
_BETA_PROTOCOL = "openai-beta.realtime-v1"
_FAILED = 1011  # RFC 6455's code
_MAX_WAITING_BYTES = 4 << 20
_LEAST_BYTES = 1000  # that a message counts for


class _Inbox:
    """A client's messages that wait for the session. While it is full, the client has to wait too."""

    def __init__(self) -> None:
        self._messages: list[bytes] = []
        self._bytes = 0
        self._changed = asyncio.Condition()

    async def fill(self, socket: WebSocket) -> None:
        """Returns when the client has left."""
        while (message := await socket.receive())["type"] == "websocket.receive":
            data = message.get("bytes") or (message.get("text") or "").encode()
            async with self._changed:
                self._messages.append(data)
                self._bytes += max(len(data), _LEAST_BYTES)
                self._changed.notify()
                await self._changed.wait_for(lambda: self._bytes < _MAX_WAITING_BYTES)

    async def take_all(self) -> list[bytes]:
        try:
            async with asyncio.timeout(limits.SOCKET_IDLE_SECONDS), self._changed:
                await self._changed.wait_for(lambda: self._messages)
                messages, self._messages = self._messages, []
                self._bytes = 0
                self._changed.notify()
        except TimeoutError:
            raise ApiError(f"nothing came for {limits.SOCKET_IDLE_SECONDS} s", code="session_expired") from None
        return messages


async def serve_realtime(socket: WebSocket, catalog: Catalog) -> None:
    protocols = socket.scope["subprotocols"]
    await socket.accept(_PROTOCOL if _PROTOCOL in protocols else None)

    async def send(event: Json) -> None:
        try:
            async with asyncio.timeout(limits.READER_IDLE_SECONDS):
                await socket.send_text(json.dumps(event))
        except TimeoutError:
            raise WebSocketDisconnect from None

    is_beta = _BETA_PROTOCOL in protocols or "realtime" in socket.headers.get("openai-beta", "")
    session = RealtimeSession(catalog, socket.query_params.get("model", ""), send, beta=is_beta)
    inbox = _Inbox()

    async def answer() -> None:
        with suppress(WebSocketDisconnect):
            try:
                await session.greet()
                while True:
                    await session.handle(await WORKERS.run(_parsed, await inbox.take_all()))
            except WebSocketDisconnect:
                raise
            except Exception as error:
                await session.report(error)
                await socket.close(_FAILED)
            finally:
                await session.close()

    async with asyncio.TaskGroup() as tasks:
        both = [tasks.create_task(answer()), tasks.create_task(inbox.fill(socket))]
        await asyncio.wait(both, return_when=asyncio.FIRST_COMPLETED)
        for task in both:
            task.cancel()


def _parsed(messages: list[bytes]) -> list[Any]:
    """A message that is no JSON gives its error in its place."""
    events = []
    for message in messages:
        try:
            events.append(parse_json(message))
        except ApiError as error:
            events.append(error)
    return events
