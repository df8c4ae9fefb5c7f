"""The chat page's files, as routes."""

from collections.abc import Iterator
from importlib import resources
from importlib.resources.abc import Traversable
from pathlib import PurePath

import fastapi
from starlette.responses import Response

_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
    ".txt": "text/plain",
}
_HEADERS = {
    # With no Trusted Types policy allowed, the browser refuses to parse any string as HTML or script.
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def add_page(app: fastapi.FastAPI) -> None:
    """Each file gets a route of its own, so no request's path ever reaches the disk."""
    for path, file in _files(resources.files("ovenbird.server") / "page", "/page"):
        if media_type := _TYPES.get(PurePath(path).suffix):
            _add_file(app, "/" if path == "/page/index.html" else path, file.read_bytes(), media_type)


def _files(folder: Traversable, path: str) -> Iterator[tuple[str, Traversable]]:
    for entry in folder.iterdir():
        if entry.is_dir():
            yield from _files(entry, f"{path}/{entry.name}")
        else:
            yield f"{path}/{entry.name}", entry


def _add_file(app: fastapi.FastAPI, path: str, content: bytes, media_type: str) -> None:
    async def page_file(request: fastapi.Request) -> Response:
        return Response(content, headers=_HEADERS, media_type=media_type)

    app.add_route(path, page_file, include_in_schema=False)  # This answers HEAD too, as Ollama's clients expect of /.
