"""Answers and errors as HTTP responses."""

import json
from contextlib import aclosing

from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from ovenbird.server.catalog import Catalog
from ovenbird.server.errors import ApiError
from ovenbird.server.openai.request import Answer, Json, Request

_RETRY = {"Retry-After": "1"}
_STATUS_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: _RETRY, 503: _RETRY}
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # nginx would hold the events back
]


def json_response(body: Json, status: int = 200) -> Response:
    return Response(_encode(body), status, _STATUS_HEADERS.get(status), "application/json")


def error_response(error: ApiError) -> Response:
    return json_response(error.body(), error.status)


async def respond(request: Request, catalog: Catalog) -> Response:
    """The status line waits for the first event, so that a bad streamed request still gets its 400."""
    answer = request.answer(catalog)
    first = await anext(answer)
    if request.streams:
        return _EventStream(first, answer)
    await answer.aclose()
    return Response(first["text"], media_type=request.plain_type) if request.plain_type else json_response(first)


def ends_response(message: Message) -> bool:
    return message["type"] == "http.response.body" and not message.get("more_body")


def server_sent_event(event: Json) -> bytes:
    name = f"event: {event['type']}\n".encode() if "type" in event else b""
    return b"%sdata: %s\n\n" % (name, _encode(event))


class _EventStream(Response):
    def __init__(self, first: Json, rest: Answer) -> None:
        super().__init__()
        self._first, self._rest = first, rest

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def write(body: bytes, *, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": body, "more_body": more})

        # Streams of typed events have a last event of their own.
        ending = b"" if "type" in self._first else b"data: [DONE]\n\n"
        async with aclosing(self._rest):
            await send({"type": "http.response.start", "status": 200, "headers": list(_STREAM_HEADERS)})
            await write(server_sent_event(self._first))
            try:
                async for event in self._rest:
                    await write(server_sent_event(event))
            except Exception as error:
                ending = server_sent_event(ApiError.of(error).body())
        await write(ending, more=False)


def _encode(body: Json) -> bytes:
    """ASCII only: some clients split a stream at every Unicode line separator."""
    return json.dumps(body, separators=(",", ":")).encode()
