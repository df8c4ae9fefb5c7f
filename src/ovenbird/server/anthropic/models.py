"""/v1/models, for a client that sends the header anthropic-version."""

from datetime import UTC, datetime
from typing import Any

from ovenbird.server.catalog import Catalog
from ovenbird.server.request import Json
from ovenbird.server.served import Served


async def list_models(catalog: Catalog, name: str) -> Json:
    models = [_describe(served) for served in await catalog.listing() if "chat" in served.jobs]
    ids = [model["id"] for model in models] or [None]
    return {"data": models, "has_more": False, "first_id": ids[0], "last_id": ids[-1]}


async def retrieve_model(catalog: Catalog, name: str) -> Json:
    return _describe(await catalog.named(name))


def _describe(served: Served[Any]) -> Json:
    return {
        "type": "model",
        "id": served.name,
        "display_name": served.name,
        "created_at": datetime.fromtimestamp(served.card.modified, UTC).isoformat(),
        "lifecycle": "active",
        "max_input_tokens": served.card.context_length,
    }
