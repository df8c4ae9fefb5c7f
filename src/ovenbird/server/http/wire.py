"""Answers and errors as HTTP responses."""

import asyncio
import json
import time
from collections.abc import Iterator
from contextlib import aclosing
from typing import Any

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from ovenbird.base.cancellation import checkpoint
from ovenbird.server.catalog import Catalog
from ovenbird.server.dialect import Dialect
from ovenbird.server.dialects import dialect_of
from ovenbird.server.errors import ApiError
from ovenbird.server.request import Json, Request
from ovenbird.server.workers import WORKERS

KEEP_ALIVE_SECONDS = 5.0  # the longest silence in a stream
STATUS_WAIT_SECONDS = 15.0  # the longest that a stream's status line waits, such as for the model to load

_RETRY = {"Retry-After": "1"}
_STATUS_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: _RETRY, 503: _RETRY}
_STREAM_TYPES = {"sse": b"text/event-stream; charset=utf-8", "ndjson": b"application/x-ndjson"}
_STREAM_HEADERS = [(b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]  # or nginx would hold events back
# ASCII only: some clients split a stream at every Unicode line separator.
_dumps = json.JSONEncoder(separators=(",", ":")).encode


def dialect_for(scope: Scope) -> Dialect:
    return dialect_of(scope["path"], Headers(scope=scope))


def json_response(body: Json, status: int = 200) -> Response:
    return Response(_dumps(body), status, _STATUS_HEADERS.get(status), "application/json")


def error_response(error: ApiError, scope: Scope) -> Response:
    return json_response(dialect_for(scope).error_body(error), error.status)


async def respond(request: Request, catalog: Catalog, dialect: Dialect) -> Response:
    if request.streams:
        return _Stream(request, catalog, dialect)
    async with aclosing(request.answer(catalog)) as answer:
        body = await anext(answer)
    if request.plain_type:
        return Response(body["text"], media_type=request.plain_type)
    return Response(await WORKERS.run(_encode_in_pieces, body), media_type="application/json")


def ends_response(message: Message) -> bool:
    return message["type"] == "http.response.body" and not message.get("more_body")


def framed(event: Json, dialect: Dialect) -> bytes:
    if dialect.framing == "ndjson":
        return f"{_dumps(event)}\n".encode()
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {_dumps(event)}\n\n".encode()


class _Stream(Response):
    """A streamed answer. The status line waits for the first event, so that a bad request still gets its 400."""

    def __init__(self, request: Request, catalog: Catalog, dialect: Dialect) -> None:
        super().__init__()
        self._request = request
        self._catalog = catalog
        self._dialect = dialect
        self._started = False
        self._last_write = time.monotonic()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send = send
        dialect = self._dialect
        ending = b""
        keeping_alive = asyncio.create_task(self._keep_alive())
        try:
            async with aclosing(self._request.answer(self._catalog)) as answer:
                async for event in answer:
                    await self._write(framed(event, dialect) if event else b"")
                    # Streams of typed events have a last event of their own.
                    ending = b"data: [DONE]\n\n" if dialect.says_done and "type" not in event else b""
        except Exception as error:
            if not self._started:
                keeping_alive.cancel()
                await error_response(ApiError.of(error), scope)(scope, receive, send)
                return
            ending = framed(dialect.error_body(ApiError.of(error)), dialect)
        finally:
            keeping_alive.cancel()
        await send({"type": "http.response.body", "body": ending})

    async def _write(self, data: bytes) -> None:
        self._last_write = time.monotonic()
        if not self._started:
            self._started = True
            headers = [(b"content-type", _STREAM_TYPES[self._dialect.framing]), *_STREAM_HEADERS]
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        await self._send({"type": "http.response.body", "body": data, "more_body": True})
        # Sending seldom waits. Without a turn for the loop, a backlog would go on being written to a closed socket.
        await asyncio.sleep(0)

    async def _keep_alive(self) -> None:
        """Proxies and clients give up on a silent stream, and a long prompt can take minutes."""
        while True:
            await asyncio.sleep(KEEP_ALIVE_SECONDS / 5)
            silence = time.monotonic() - self._last_write
            if silence >= (KEEP_ALIVE_SECONDS if self._started else STATUS_WAIT_SECONDS):
                comment = b": keep-alive\n\n" if self._dialect.framing == "sse" else b""
                event = self._request.heartbeat()
                await self._write(comment + (framed(event, self._dialect) if event else b""))


def _encode_in_pieces(body: Json) -> bytes:
    """One call of the encoder holds the interpreter's lock throughout, which for a large body would stop the loop."""
    return "".join(_pieces(body, depth=2)).encode()


def _pieces(value: Any, depth: int) -> Iterator[str]:
    if depth and value and isinstance(value, dict):
        for index, (key, item) in enumerate(value.items()):
            yield f"{',' if index else '{'}{_dumps(key)}:"
            yield from _pieces(item, depth - 1)
        yield "}"
    elif depth and value and isinstance(value, list):
        step = max(1, len(value) // 256)
        for start in range(0, len(value), step):
            checkpoint()
            yield ("," if start else "[") + _dumps(value[start : start + step])[1:-1]
        yield "]"
    else:
        yield _dumps(value)
