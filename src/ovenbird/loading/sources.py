"""From what the user typed to a file or folder on this machine, and what kind of model is there."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from ovenbird.base.errors import ModelError
from ovenbird.formats.checkpoint import is_whisper_checkpoint
from ovenbird.formats.gguf import SHARD_NAME
from ovenbird.formats.gguf_header import MAGIC
from ovenbird.formats.mapped import MappedFile
from ovenbird.formats.whisper_cpp import is_whisper_cpp
from ovenbird.loading import hub, ollama

Kind = Literal["gguf", "checkpoint", "bundle", "whisper"]

# A MediaPipe .task is a zip archive, usually behind four bytes of padding.
_SIGNATURES: dict[bytes, Kind] = {
    MAGIC: "gguf",
    b"LITERTLM": "bundle",
    b"PK\3\4": "bundle",
    b"\0\0\0\0PK\3\4": "bundle",
}
_FORMS = "a GGUF file, a checkpoint folder, a LiteRT bundle, owner/repo, owner/repo:QUANT or ollama:NAME:TAG"


@dataclass(frozen=True)
class Source:
    """`settings` are generation settings that the model's store keeps outside its file."""

    name: str
    path: Path
    settings: Mapping[str, Any] = field(default_factory=dict)


def locate(model: str | os.PathLike[str], *, refresh: bool = False) -> Source:
    """Find a model, and download it if it is not here. With `refresh`, ask the hub for changes even if it is."""
    if not isinstance(model, str | os.PathLike) or not (text := os.fspath(model)) or "\0" in text:
        raise ModelError(f"model must be {_FORMS}, not {model!r:.80}")
    path = Path(os.path.expanduser(text))  # noqa: PTH111 (Path.expanduser raises for an unknown user)
    if os.path.lexists(path):
        return _local(path)
    if text.startswith(ollama.PREFIX):
        return Source(text.removeprefix(ollama.PREFIX), *ollama.find(text))
    if isinstance(model, str) and (reference := hub.Reference.parse(text)):
        return Source(str(reference), hub.fetch(reference, refresh=refresh))
    raise ModelError(f"{text}: no such file or folder; a model is {_FORMS}")


def kind_of(path: Path) -> Kind:
    """What a file or folder holds, going by its content."""
    if path.is_dir():
        if (path / "config.json").exists():
            return "checkpoint"
        if (path / "adapter_config.json").exists():
            raise ModelError(f"{path} holds an adapter; open its base model and give this folder as `lora`")
        names = sorted(file.name for file in path.glob("*") if file.suffix in hub.MODEL_SUFFIXES)
        advice = f"name one of its files: {', '.join(names[:8])}" if names else f"a model is {_FORMS}"
        raise ModelError(f"{path} is not a checkpoint, as it has no config.json; {advice}")
    file = MappedFile(path)
    for signature, kind in _SIGNATURES.items():
        if file.starts_with(signature):
            return kind
    if is_whisper_cpp(path):
        return "whisper"
    if file.data[4:8] == b"TFL3":
        return "bundle"  # MediaPipe's weights-only .bin
    if file.data[8:9] == b"{" or path.name == "config.json":
        raise ModelError(f"{path} is one part of a checkpoint; name the folder that has it and config.json")
    return "gguf"  # its reader says what is wrong with the file


def is_whisper(path: Path) -> bool:
    kind = kind_of(path)
    return kind == "whisper" or (kind == "checkpoint" and is_whisper_checkpoint(path))


def _local(path: Path) -> Source:
    if path.is_dir():
        return Source(path.resolve().name, path)
    shard = SHARD_NAME.fullmatch(path.name)
    return Source(shard["stem"] if shard else path.stem if path.suffix in hub.MODEL_SUFFIXES else path.name, path)
