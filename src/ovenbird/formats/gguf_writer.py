"""Writing a GGUF file from start to end, so that no tensor needs to be in memory whole."""

import math
import struct
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ovenbird.base.files import atomic_path
from ovenbird.formats.gguf_header import ALIGNMENT, MAGIC, NUMBERS, VERSION, Encoded, ValueType
from ovenbird.formats.tensor import TensorType, row_bytes

Progress = Callable[[int, int], None]

_VALUE_TYPES = {
    "int": ValueType.UINT32,
    "float": ValueType.FLOAT32,
    "str": ValueType.STRING,
    **{kind.name.lower(): kind for kind in NUMBERS},  # NumPy's names are GGUF's
}
_SIGNED_KEYS = ("general.sampling.top_k",)


class Entry(NamedTuple):
    """What the header says of a tensor. `shape` is in NumPy's order."""

    type: TensorType
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape[:-1]) * row_bytes(self.type, self.shape[-1])

    @property
    def padded_bytes(self) -> int:
        return self.nbytes + _padding(self.nbytes)


def write_gguf(
    target: Path,
    metadata: Mapping[str, Any],
    entries: Mapping[str, Entry],
    pieces: Iterable[np.ndarray],
    progress: Progress | None = None,
) -> None:
    """Write `target` whole or not at all. `pieces` has the tensors' bytes in turn, and none spans two tensors."""
    pieces = iter(pieces)
    done = 0
    total = sum(entry.nbytes for entry in entries.values())
    with atomic_path(target) as partial, partial.open("wb") as file:
        file.write(header_of(metadata, entries))
        for name, entry in entries.items():
            end = done + entry.nbytes
            while done < end:
                done += file.write(next(pieces).data)
                if progress:
                    progress(done, total)
            assert done == end, f"{name} is longer than its shape"
            file.write(bytes(_padding(entry.nbytes)))


def header_of(metadata: Mapping[str, Any], entries: Mapping[str, Entry]) -> bytes:
    """All that comes before the first tensor's data. An empty list has no type, and is left out."""
    values = {key: value for key, value in metadata.items() if not (_is_list(value) and len(value) == 0)}
    parts = [MAGIC, struct.pack("<IQQ", VERSION, len(entries), len(values))]
    for key, value in values.items():
        parts += [_string(key), _typed(np.int32(value) if key in _SIGNED_KEYS and type(value) is int else value)]
    offset = 0
    for name, entry in entries.items():
        axes = len(entry.shape)
        parts += [_string(name), struct.pack(f"<I{axes}QIQ", axes, *reversed(entry.shape), entry.type, offset)]
        offset += entry.padded_bytes
    header = b"".join(parts)
    return header + bytes(_padding(len(header)))


def _is_list(value: Any) -> bool:
    return not isinstance(value, Encoded | str) and hasattr(value, "__len__")


def _typed(value: Any) -> bytes:
    if isinstance(value, Encoded):
        return value
    items = value if _is_list(value) else [value]
    kind = _VALUE_TYPES[type(items[0]).__name__]
    if kind == ValueType.STRING:
        content = b"".join(map(_string, items))
    else:
        content = np.asarray(items, NUMBERS[kind].format).tobytes()
    if items is value:
        return struct.pack("<IIQ", ValueType.ARRAY, kind, len(items)) + content
    return struct.pack("<I", kind) + content


def _string(text: str) -> bytes:
    encoded = text.encode()
    return struct.pack("<Q", len(encoded)) + encoded


def _padding(size: int) -> int:
    return -size % ALIGNMENT
