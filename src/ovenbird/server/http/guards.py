"""What stands between the network and the routes."""

import asyncio
import secrets
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ovenbird.server import limits
from ovenbird.server.config import Access, is_loopback
from ovenbird.server.dialects import FORM_ROUTES
from ovenbird.server.errors import ApiError
from ovenbird.server.http.wire import ends_response, error_response


def guard(app: ASGIApp, access: Access) -> ASGIApp:
    """Wrap `app`, innermost first. CORS comes outside the refusals, so that an allowed page can read them."""
    app = _Admission(_Connection(app), access)
    if not access.allowed_origins:
        return app
    return CORSMiddleware(app, access.allowed_origins, ("GET", "POST"), ("*",), expose_headers=("Retry-After",))


class _Admission:
    """Refuses strangers, and work beyond `max_requests`, before a byte of the body is read."""

    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app = app
        self._access = access
        self._tickets: set[object] = set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":  # There are no WebSocket routes, so this turns those away.
            return None
        headers = Headers(scope=scope)
        is_work = scope["method"] == "POST"
        try:
            self._check_site(headers.get("host", ""), headers.get("origin"))
            if is_work or not _is_public(scope["path"]):
                self._check_key(headers)
            if is_work and len(self._tickets) >= self._access.max_requests:
                raise ApiError("the queue is full; try again shortly", status=429, code="rate_limit_exceeded")
        except ApiError as error:
            return await error_response(error, scope)(scope, receive, send)
        ticket = object()

        async def leaving_at_the_end(message: Message) -> None:
            if ends_response(message):  # Any later, and the client's next request could find its own place taken.
                self._tickets.discard(ticket)
            await send(message)

        if is_work:
            self._tickets.add(ticket)
        try:
            await self._app(scope, receive, leaving_at_the_end)
        finally:
            self._tickets.discard(ticket)

    def _check_site(self, host: str, origin: str | None) -> None:
        """Any web page can send to a loopback port, by its address or through a DNS name that points there."""
        access = self._access
        name = _host_name(host)
        checks_host = is_loopback(access.host) or access.allowed_hosts
        if checks_host and not is_loopback(name) and name not in access.allowed_hosts:
            raise ApiError("this Host header is not the server's name; --allow-host adds one", status=403)
        origins = (f"http://{host}", f"https://{host}", *access.allowed_origins)
        if origin is not None and origin not in origins and "*" not in origins:
            raise ApiError("pages of this Origin may not use the server; --allow-origin lets one in", status=403)

    def _check_key(self, headers: Headers) -> None:
        """OpenAI's and Ollama's clients send a bearer token, and Anthropic's has a header of its own."""
        key = self._access.api_key
        scheme, _, token = headers.get("authorization", "").partition(" ")
        offered = (token if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        if key is not None and not any(secrets.compare_digest(one.encode("latin-1"), key.encode()) for one in offered):
            message = "the API key is missing or wrong; send it as 'Authorization: Bearer KEY' or 'x-api-key: KEY'"
            raise ApiError(message, status=401, code="invalid_api_key")


class _Connection:
    """Bounds the body as the app reads it, and then cancels the app if the client hangs up."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        body = _Body(scope, receive)
        answered = False

        async def noting_the_end(message: Message) -> None:
            nonlocal answered
            answered = ends_response(message)
            await send(message)

        async def answer() -> None:
            try:
                await self._app(scope, body.receive, noting_the_end)
            finally:
                watching.cancel()

        async def watch() -> None:
            await body.read.wait()
            await receive()  # After the body, only a disconnection can come.
            if not answered:
                answering.cancel()

        async with asyncio.TaskGroup() as tasks:
            answering = tasks.create_task(answer())
            watching = tasks.create_task(watch())


class _Body:
    def __init__(self, scope: Scope, receive: Receive) -> None:
        self.read = asyncio.Event()
        self._receive = receive
        self._limit = limits.UPLOAD_BYTES if scope["path"] in FORM_ROUTES else limits.BODY_BYTES
        self._announced = int(Headers(scope=scope).get("content-length", 0))
        self._received = 0

    async def receive(self) -> Message:
        self._check(self._announced)
        try:
            async with asyncio.timeout(limits.BODY_IDLE_SECONDS):
                message = await self._receive()
        except TimeoutError:
            raise ApiError(f"nothing more of the body came for {limits.BODY_IDLE_SECONDS} s", status=408) from None
        if message["type"] == "http.disconnect":
            raise asyncio.CancelledError
        self._received += len(message.get("body", b""))
        self._check(self._received)
        if not message.get("more_body"):
            self.read.set()
        return message

    def _check(self, size: int) -> None:
        if size > self._limit:
            raise ApiError(f"the body is over the limit of {self._limit >> 20} MiB", status=413)


def _is_public(path: str) -> bool:
    """The page has to load before it can ask for the key, and health probes carry none."""
    return path in ("/", "/health", "/v1/health") or path.startswith("/page/")


def _host_name(header: str) -> str:
    try:
        return urlsplit(f"//{header}").hostname or ""
    except ValueError:
        return ""
