"""/api/blobs, to which Ollama's clients send the files that /api/create then makes a model of."""

import asyncio
from contextlib import ExitStack

import fastapi
from starlette.responses import Response

from ovenbird.loading.ollama import own_store, store
from ovenbird.server.catalog import Catalog
from ovenbird.server.errors import ApiError
from ovenbird.server.ollama.manage import as_api_errors, check_manages

BLOBS = "/api/blobs/"

_WRITTEN_AT_ONCE = 4 << 20


def add_blobs(app: fastapi.FastAPI, catalog: Catalog) -> None:
    def checked_digest(request: fastapi.Request) -> str:
        check_manages(catalog)
        digest = request.path_params["digest"].replace("sha256-", "sha256:", 1)
        if not store.DIGEST.fullmatch(digest):
            raise ApiError("a blob's name is sha256: and 64 hexadecimal digits")
        return digest

    def is_here(digest: str) -> bool:
        return store.blob_path(store.own_folder(), digest).exists()

    async def has_blob(request: fastapi.Request) -> Response:
        return Response(status_code=200 if is_here(checked_digest(request)) else 404)

    async def add_blob(request: fastapi.Request) -> Response:
        digest = checked_digest(request)
        if is_here(digest):
            return Response(status_code=200)
        with as_api_errors(), ExitStack() as upload:
            write = upload.enter_context(own_store.receiving(digest))
            pending = bytearray()
            async for piece in request.stream():
                pending += piece
                if len(pending) >= _WRITTEN_AT_ONCE:
                    await asyncio.to_thread(write, bytes(pending))
                    pending.clear()
            await asyncio.to_thread(write, bytes(pending))
            await asyncio.to_thread(upload.pop_all().close)  # which waits for the disk
        return Response(status_code=201)

    app.add_route(BLOBS + "{digest}", has_blob, ["HEAD"], include_in_schema=False)
    app.add_route(BLOBS + "{digest}", add_blob, ["POST"], include_in_schema=False)
