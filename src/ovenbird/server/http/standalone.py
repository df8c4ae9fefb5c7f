"""Serving from this process, on uvicorn."""

import ctypes
import errno
import platform
import signal
import socket
import sys
from collections.abc import Callable
from dataclasses import replace

import uvicorn
from starlette.types import ASGIApp

from ovenbird.base.errors import OptionError
from ovenbird.server import limits
from ovenbird.server.catalog import Catalog
from ovenbird.server.config import Access, Models
from ovenbird.server.http.app import create_app
from ovenbird.server.http.connection import Connection, DrainingServer
from ovenbird.server.http.guards import guard
from ovenbird.server.http.metrics import Metrics
from ovenbird.server.http.sockets import SOCKET_ROUTES

_M_ARENA_MAX = -8  # from glibc's malloc.h


def serve(models: Models, access: Access, on_ready: Callable[[str], None]) -> None:
    """Serve until SIGTERM or Ctrl-C, and then until the open requests have ended. `on_ready` gets the URL."""
    _share_one_heap()
    with bind(access) as listener, Catalog(models) as catalog:
        server = build_server(catalog, access)
        # Once it has drained, uvicorn raises the signal again. By then all is done, and the exit should be clean.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, server.handle_exit)
        listener.listen()
        on_ready(replace(access, port=listener.getsockname()[1]).url)
        server.run([listener])


def _share_one_heap() -> None:
    """By default glibc gives threads heaps of their own. What is freed in one then stays there, outside the budget."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


def bind(access: Access) -> socket.socket:
    """Take the port before the models load, so that a taken one is reported at once."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(access.host, access.port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, sys.platform != "win32")
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", error)
        if getattr(error, "errno", None) == errno.EADDRINUSE:  # Windows's own words for it are obscure
            cause = "the address is already in use"
        raise OptionError(f"cannot listen on {access.url}: {cause}; choose another --host or --port") from error
    return listener


def build_server(catalog: Catalog, access: Access) -> uvicorn.Server:
    metrics = Metrics(catalog)
    routes = create_app(catalog, metrics)
    app: ASGIApp = metrics.counting(
        guard(routes, access, takes_blobs=catalog.models.manage, socket_routes=SOCKET_ROUTES)
    )
    config = uvicorn.Config(
        app,
        interface="asgi3",
        http=Connection,
        ws="websockets-sansio",
        ws_max_size=limits.SOCKET_MESSAGE_BYTES,
        ws_per_message_deflate=False,
        ws_ping_timeout=None,  # A client that is being made to wait cannot answer, and an idle session ends anyway.
        lifespan="off",
        log_config=None,
        access_log=False,
        timeout_keep_alive=75,  # Longer than clients keep a connection, so that it never closes under a request.
    )
    return DrainingServer(config, access.drain_seconds)
