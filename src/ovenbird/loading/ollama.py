"""Models in Ollama's local store, which are GGUF files under other names."""

import logging
import os
import re
from pathlib import Path
from typing import Any

from ovenbird.base.errors import ModelError
from ovenbird.formats.checkpoint import read_json

log = logging.getLogger(__name__)

PREFIX = "ollama:"

_PART = r"\w[\w.-]{0,99}"
_NAME = re.compile(rf"(?P<name>{_PART}(?:/{_PART}){{0,2}})(?::(?P<tag>{_PART}))?", re.ASCII)
_DIGEST = re.compile(r"sha256:[0-9a-f]{64}")
_DEFAULT_HOME = ("registry.ollama.ai", "library")
_LAYER = "application/vnd.ollama.image."


def find(reference: str) -> tuple[Path, dict[str, Any]]:
    """The GGUF file of `ollama:NAME:TAG`, and the parameters of its Modelfile."""
    typed = reference.removeprefix(PREFIX)
    if not (parsed := _NAME.fullmatch(typed)):
        raise ModelError(f"{reference} is not a model's name; write ollama:NAME:TAG, as `ollama list` shows it")
    parts = parsed["name"].split("/")
    wanted = "/".join([*_DEFAULT_HOME[: 3 - len(parts)], *parts, parsed["tag"] or "latest"]).lower()
    for store in _stores():
        for manifest in store.glob("manifests/*/*/*/*"):
            if "/".join(manifest.parts[-4:]).lower() == wanted:
                return _read_manifest(reference, store, manifest)
    places = " or ".join(map(str, _stores()))
    raise ModelError(f"{reference} is not in {places}; run `ollama pull {typed}`, or set OLLAMA_MODELS to the store")


def _stores() -> list[Path]:
    if chosen := os.environ.get("OLLAMA_MODELS"):
        return [Path(chosen).expanduser()]
    service = Path("/usr/share/ollama/.ollama/models")
    return [Path.home() / ".ollama/models", *([service] if os.access(service, os.R_OK) else [])]


def _read_manifest(reference: str, store: Path, manifest: Path) -> tuple[Path, dict[str, Any]]:
    blobs: dict[str, Path] = {}
    layers = read_json(manifest).get("layers") or []
    for layer in layers if isinstance(layers, list) else [None]:
        match layer:
            case {"mediaType": str(kind), "digest": str(digest)} if _DIGEST.fullmatch(digest):
                blobs.setdefault(kind.removeprefix(_LAYER), store / "blobs" / digest.replace(":", "-"))
            case _:
                raise ModelError(f"{manifest} has a damaged list of layers; pull the model again")
    if "model" not in blobs:
        raise ModelError(f"{reference} has no GGUF file in the store: it is a cloud model or in another format")
    if "adapter" in blobs:
        raise ModelError(f"{reference} adds an adapter; open {blobs['model']} and give {blobs['adapter']} as `lora`")
    if "system" in blobs:
        log.warning("%s has a system prompt for Ollama, which is not applied; it is in %s", reference, blobs["system"])
    return blobs["model"], read_json(blobs["params"]) if "params" in blobs else {}
