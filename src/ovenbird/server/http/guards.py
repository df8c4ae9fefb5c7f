"""What stands between the network and the routes."""

import asyncio
import re
import secrets
from collections.abc import Sequence
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ovenbird.server import limits
from ovenbird.server.config import Access, is_loopback
from ovenbird.server.dialects import FORM_ROUTES
from ovenbird.server.errors import ApiError
from ovenbird.server.http.blobs import BLOBS
from ovenbird.server.http.sockets import KEY_PROTOCOL
from ovenbird.server.http.wire import ends_response, error_response

_RATE_LIMITED = "rate_limit_exceeded"
# Pages that this machine serves, and desktop applications. Ollama lets in file:// too, but any saved page has that.
_LOCAL_ORIGIN = re.compile(
    r"https?://(localhost|127\.0\.0\.1|0\.0\.0\.0|\[::1\])(:\d{1,5})?|(app|tauri|vscode-webview|vscode-file)://[\w.-]*",
    re.ASCII,
)


def guard(app: ASGIApp, access: Access, *, takes_blobs: bool = False, socket_routes: tuple[str, ...] = ()) -> ASGIApp:
    """Wrap `app`, innermost first. CORS comes outside the refusals, so that an allowed page can read them.

    Only an app that `takes_blobs` writes a model's file to the disk as it arrives, and may be sent one.
    """
    guarded = _Admission(_Connection(app, takes_blobs), access, socket_routes)
    methods = ("GET", "HEAD", "POST", "DELETE")
    with_cors = CORSMiddleware(guarded, (), methods, ("*",), allow_origin_regex=".*", expose_headers=("Retry-After",))

    async def choose(scope: Scope, receive: Receive, send: Send) -> None:
        origin = Headers(scope=scope).get("origin") if scope["type"] == "http" else None
        await (with_cors if origin and _is_allowed(origin, access) else guarded)(scope, receive, send)

    return choose


class _Admission:
    """The guard that refuses strangers, and work beyond `max_requests`, before a byte of the body is read."""

    def __init__(self, app: ASGIApp, access: Access, socket_routes: tuple[str, ...]) -> None:
        self._app = app
        self._socket_routes = socket_routes
        self._access = access
        self._tickets: set[object] = set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_socket = scope["type"] == "websocket"
        if scope["type"] != "http" and not is_socket:
            return None
        headers = Headers(scope=scope)
        is_work = is_socket or scope["method"] in ("POST", "DELETE")
        try:
            self._check_host(headers.get("host", ""))
            self._check_site(headers, scope["path"])
            if is_work or not _is_public(scope["path"]):
                self._check_key(headers, scope.get("subprotocols", ()))
            if is_socket and scope["path"] not in self._socket_routes:
                raise ApiError("there is no WebSocket route here", status=404)
            if is_work and len(self._tickets) >= self._access.max_requests:
                raise ApiError("the queue is full; try again shortly", status=429, code=_RATE_LIMITED)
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

    def _check_host(self, host: str) -> None:
        """Any web page can send to a loopback port, by its address or through a DNS name that points there."""
        access = self._access
        name = _host_name(host)
        checks_host = is_loopback(access.host) or access.allowed_hosts
        if checks_host and not is_loopback(name) and name not in access.allowed_hosts:
            raise ApiError("this Host header is not the server's name; --allow-host adds one", status=403)

    def _check_site(self, headers: Headers, path: str) -> None:
        host = headers.get("host", "")
        origin = headers.get("origin")
        if origin is None:
            is_welcome = "*" in self._access.allowed_origins or not _is_from_another_site(headers, path)
        else:
            is_welcome = origin in (f"http://{host}", f"https://{host}") or _is_allowed(origin, self._access)
        if not is_welcome:
            raise ApiError("pages of this Origin may not use the server; --allow-origin lets one in", status=403)

    def _check_key(self, headers: Headers, subprotocols: Sequence[str]) -> None:
        """OpenAI's and Ollama's clients send a bearer token, and Anthropic's has a header of its own."""
        key = self._access.api_key
        scheme, _, token = headers.get("authorization", "").partition(" ")
        offered = [token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
        offered += [each.removeprefix(KEY_PROTOCOL) for each in subprotocols if each.startswith(KEY_PROTOCOL)]
        if key is not None and not any(secrets.compare_digest(one.encode("latin-1"), key.encode()) for one in offered):
            message = "the API key is missing or wrong; send it as 'Authorization: Bearer KEY' or 'x-api-key: KEY'"
            raise ApiError(message, status=401, code="invalid_api_key")


class _Connection:
    """The guard that bounds the body as the app reads it, and then cancels the app if the client hangs up."""

    def __init__(self, app: ASGIApp, takes_blobs: bool) -> None:
        self._app = app
        self._takes_blobs = takes_blobs
        self._bodies: set[_Body] = set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "websocket":  # Its route watches it.
            await self._app(scope, receive, send)
            return
        body = _Body(scope, receive, self._bodies, is_blob=self._takes_blobs and scope["path"].startswith(BLOBS))
        answered = False

        async def noting_the_end(message: Message) -> None:
            nonlocal answered
            answered = ends_response(message)
            await send(message)

        async def answer() -> None:
            try:
                await self._app(scope, body.receive, noting_the_end)
            finally:
                self._bodies.discard(body)
                watching.cancel()

        async def watch() -> None:
            await body.read.wait()
            while (await receive())["type"] != "http.disconnect":
                pass
            if not answered:
                answering.cancel()

        async with asyncio.TaskGroup() as tasks:
            answering = tasks.create_task(answer())
            watching = tasks.create_task(watch())


class _Body:
    """A request's body as it arrives. One that is kept in memory joins the others `in_memory`, which share a limit."""

    def __init__(self, scope: Scope, receive: Receive, in_memory: set["_Body"], *, is_blob: bool) -> None:
        self.read = asyncio.Event()
        self._receive = receive
        self._in_memory = in_memory
        self._is_upload = is_blob or scope["path"] in FORM_ROUTES
        self._limit = limits.BLOB_BYTES if is_blob else limits.UPLOAD_BYTES if self._is_upload else limits.BODY_BYTES
        self._announced = int(Headers(scope=scope).get("content-length", 0))
        self._received = 0
        if scope["method"] in ("GET", "HEAD"):  # No route would read it, so the watch for a hang-up starts at once.
            self.read.set()

    async def receive(self) -> Message:
        if self.read.is_set():
            return {"type": "http.request"}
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
        if not self._is_upload:
            self._in_memory.add(self)
            if sum(body._received for body in self._in_memory) > limits.ALL_BODIES_BYTES:
                raise ApiError("other large requests are waiting; try again shortly", status=429, code=_RATE_LIMITED)
        if not message.get("more_body"):
            self.read.set()
        return message

    def _check(self, size: int) -> None:
        if size > self._limit:
            raise ApiError(f"the body is over the limit of {self._limit >> 20} MiB", status=413)


def _is_allowed(origin: str, access: Access) -> bool:
    return bool({origin, "*"} & set(access.allowed_origins) or _LOCAL_ORIGIN.fullmatch(origin))


def _is_from_another_site(headers: Headers, path: str) -> bool:
    """For a request with no Origin, which is how a browser fetches an `img`, a `script`, a frame or a link."""
    if headers.get("sec-fetch-mode") == "cors":  # A page's would have an Origin, so this is a desktop application's.
        return False
    is_link_to_page = path == "/" and headers.get("sec-fetch-dest") == "document"
    return headers.get("sec-fetch-site", "none") not in ("none", "same-origin") and not is_link_to_page


def _is_public(path: str) -> bool:
    """The page has to load before it can ask for the key, and health probes carry none."""
    return path in ("/", "/health", "/v1/health") or path.startswith("/page/")


def _host_name(header: str) -> str:
    try:
        return urlsplit(f"//{header}").hostname or ""
    except ValueError:
        return ""
