"""Searching the hub for models, in terms of what Ovenbird can open."""

from typing import Any, NamedTuple

from ovenbird.loading import hub
from ovenbird.models import architectures

_ASKED_PER_SHOWN = 5  # Many repositories have only ONNX or pickled weights.


class Found(NamedTuple):
    """A repository. `supported` says whether Ovenbird has its architecture, if the hub names one."""

    name: str
    format: str
    architecture: str
    supported: bool | None
    parameters: int | None
    downloads: int
    gated: bool


def search_models(words: str, limit: int) -> list[Found]:
    described = map(_described, hub.search(words, limit * _ASKED_PER_SHOWN))
    return [found for found in described if found][:limit]


def _described(info: Any) -> Found | None:
    tags = info.tags or ()
    if info.safetensors or ("safetensors" in tags and not info.gguf):
        format = "checkpoint"
        architecture = (info.config or {}).get("model_type")
        wrappers = [wrapper for each in architectures.all_architectures() for wrapper in each.wrappers]
        supported = architecture in ("whisper", *wrappers, *architectures.by_model_type())
        parameters = info.safetensors and info.safetensors.total
    elif info.gguf or "gguf" in tags:
        format = "gguf"
        architecture = (info.gguf or {}).get("architecture")
        supported = architecture in [each.name for each in architectures.all_architectures()]
        parameters = (info.gguf or {}).get("total")
    elif "litert-lm" in tags or "mediapipe" in tags:
        return Found(info.id, "bundle", "", None, None, info.downloads or 0, bool(info.gated))
    else:
        return None
    known = supported if architecture else None
    return Found(info.id, format, architecture or "", known, parameters, info.downloads or 0, bool(info.gated))
