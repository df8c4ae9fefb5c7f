"""whisper.cpp's `ggml-*.bin` files: sizes, mel filters, tokens and tensors, one after another with no index."""

import math
import struct
from pathlib import Path
from typing import Any

from ovenbird.base.disk_cache import DiskCache
from ovenbird.base.errors import ModelError
from ovenbird.formats.model_file import ModelFile
from ovenbird.formats.open_file import FileRange, OpenFile
from ovenbird.formats.tensor import BLOCK_SIZES, Tensor, TensorType, row_bytes

MAGIC = b"lmgg"
SIZES = (
    "vocab_size",
    "encoder.context_length",
    "encoder.embedding_length",
    "encoder.head_count",
    "encoder.block_count",
    "context_length",
    "embedding_length",
    "head_count",
    "block_count",
    "mel_bins",
)
_TYPES = {
    TensorType[name].value: TensorType[name]
    for name in ("F32", "F16", "BF16", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K")
}
_VERSION_FACTOR = 1000  # the header's file type is version * 1000 + type
_QUANT_VERSION = 2
_MAX_TOKENS = 1 << 18
_MAX_TENSORS = 1 << 14
_MAX_TEXT_BYTES = 1024


def is_whisper_cpp(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(len(MAGIC)) == MAGIC
    except OSError:
        return False


def read_whisper_cpp(path: Path, cache: DiskCache | None = None) -> ModelFile:
    """The metadata has `whisper.<size>` for each of `SIZES`, and `whisper.tokens`, the bytes of each text token."""
    reader = _Reader(OpenFile(path, cache))
    if reader.take(len(MAGIC), "magic number") != MAGIC:
        raise ModelError(f"{path} is not a whisper.cpp model")
    metadata: dict[str, Any] = {f"whisper.{size}": reader.number(size, 1, 1 << 20) for size in SIZES}
    version = reader.number("file type", 0, 1 << 20) // _VERSION_FACTOR
    # The filters follow from the number of bins, so they are computed as they are for a checkpoint.
    filters = reader.number("number of mel filters", 1, 1 << 12) * reader.number("mel filter length", 1, 1 << 12)
    reader.skip(4 * filters, "mel filters")
    metadata["whisper.tokens"] = [
        reader.take(reader.number("token length", 0, _MAX_TEXT_BYTES), "vocabulary")
        for _ in range(reader.number("number of tokens", 1, _MAX_TOKENS))
    ]
    tensors: dict[str, Tensor] = {}
    while reader.offset < reader.file.size:
        tensor = _read_tensor(reader, version)
        if tensors.setdefault(tensor.name, tensor) is not tensor or len(tensors) > _MAX_TENSORS:
            raise reader.damaged(f"the tensor {tensor.name!r} is one too many")
    return ModelFile(path, metadata, tensors, lambda: reader.file.digest)


class _Reader:
    def __init__(self, file: OpenFile) -> None:
        self.file = file
        self.path = file.path
        self.offset = 0
        self._stream = file.stream()

    def take(self, size: int, field: str) -> bytes:
        self._advance(size, field)
        return self._stream.read(size)

    def skip(self, size: int, field: str) -> FileRange:
        self._advance(size, field)
        self._stream.seek(self.offset)
        return FileRange(self.file, self.offset - size, self.offset)

    def _advance(self, size: int, field: str) -> None:
        self.offset += size
        if self.offset > self.file.size:
            raise ModelError(f"{self.path} is cut short: it ends inside its {field}; download it again")

    def number(self, field: str, low: int, high: int) -> int:
        [value] = struct.unpack("<i", self.take(4, field))
        if not low <= value <= high:
            raise self.damaged(f"its {field} is {value:,}, which is outside {low} to {high:,}")
        return value

    def damaged(self, cause: str) -> ModelError:
        return ModelError(f"{self.path} is damaged or is not a Whisper model: {cause}; download it again")


def _read_tensor(reader: _Reader, version: int) -> Tensor:
    rank = reader.number("tensor rank", 1, 4)
    name_length = reader.number("tensor name length", 1, _MAX_TEXT_BYTES)
    type_number = reader.number("tensor type", 0, 255)
    shape = tuple(reversed([reader.number("tensor dimension", 1, 1 << 20) for _ in range(rank)]))
    name = str(reader.take(name_length, "tensor name"), "utf-8", "replace")
    if (kind := _TYPES.get(type_number)) is None:
        raise ModelError(f"{reader.path}: the tensor {name!r} has ggml type {type_number}, which is not supported")
    block_values = BLOCK_SIZES[kind][0]
    if block_values > 1 and version != _QUANT_VERSION:
        raise ModelError(f"{reader.path} is quantised in format {version}, not {_QUANT_VERSION}; quantise it again")
    if shape[-1] % block_values:
        raise reader.damaged(f"the rows of {name!r} are not whole {kind.name} blocks")
    stored = reader.skip(math.prod(shape[:-1]) * row_bytes(kind, shape[-1]), f"tensor {name!r}")
    return Tensor(name, kind, shape, stored, lambda: f"{reader.file.digest}/{name}")
