"""/v1/models"""

from typing import Any

from ovenbird.server.catalog import Catalog
from ovenbird.server.request import Json
from ovenbird.server.served import Served


async def list_models(catalog: Catalog, name: str) -> Json:
    return {"object": "list", "data": [_describe(served, catalog) for served in await catalog.listing()]}


async def retrieve_model(catalog: Catalog, name: str) -> Json:
    return _describe(await catalog.named(name), catalog)


def _describe(served: Served[Any], catalog: Catalog) -> Json:
    return {
        "id": served.name,
        "object": "model",
        "created": catalog.created,
        "owned_by": "ovenbird",
        "capabilities": [*served.jobs, *served.abilities],
        "context_length": served.card.context_length,
        "loaded": served.is_loaded,
    }
