"""/api/tags, /api/ps, /api/show and /api/version"""

import time
from typing import Any

import ovenbird
from ovenbird.server.card import Card
from ovenbird.server.catalog import Catalog
from ovenbird.server.errors import ApiError
from ovenbird.server.ollama.request import timestamp
from ovenbird.server.request import Answer, Json, Request
from ovenbird.server.served import Served

# Clients choose features by Ollama's version, so this is one whose routes and fields are served.
_API_VERSION = "0.14.0"
# Continue looks for ".Suffix" in a template, to tell whether the model fills in the middle.
_INFILL_NOTE = "{# A prompt may have a .Suffix #}"
_FOR_EVER_SECONDS = 100 * 365 * 86400


async def version(catalog: Catalog, name: str) -> Json:
    return {"version": _API_VERSION, "ovenbird": ovenbird.__version__}


async def list_models(catalog: Catalog, name: str) -> Json:
    models = [served for served in await catalog.listing() if _capabilities(served)]
    return {"models": [_entry(served) | {"modified_at": timestamp(served.card.modified)} for served in models]}


async def list_loaded(catalog: Catalog, name: str) -> Json:
    return {"models": [_loaded_entry(served) for served in catalog.served.values() if served.is_loaded]}


class ShowRequest(Request):
    """A request for a model's description, which is answered without loading the model."""

    HARMLESS = Request.HARMLESS | {"verbose", "options", "system", "template", "runner"}

    name: str = ""  # what `model` used to be called

    async def answer(self, catalog: Catalog) -> Answer:
        served = await catalog.find(self.model or self.name, None)
        card = served.card
        context = {f"{card.family}.context_length": card.context_length} if card.context_length else {}
        count = {"general.parameter_count": card.parameters} if card.parameters else {}
        yield {
            "modelfile": "",
            "parameters": f"num_ctx {card.context_length}" if card.context_length else "",
            "template": card.template + (_INFILL_NOTE if "insert" in card.abilities else ""),
            "details": _details(card),
            "model_info": {"general.architecture": card.family, **card.metadata, **count, **context},
            "capabilities": _capabilities(served),
            "modified_at": timestamp(card.modified),
        }


class StoreRequest(Request):
    """A request that would change the store, such as /api/pull."""

    HARMLESS = Request.HARMLESS | {"stream", "insecure", "name"}

    def answer(self, catalog: Catalog) -> Answer:
        raise ApiError("a request cannot download or change a model; use `ovenbird pull` or `ollama pull`", status=403)


def _entry(served: Served[Any]) -> Json:
    card = served.card
    return {
        "name": served.name,
        "model": served.name,
        "size": card.size,
        "digest": card.digest,
        "details": _details(card),
    }


def _loaded_entry(served: Served[Any]) -> Json:
    seconds_left = min(served.slot.expires - time.monotonic(), _FOR_EVER_SECONDS)
    return _entry(served) | {
        "expires_at": timestamp(time.time() + seconds_left),
        "size_vram": 0,
        "context_length": served.card.context_length,
    }


def _details(card: Card) -> Json:
    millions = card.parameters / 1e6
    size = f"{millions / 1000:.1f}B" if millions >= 1000 else f"{millions:.2f}M"
    return {
        "parent_model": "",
        "format": card.format,
        "family": card.family,
        "families": [card.family],
        "parameter_size": size if card.parameters else "",
        "quantization_level": card.weight_type,
    }


def _capabilities(served: Served[Any]) -> list[str]:
    """Empty for a model that Ollama's routes have no use for."""
    if "chat" in served.jobs and not served.card.is_embedder:
        return ["completion", *served.abilities]
    return ["embedding"] if "embeddings" in served.jobs else []
