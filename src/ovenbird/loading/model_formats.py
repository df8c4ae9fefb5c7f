"""The table of model formats, and how to tell which one a file or folder is in."""

from dataclasses import dataclass
from pathlib import Path

from ovenbird.base.errors import ModelError
from ovenbird.formats.checkpoint import is_whisper_checkpoint
from ovenbird.formats.gguf_header import MAGIC
from ovenbird.formats.open_file import OpenFile
from ovenbird.formats.whisper_cpp import is_whisper_cpp

MODEL_SUFFIXES = (".gguf", ".litertlm", ".task", ".bin")
MODEL_FORMS = "a GGUF file, a checkpoint folder, a LiteRT bundle, owner/repo[:QUANT], an Ollama name or a named model"


@dataclass(frozen=True)
class Format:
    """A format of model. `reader` names the module that opens it, unless the speech package does."""

    name: str
    noun: str
    reader: str | None
    quantizable: bool = False

    @property
    def speech(self) -> bool:
        return self.reader is None


GGUF = Format("gguf", "a GGUF file", "ovenbird.loading.gguf_model")
CHECKPOINT = Format("checkpoint", "a checkpoint", "ovenbird.loading.converted", quantizable=True)
BUNDLE = Format("bundle", "a LiteRT bundle", "ovenbird.litert.model")
WHISPER_CPP = Format("whisper", "a Whisper speech model", None, quantizable=True)
WHISPER_CHECKPOINT = Format("whisper-checkpoint", "a Whisper speech model", None, quantizable=True)

# Each signature's offset, its bytes, and the format that it marks.
_SIGNATURES = (
    (0, MAGIC, GGUF),
    (0, b"LITERTLM", BUNDLE),
    (0, b"PK\3\4", BUNDLE),  # a MediaPipe .task is a zip archive,
    (0, b"\0\0\0\0PK\3\4", BUNDLE),  # usually behind four bytes of padding
    (4, b"TFL3", BUNDLE),  # MediaPipe's weights-only .bin
)


def format_of(path: Path) -> Format:
    """What a file or folder holds, going by its content."""
    if path.is_dir():
        return _format_of_folder(path)
    file = OpenFile(path)
    for offset, signature, found in _SIGNATURES:
        if file.read(offset, len(signature)) == signature:
            return found
    if is_whisper_cpp(path):
        return WHISPER_CPP
    if file.read(8, 1) == b"{" or path.name == "config.json":
        raise ModelError(f"{path} is one part of a checkpoint; name the folder that has it and config.json")
    return GGUF  # its reader says what is wrong with the file


def _format_of_folder(path: Path) -> Format:
    if (path / "config.json").exists():
        return WHISPER_CHECKPOINT if is_whisper_checkpoint(path) else CHECKPOINT
    if (path / "adapter_config.json").exists():
        raise ModelError(f"{path} holds an adapter; open its base model and give this folder as `lora`")
    names = sorted(file.name for file in path.glob("*") if file.suffix in MODEL_SUFFIXES and "mmproj" not in file.name)
    advice = f"name one of its files: {', '.join(names[:8])}" if names else f"a model is {MODEL_FORMS}"
    raise ModelError(f"{path} is not a checkpoint, as it has no config.json; {advice}")
