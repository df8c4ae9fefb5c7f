"""Ollama's local store, where a manifest lists the blobs of each model. It is only ever read."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ovenbird.base.errors import ModelError
from ovenbird.formats.checkpoint import read_json

PREFIX = "ollama:"
MAX_TEXT_BYTES = 1 << 20

_PART = r"\w[\w.-]{0,99}"
_NAME = re.compile(rf"(?P<name>{_PART}(?:/{_PART}){{0,2}})(?::(?P<tag>{_PART}))?", re.ASCII)
_DIGEST = re.compile(r"sha256:[0-9a-f]{64}")
_DEFAULT_HOME = ("registry.ollama.ai", "library")
_LAYER = "application/vnd.ollama.image."


@dataclass(frozen=True)
class Manifest:
    """`blobs` has the file of each kind of layer: model, projector, template, system, params, messages, config."""

    name: str
    path: Path
    blobs: Mapping[str, Path]

    @property
    def weights(self) -> Path:
        return self.blobs["model"]

    def text(self, layer: str) -> str:
        """Empty if the model has no such layer."""
        if (path := self.blobs.get(layer)) is None:
            return ""
        try:
            if path.stat().st_size > MAX_TEXT_BYTES:
                raise ModelError(f"{path}: the {layer} of {self.name} is past the limit of {MAX_TEXT_BYTES:,} bytes")
            return path.read_bytes().decode(errors="replace")
        except OSError as error:
            raise ModelError(f"cannot read the {layer} of {self.name} ({error}); pull the model again") from error

    def json(self, layer: str, kind: type = dict) -> Any:
        return read_json(self.blobs[layer], kind) if layer in self.blobs else kind()


def find(reference: str) -> Manifest:
    """The model `ollama:NAME:TAG`."""
    typed = reference.removeprefix(PREFIX)
    if not (parsed := _NAME.fullmatch(typed)):
        raise ModelError(f"{reference} is not a model's name; write ollama:NAME:TAG, as `ollama list` shows it")
    parts = parsed["name"].split("/")
    wanted = "/".join([*_DEFAULT_HOME[: 3 - len(parts)], *parts, parsed["tag"] or "latest"]).lower()
    for path in manifest_paths():
        if "/".join(path.parts[-4:]).lower() == wanted:
            return read_manifest(path)
    places = " or ".join(map(str, _stores()))
    raise ModelError(f"{reference} is not in {places}; run `ollama pull {typed}`, or set OLLAMA_MODELS to the store")


def manifest_paths() -> Iterator[Path]:
    for store in _stores():
        yield from sorted(store.glob("manifests/*/*/*/*"))


def read_manifest(path: Path) -> Manifest:
    name = _short_name(*path.parts[-4:])
    folder = path.parents[4] / "blobs"
    values = read_json(path)
    layers = values.get("layers") or []
    blobs: dict[str, Path] = {}
    for layer in layers if isinstance(layers, list) else [None]:
        match layer:
            case {"mediaType": str(kind), "digest": str(digest)} if _DIGEST.fullmatch(digest):
                blobs.setdefault(kind.removeprefix(_LAYER), folder / digest.replace(":", "-"))
            case _:
                raise ModelError(f"{path} has a damaged list of layers; pull the model again")
    match values.get("config"):
        case {"digest": str(digest)} if _DIGEST.fullmatch(digest):
            if (config := folder / digest.replace(":", "-")).exists():
                blobs["config"] = config
    if "model" not in blobs:
        raise ModelError(f"{PREFIX}{name} has no GGUF file in the store: it is a cloud model or in another format")
    if "adapter" in blobs:
        raise ModelError(f"{PREFIX}{name} adds an adapter; open {blobs['model']} and give {blobs['adapter']} as `lora`")
    return Manifest(name, path, blobs)


def _short_name(host: str, namespace: str, model: str, tag: str) -> str:
    """The name that `ollama list` shows."""
    if (host, namespace) == _DEFAULT_HOME:
        return f"{model}:{tag}"
    if host == _DEFAULT_HOME[0]:
        return f"{namespace}/{model}:{tag}"
    return f"{host}/{namespace}/{model}:{tag}"


def _stores() -> list[Path]:
    if chosen := os.environ.get("OLLAMA_MODELS"):
        return [Path(chosen).expanduser()]
    service = Path("/usr/share/ollama/.ollama/models")
    return [Path.home() / ".ollama/models", *([service] if os.access(service, os.R_OK) else [])]
