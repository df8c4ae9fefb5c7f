"""The routes."""

from collections.abc import AsyncIterator
from importlib import resources
from pathlib import PurePath
from typing import Annotated, Any

import fastapi
from pydantic.json_schema import models_json_schema
from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException
from starlette.responses import Response

import ovenbird
from ovenbird.server.catalog import Catalog, Served
from ovenbird.server.errors import ApiError
from ovenbird.server.http.metrics import Metrics
from ovenbird.server.http.wire import error_response, respond
from ovenbird.server.openai import FORM_ENDPOINTS, JSON_ENDPOINTS
from ovenbird.server.openai.request import Json, Request, parse_json

_SCHEMA_PATH = "#/components/schemas/{model}"
_PAGE_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_PAGE_HEADERS = {
    # With no Trusted Types policy allowed, the browser refuses to parse any string as HTML or script.
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def create_app(catalog: Catalog, metrics: Metrics) -> fastapi.FastAPI:
    """The bare routes: `guards.guard` makes them safe to listen on."""
    # FastAPI's documentation pages load their scripts from other hosts.
    app = fastapi.FastAPI(title="Ovenbird", version=ovenbird.__version__, docs_url=None, redoc_url=None)
    app.add_exception_handler(ApiError, _report)
    app.add_exception_handler(HTTPException, _report)
    for path, kind in JSON_ENDPOINTS.items():
        _add_endpoint(app, catalog, path, kind, "application/json", _read_json)
    for path, kind in FORM_ENDPOINTS.items():
        _add_endpoint(app, catalog, path, kind, "multipart/form-data", _read_form)

    @app.get("/v1/models")
    async def list_models() -> Json:
        return {"object": "list", "data": [_describe(served, catalog) for served in catalog.served.values()]}

    @app.get("/v1/models/{model:path}")
    async def retrieve_model(model: str) -> Json:
        if model not in catalog.served:
            raise ApiError(f"{model!r:.100} is not served", status=404, param="model", code="model_not_found")
        return _describe(catalog.served[model], catalog)

    @app.get("/health")
    async def health() -> Json:
        return {"status": "ok"}

    @app.get("/metrics")
    async def show_metrics() -> Response:
        return metrics.response()

    for file in (resources.files("ovenbird.server") / "page").iterdir():
        _add_page_file(app, file.name, file.read_bytes())
    # Bodies are parsed outside FastAPI, so it has to be told their schemas.
    kinds = [*JSON_ENDPOINTS.values(), *FORM_ENDPOINTS.values()]
    _, schemas = models_json_schema([(kind, "validation") for kind in kinds], ref_template=_SCHEMA_PATH)
    app.openapi().setdefault("components", {}).setdefault("schemas", {}).update(schemas["$defs"])
    return app


def _add_endpoint(
    app: fastapi.FastAPI, catalog: Catalog, path: str, kind: type[Request], media_type: str, read: Any
) -> None:
    content = {media_type: {"schema": {"$ref": _SCHEMA_PATH.format(model=kind.__name__)}}}

    @app.post(path, name=kind.__name__, openapi_extra={"requestBody": {"required": True, "content": content}})
    async def endpoint(body: Annotated[Any, fastapi.Depends(read)]) -> Response:
        try:
            return await respond(kind.parse(body), catalog)
        except Exception as error:
            return error_response(ApiError.of(error))


async def _read_json(request: fastapi.Request) -> Any:
    """Whatever the Content-Type says: `curl -d` calls everything a form."""
    return parse_json(await request.body())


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
        return error_response(ApiError.of(error))
    response = error_response(
        ApiError(f"{request.method} {request.url.path:.100}: {error.detail}", status=error.status_code)
    )
    response.headers.update(error.headers or {})
    return response


def _describe(served: Served[Any], catalog: Catalog) -> Json:
    return {
        "id": served.name,
        "object": "model",
        "created": catalog.created,
        "owned_by": "ovenbird",
        "capabilities": list(served.jobs),
        "context_length": getattr(served.runner, "context_length", None),
    }


def _add_page_file(app: fastapi.FastAPI, name: str, content: bytes) -> None:
    @app.get("/" if name == "index.html" else f"/page/{name}", include_in_schema=False)
    async def page_file() -> Response:
        return Response(content, headers=_PAGE_HEADERS, media_type=_PAGE_TYPES.get(PurePath(name).suffix))
