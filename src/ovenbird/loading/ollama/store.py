"""Reading stores in Ollama's layout, where a manifest lists the blobs of each model: Ollama's own, and Ovenbird's."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import platformdirs

from ovenbird.base.errors import ModelError
from ovenbird.formats.checkpoint import read_json
from ovenbird.loading.ollama.name import Name

MAX_TEXT_BYTES = 1 << 20
DIGEST = re.compile(r"sha256:[0-9a-f]{64}")

_LAYER = "application/vnd.ollama.image."
_TREES = ("manifests-v2", "manifests")  # Ollama 0.40 writes the first, and may leave an older copy in the second.
_GGUF_RUNNERS = ("llamacpp", "ggml")  # in Ollama's order of preference


class Layer(NamedTuple):
    """One blob of a model. Its `kind` is model, projector, adapter, template, system, params, config or the like."""

    kind: str
    digest: str
    size: int | None


@dataclass(frozen=True)
class Manifest:
    """A model in a store. `blobs` has the file of each kind of layer."""

    name: str
    path: Path
    blobs: Mapping[str, Path]

    @property
    def weights(self) -> Path:
        return self.blobs["model"]

    @property
    def is_ours(self) -> bool:
        """Whether it is in Ovenbird's store, and not in Ollama's."""
        return self.path.parents[4] == own_folder()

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


def own_folder() -> Path:
    """Ovenbird's store."""
    chosen = os.environ.get("OVENBIRD_MODELS")
    return Path(chosen).expanduser().absolute() if chosen else platformdirs.user_data_path("ovenbird") / "models"


def ollamas_folders() -> list[Path]:
    if chosen := os.environ.get("OLLAMA_MODELS"):
        return [Path(chosen).expanduser()]
    service = Path("/usr/share/ollama/.ollama/models")
    return [Path.home() / ".ollama/models", *([service] if os.access(service, os.R_OK) else [])]


def manifest_paths() -> dict[str, Path]:
    """The manifest of each name's `key`. Ovenbird's store comes before Ollama's."""
    found: dict[str, Path] = {}
    for store in (own_folder(), *ollamas_folders()):
        for tree in _TREES:
            for name, path in manifests_in(store / tree):
                found.setdefault(name.key, path)
    return found


def manifests_in(tree: Path) -> Iterator[tuple[Name, Path]]:
    for path in sorted(tree.glob("*/*/*/*")):
        if (name := Name.of_manifest(path)) and path.is_file():  # Ollama's are links, which may dangle.
            yield name, path


def read_manifest(path: Path) -> Manifest:
    name = str(Name.of_manifest(path))
    store = path.parents[4]
    values = read_json(path)
    for child in gguf_children(values):
        if "layers" in child:
            values = child
            break
        if (stored := blob_path(store, child["digest"])).exists():
            values = read_json(stored)
            break
    blobs: dict[str, Path] = {}
    for layer in layers_of(values, path):
        blob = blob_path(store, layer.digest)
        if layer.kind != "config" or blob.exists():
            blobs.setdefault(layer.kind, blob)
    if "model" not in blobs:
        raise ModelError(f"{name} has no GGUF file in the store: it is a cloud model or in another format")
    return Manifest(name, path, blobs)


def gguf_children(values: Mapping[str, Any]) -> list[dict[str, Any]]:
    """What a manifest list offers in GGUF, the best first. Each is a manifest, or has the `digest` of one."""
    children = values.get("manifests")
    return [
        child
        for runner in _GGUF_RUNNERS
        for child in (children if isinstance(children, list) else [])
        if isinstance(child, dict) and str(child.get("runner")).strip().lower() == runner
        if "layers" in child or DIGEST.fullmatch(str(child.get("digest")))
    ]


def layers_of(values: Mapping[str, Any], where: object) -> list[Layer]:
    """A manifest's layers, and its config as the last of them."""
    listed = values.get("layers") or []
    layers = []
    for layer in listed if isinstance(listed, list) else [None]:
        match layer:
            case {"mediaType": str(kind), "digest": str(digest)} if DIGEST.fullmatch(digest):
                layers.append(Layer(kind.removeprefix(_LAYER), digest, _size(layer)))
            case _:
                raise ModelError(f"{where} has a damaged list of layers; pull the model again")
    match values.get("config"):
        case {"digest": str(digest)} as config if DIGEST.fullmatch(digest):
            layers.append(Layer("config", digest, _size(config)))
    return layers


def blob_path(store: Path, digest: str) -> Path:
    return store / "blobs" / digest.replace(":", "-")


def _size(layer: Any) -> int | None:
    size = layer.get("size")
    return size if type(size) is int and size >= 0 else None
