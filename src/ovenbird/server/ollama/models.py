"""/api/tags, /api/ps, /api/show and /api/version"""

import json
import math
import time
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any

import psutil

import ovenbird
from ovenbird import Engine, ModelError, StateError
from ovenbird.server.card import Card
from ovenbird.server.catalog import Catalog
from ovenbird.server.ollama.request import timestamp
from ovenbird.server.request import Answer, Json, Request, filled
from ovenbird.server.served import Served
from ovenbird.server.workers import WORKERS

# Clients choose features by Ollama's version, so this is one whose routes and fields are served.
_API_VERSION = "0.14.0"
# Continue looks for ".Suffix" in a template, to tell whether the model fills in the middle.
_INFILL_NOTE = "{# A prompt may have a .Suffix #}"
_FOR_EVER_SECONDS = 100 * 365 * 86400


async def version(catalog: Catalog, name: str) -> Json:
    return {"version": _API_VERSION, "ovenbird": ovenbird.__version__, "manage": catalog.models.manage}


async def list_models(catalog: Catalog, name: str) -> Json:
    models = [served for served in await catalog.listing() if _capabilities(served)]
    return {"models": [_entry(served) | {"modified_at": timestamp(served.card.modified)} for served in models]}


async def list_loaded(catalog: Catalog, name: str) -> Json:
    def describe() -> Json:
        return {
            "models": [_loaded_entry(served) for served in catalog.loaded()],
            "loading": catalog.loading(),
            "process_memory": psutil.Process().memory_info().rss,
        }

    return await WORKERS.run(describe)  # since it takes the engines' locks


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
            **await WORKERS.run(_instructions, served),
            "details": _details(card),
            "model_info": {"general.architecture": card.family, **card.metadata, **count, **context},
            "capabilities": _capabilities(served),
            "modified_at": timestamp(card.modified),
        }


def _instructions(served: Served[Any]) -> Json:
    """The model's Modelfile, whole and in parts. Its FROM is the served name, so that it gives no path away."""
    card = served.card
    modelfile = replace(card.modelfile, sources=(served.name,))
    if (manifest := served.opener.source.manifest) and not modelfile.license:
        with suppress(ModelError):
            modelfile = replace(modelfile, license=manifest.text("license"))
    in_effect = replace(modelfile, parameters={**modelfile.parameters, **filled(num_ctx=card.context_length)})
    lines = [f"{name:30} {json.dumps(value, ensure_ascii=False)}" for name, value in in_effect.parameter_pairs()]
    template = modelfile.template if card.has_go_template else card.template
    return {
        "modelfile": str(modelfile),
        "parameters": "\n".join(lines),
        "template": template + (_INFILL_NOTE if "insert" in card.abilities and ".Suffix" not in template else ""),
        **filled(
            system=modelfile.system,
            messages=list(modelfile.messages),
            license=modelfile.license,
            renderer=modelfile.renderer,
            parser=modelfile.parser,
        ),
    }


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
    """`size` is the memory that it takes now. Names that share weights all report the same."""
    slot = served.slot
    options = served.opener.options
    device = options.get("device") or "cpu"
    size = served.card.size
    if isinstance(runner := slot.runner, Engine):
        with suppress(StateError):  # It has just been unloaded.
            size = runner.stats().memory_bytes
    is_split = options.get("offload_layers") is not None or options.get("cpu_experts")
    is_on_gpu = device.startswith(("gpu", "openvino:GPU"))
    seconds_left = max(0.0, slot.expires - time.monotonic())
    activities = [activity for activity in slot.activities.copy() if activity.model == served.name]
    return _entry(served) | {
        "size": size,
        "size_vram": size if is_on_gpu and not is_split else 0,
        "context_length": served.card.context_length,
        "expires_at": timestamp(time.time() + min(seconds_left, _FOR_EVER_SECONDS)),
        "unloads_in": seconds_left if seconds_left < math.inf else None,
        "device": f"{device}+cpu" if is_split else device,
        "requests": len(activities),
        "replies": [asdict(reply) for activity in activities for reply in activity.replies()],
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
