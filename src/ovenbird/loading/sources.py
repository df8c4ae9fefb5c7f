"""From what the user typed to a file or folder on this machine."""

import glob
import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from ovenbird.base.errors import ModelError
from ovenbird.formats.gguf import SHARD_NAME, read_gguf
from ovenbird.formats.open_file import FileStamp
from ovenbird.loading import hub
from ovenbird.loading.hub_files import Reference
from ovenbird.loading.model_formats import GGUF, MODEL_FORMS, MODEL_SUFFIXES, Format, format_of
from ovenbird.loading.ollama import store as ollama


@dataclass(frozen=True)
class Source:
    """Where a model lies. One in Ollama's store has a `manifest`, with what the store keeps outside the file."""

    name: str
    path: Path
    manifest: ollama.Manifest | None = None

    @cached_property
    def format(self) -> Format:
        return format_of(self.path)

    def metadata(self) -> Mapping[str, Any]:
        """What a GGUF file's header says. Other formats have no metadata until they are loaded."""
        return read_gguf(self.path).metadata if self.format is GGUF else {}

    def stamps(self) -> tuple[FileStamp, ...]:
        """One for each file that the model is made from."""
        paths = {self.path, self.manifest.path} if self.manifest else {self.path}
        if self.path.is_dir():
            from ovenbird.loading.convert import CHECKPOINT_FILES

            paths = {path for pattern in (*CHECKPOINT_FILES, "*.safetensors") for path in self.path.glob(pattern)}
        elif shard := SHARD_NAME.fullmatch(self.path.name):
            paths.update(self.path.parent.glob(f"{glob.escape(shard['stem'])}-*-of-{shard['count']}.gguf"))
        return tuple(map(FileStamp, paths))


def locate(model: str | os.PathLike[str], *, refresh: bool = False) -> Source:
    """Find a model, and download it if it is not here. With `refresh`, ask the hub for changes even if it is."""
    if not isinstance(model, str | os.PathLike) or not (text := os.fspath(model)) or "\0" in text:
        raise ModelError(f"model must be {MODEL_FORMS}, not {model!r:.80}")
    path = Path(os.path.expanduser(text))  # noqa: PTH111 (Path.expanduser raises for an unknown user)
    if os.path.lexists(path):
        return Source(name_of(path), path)
    if text.startswith(ollama.PREFIX):
        manifest = ollama.find(text)
        return Source(text.removeprefix(ollama.PREFIX), manifest.weights, manifest)
    if isinstance(model, str) and (reference := Reference.parse(text)):
        return Source(str(reference), hub.fetch(reference, refresh=refresh))
    raise ModelError(f"{text}: no such file or folder; a model is {MODEL_FORMS}")


def name_of(path: Path) -> str:
    """What the model in a file or folder is called."""
    if path.is_dir():
        return path.resolve().name
    if shard := SHARD_NAME.fullmatch(path.name):
        return shard["stem"]
    return path.stem if path.suffix in MODEL_SUFFIXES else path.name
