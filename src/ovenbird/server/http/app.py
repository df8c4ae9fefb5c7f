"""The routes."""

from collections.abc import AsyncIterator, Iterator
from functools import partial
from importlib import resources
from importlib.resources.abc import Traversable
from pathlib import PurePath
from typing import Annotated, Any

import fastapi
from pydantic.json_schema import models_json_schema
from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException
from starlette.responses import Response

import ovenbird
from ovenbird.server.catalog import Catalog
from ovenbird.server.dialects import DIALECTS, FORM_ROUTES, JSON_ROUTES
from ovenbird.server.errors import ApiError
from ovenbird.server.http.blobs import add_blobs
from ovenbird.server.http.metrics import Metrics
from ovenbird.server.http.sockets import SOCKET_ROUTES, serve_realtime
from ovenbird.server.http.wire import dialect_for, error_response, json_response, respond
from ovenbird.server.request import Json, Request, parse_json
from ovenbird.server.workers import WORKERS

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
        "media-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}
_SCHEMA_PATH = "#/components/schemas/{model}"


def create_app(catalog: Catalog, metrics: Metrics) -> fastapi.FastAPI:
    """The bare routes: `guards.guard` makes them safe to listen on."""
    # FastAPI's documentation pages load their scripts from other hosts.
    app = _App(title="Ovenbird", version=ovenbird.__version__, docs_url=None, redoc_url=None)
    app.add_exception_handler(ApiError, _report)
    app.add_exception_handler(HTTPException, _report)
    for path, kind in JSON_ROUTES.items():
        _add_request(app, catalog, path, kind, "application/json", _read_json)
    for path, kind in FORM_ROUTES.items():
        _add_request(app, catalog, path, kind, "multipart/form-data", _read_form)
    for path in {path: None for dialect in DIALECTS for path in dialect.queries}:
        _add_query(app, catalog, path)

    for path in SOCKET_ROUTES:
        app.router.add_websocket_route(path, partial(serve_realtime, catalog=catalog))

    @app.get("/health")
    @app.get("/v1/health")
    async def health() -> Json:
        return {"status": "ok"}

    @app.get("/metrics")
    def show_metrics() -> Response:  # On a thread, since it takes the engines' locks.
        return metrics.response()

    add_blobs(app, catalog)
    add_page(app)
    return app


class _App(fastapi.FastAPI):
    """The application, with an OpenAPI description that covers its bodies."""

    def openapi(self) -> Json:
        """Bodies are parsed outside FastAPI, so it has to be told their schemas."""
        if self.openapi_schema:
            return self.openapi_schema
        kinds = dict.fromkeys([*JSON_ROUTES.values(), *FORM_ROUTES.values()])
        _, schemas = models_json_schema([(kind, "validation") for kind in kinds], ref_template=_SCHEMA_PATH)
        description = super().openapi()
        description.setdefault("components", {}).setdefault("schemas", {}).update(schemas["$defs"])
        return description


def _add_request(
    app: fastapi.FastAPI, catalog: Catalog, path: str, kind: type[Request], media_type: str, read: Any
) -> None:
    content = {media_type: {"schema": {"$ref": _SCHEMA_PATH.format(model=kind.__name__)}}}

    def parse(body: bytes | Json) -> Request:
        return kind.parse(parse_json(body) if isinstance(body, bytes) else body)

    described = {"requestBody": {"required": True, "content": content}}

    @app.api_route(path, methods=[kind.METHOD], name=kind.__name__, openapi_extra=described)
    async def endpoint(http: fastapi.Request, body: Annotated[Any, fastapi.Depends(read)]) -> Response:
        try:
            request = await WORKERS.run(parse, body)
            return await respond(request, catalog, dialect_for(http.scope))
        except Exception as error:
            return error_response(ApiError.of(error), http.scope)


def _add_query(app: fastapi.FastAPI, catalog: Catalog, path: str) -> None:
    model_in_path = {"name": "model", "in": "path", "required": True, "schema": {"type": "string"}}

    @app.get(path, openapi_extra={"parameters": [model_in_path]} if "{model" in path else None)
    async def query(http: fastapi.Request) -> Response:
        model = http.path_params.get("model") or http.query_params.get("model", "")
        try:
            return json_response(await dialect_for(http.scope).queries[path](catalog, model))
        except Exception as error:
            return error_response(ApiError.of(error), http.scope)


async def _read_json(request: fastapi.Request) -> bytes:
    """Whatever the Content-Type says: `curl -d` calls everything a form."""
    return await request.body()


async def _read_form(request: fastapi.Request) -> AsyncIterator[Json]:
    """The upload stays open until the answer has been sent."""
    async with request.form(max_files=1, max_fields=64) as form:
        yield {
            name.removesuffix("[]"): form.getlist(name) if name.endswith("[]") else _opened(value)
            for name, value in form.items()
        }


def _opened(value: UploadFile | str) -> object:
    return value.file if isinstance(value, UploadFile) else value


async def _report(request: fastapi.Request, error: Exception) -> Response:
    if not isinstance(error, HTTPException):
        return error_response(ApiError.of(error), request.scope)
    message = f"{request.method} {request.url.path:.100}: {error.detail}"
    response = error_response(ApiError(message, status=error.status_code), request.scope)
    response.headers.update(error.headers or {})
    return response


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
