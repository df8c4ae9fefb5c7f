"""What decides a batch's answers besides its lines, so that a second run can tell which answers still hold."""

import functools
import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Self

from ovenbird.base.declaration import PATH, Declaration
from ovenbird.base.disk_cache import DiskCache
from ovenbird.base.options import OPTIONS, Options
from ovenbird.formats.checkpoint import weight_files
from ovenbird.formats.gguf import read_gguf
from ovenbird.formats.open_file import OpenFile
from ovenbird.loading.convert import CHECKPOINT_FILES
from ovenbird.loading.model_formats import GGUF
from ovenbird.loading.projector import find_projector
from ovenbird.loading.sources import Source, locate
from ovenbird.server.config import Models
from ovenbird.server.request import Json
from ovenbird.settings import SETTINGS

_VERSION = 2
_NEUTRAL_FIELDS = ("alias", "keep_alive", "memory", "disk_cache", "single_client")  # `Models` has no declarations
_FOLDER_SUFFIXES = (".safetensors", ".json", ".jinja", ".model")


@dataclass(frozen=True)
class Work:
    """The models and flags of one run.

    `digest` covers every flag that is not declared neutral, and every file that a model is read from. `context_length`
    is kept apart, as it matters only to an answer that reached it. `first_digest` is for records that have no version.
    """

    digest: str
    context_length: int | None = None
    first_digest: Callable[[], str] = str

    @classmethod
    def of(cls, models: Models, context_length: int | None) -> Self:
        cache = DiskCache(Options(cache_dir=models.options.get("cache_dir")).cache_folder)
        first_digest = functools.cache(lambda: _digest(_first_description(models, cache)))
        return cls(_digest(_description(models, cache)), context_length, first_digest)

    def stamp(self) -> Json:
        """What an answer's record keeps under `work`."""
        return {"version": _VERSION, "digest": self.digest, "context_length": self.context_length}

    def would_repeat(self, record: Json) -> bool:
        """Whether an earlier run's answer is one that this run could give. One with no `work` is trusted."""
        stamp = record.get("work")
        if not isinstance(stamp, dict):
            return True
        if stamp.get("digest") != (self.digest if "version" in stamp else self.first_digest()):
            return False
        room = stamp.get("context_length")
        return not isinstance(room, int) or room == self.context_length or not _reached(record, room)


def _reached(record: Json, context_length: int) -> bool:
    match record.get("response"):
        case {"body": {"dropped_indices": _}}:
            return True
        case {"body": {"usage": {"total_tokens": int(used)}}}:
            return used >= context_length
    return False


def _description(models: Models, cache: DiskCache) -> Json:
    """What was left at its default is left out, so that a release with one more option keeps the digest."""
    described = _changed_fields(models)
    for name in ("model", "embedding_model"):
        if name in described:
            described[name] = _model_content(described[name], cache)
    options = {
        name: value
        for name, value in models.options.items()
        if name not in ("context_length", "draft") and not (name in OPTIONS and value == OPTIONS[name].default)
    }
    return described | {
        "adapter": {name: _content(path, cache) for name, path in models.adapter.items()},
        "options": _deciding(options, OPTIONS, cache),
        "defaults": _deciding(models.defaults, SETTINGS, cache),  # Any of them may override a model's own default.
    }


def _changed_fields(models: Models) -> Json:
    plain = Models()
    names = (field.name for field in fields(models) if field.name not in _NEUTRAL_FIELDS)
    return {name: getattr(models, name) for name in names if getattr(models, name) != getattr(plain, name)}


def _deciding(values: Mapping[str, Any], declarations: Mapping[str, Declaration], cache: DiskCache) -> Json:
    """Those of the values that can change an answer, with a file's content in place of its path."""
    deciding = {}
    for name, value in values.items():
        declared = declarations.get(name)
        if declared and declared.neutral:
            continue
        deciding[name] = _content(value, cache) if declared and declared.domain is PATH else value
    return deciding


def _model_content(typed: str, cache: DiskCache) -> Json:
    source = locate(typed)
    if not source.named:
        return _files_content(source, cache)
    keys = {key: value for key, value in source.named.keys.items() if key not in ("source", "context_length", "draft")}
    return {"source": _files_content(source, cache), "keys": _deciding(keys, OPTIONS | SETTINGS, cache)}


def _files_content(source: Source, cache: DiskCache) -> Json:
    """The digest of each file that the model is read from, by the part that it plays."""
    if source.path.is_dir():
        folder = source.path
        files = {file for pattern in CHECKPOINT_FILES for file in folder.glob(pattern)}
        files |= {folder / name for name in weight_files(folder)}
        return {file.relative_to(folder).as_posix(): _file_digest(file, cache) for file in files}
    if source.manifest:
        return {layer: _file_digest(blob, cache) for layer, blob in source.manifest.blobs.items()}
    if source.format is not GGUF:
        return {"model": _file_digest(source.path, cache)}
    shards = read_gguf(source.path, cache)
    projector = find_projector(shards)
    return {"model": shards.digest(), "projector": projector and _file_digest(projector, cache)}


def _content(typed: str | Path, cache: DiskCache) -> list[str]:
    """The digests of a file, or of the weights and settings in a folder."""
    path = Path(typed).expanduser()
    files = sorted(file for file in path.iterdir() if file.suffix in _FOLDER_SUFFIXES) if path.is_dir() else [path]
    return [digest for file in files if (digest := _file_digest(file, cache))]


def _file_digest(path: Path, cache: DiskCache) -> str | None:
    return OpenFile(path, cache).digest if path.is_file() and path.stat().st_size else None


def _first_description(models: Models, cache: DiskCache) -> Json:
    """All that a `work` with no version covers. Stored results depend on this, so it can never change."""
    settings = dict(models.defaults)
    adapters = {**models.adapter, "": settings.pop("lora", None)}
    options = ("chat_template", "quantize", "requantize", "cache_type")
    return {
        "models": [_content(locate(typed).path, cache) for typed in (models.model, models.embedding_model) if typed],
        "adapters": {name: _content(path, cache) for name, path in adapters.items() if path},
        "options": {name: models.options[name] for name in options if name in models.options},
        "settings": settings,
        "truncate": models.truncate,
    }


def _digest(described: Json) -> str:
    return hashlib.sha256(json.dumps(described, sort_keys=True).encode()).hexdigest()[:24]
