"""The options and settings of one served model, from the server's flags and from what the model says itself."""

import logging
from collections.abc import Mapping
from typing import Any, Literal

from ovenbird.base.disk_cache import DiskCache
from ovenbird.loading.pulling import pulled_quantize
from ovenbird.loading.sources import Source
from ovenbird.server.card import SPEECH_JOBS, Card
from ovenbird.server.config import Models

log = logging.getLogger(__name__)

# The one model that the flags were given for, one that --embedding-model or --speech-model adds, or one of several.
Role = Literal["alone", "companion", "several"]

_SHARED_OPTIONS = ("device", "threads", "cache_dir", "device_properties")  # The others describe a language model.
SPEECH_OPTIONS = (*_SHARED_OPTIONS, "quantize", "mode")
_PARTICULAR = ("mmproj", "draft", "chat_template", "lora")


def options_for(source: Source, card: Card, models: Models, role: Role) -> dict[str, Any]:
    """Flags that were given for this model come before its own options, and flags for all models after."""
    own = source.named.options if source.named else {}
    if "context_length" not in own and card.num_ctx:
        own["context_length"] = card.num_ctx
    flags = _flags_for(source, card, models, role)
    options = own | flags if role == "alone" else flags | own
    if card.jobs == SPEECH_JOBS:
        return _pick(options, SPEECH_OPTIONS) | {"quantize": models.speech_quantize or options.get("quantize")}
    if role == "companion" and "transcription" in card.jobs and models.speech_quantize:
        options["quantize"] = models.speech_quantize
    takes_pulled_copy = models.serves_pulled_copies and card.format == "safetensors" and "quantize" not in options
    if takes_pulled_copy and (quantize := pulled_quantize(source, DiskCache(models.cache_folder))):
        log.info("%s is served in %s, as it was pulled", source.label, quantize)
        options["quantize"] = quantize
    return {"disk_cache": models.disk_cache, **options} if "chat" in card.jobs else options


def settings_for(source: Source, models: Models, role: Role) -> dict[str, Any]:
    own = source.named.settings if source.named else {}
    if role == "alone":
        return own | dict(models.defaults)
    return {} if role == "companion" else _general(models.defaults, models) | own


def _flags_for(source: Source, card: Card, models: Models, role: Role) -> dict[str, Any]:
    if role == "alone":
        return dict(models.options)
    if role == "companion" or "chat" not in card.jobs or card.is_embedder:
        return _pick(models.options, _SHARED_OPTIONS)
    flags = _general(models.options, models)
    if card.format != "safetensors":
        flags.pop("quantize", None)
    if source.named and {"chat_template", "ollama_template"} & source.named.keys.keys():
        flags.pop("chat_template", None)
    if card.context_length and flags.get("context_length", 0) > card.context_length:
        log.warning("%s has a context of only %d tokens, and is served with that", source.label, card.context_length)
        del flags["context_length"]
    return flags


def _general(flags: Mapping[str, Any], models: Models) -> dict[str, Any]:
    """Beside a single MODEL, those that came with --manage do not get what belongs to that one."""
    return {name: value for name, value in flags.items() if not (models.is_single and name in _PARTICULAR)}


def _pick(options: Mapping[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    return {name: options[name] for name in names if name in options}
