"""The header of one GGUF file: its metadata, and where its tensors lie. Every field is checked before it is used."""

import math
import struct
from collections.abc import Iterator, Sequence
from contextlib import suppress
from enum import IntEnum
from functools import cached_property
from typing import Any, NamedTuple, NoReturn

import numpy as np

from ovenbird.base.errors import ModelError
from ovenbird.formats.open_file import OpenFile
from ovenbird.formats.tensor import BLOCK_SIZES, TensorType, row_bytes

MAGIC = b"GGUF"
VERSION = 3
ALIGNMENT = 32  # of tensors, unless the file names another
MAX_KEYS = 1 << 16
MAX_TENSORS = 1 << 16
MAX_ITEMS = 1 << 22  # strings in all arrays together; the largest vocabularies have a million, with their merges
MAX_INNER_ARRAYS = 1 << 16
MAX_ARRAY_DEPTH = 8
MAX_NAME_BYTES = 1 << 10
MAX_STRING_BYTES = 64 << 20

_VERSIONS = (2, VERSION)
_MAX_AXES = 4
_WINDOW_BYTES = 256 << 10
_U32 = struct.Struct("<I")
_U64 = struct.Struct("<Q")
ValueType = IntEnum(
    "ValueType", "UINT8 INT8 UINT16 INT16 UINT32 INT32 FLOAT32 BOOL STRING ARRAY UINT64 INT64 FLOAT64", start=0
)
NUMBERS = {
    ValueType[name]: struct.Struct(f"<{code}")
    for name, code in {
        "UINT8": "B", "INT8": "b", "UINT16": "H", "INT16": "h", "UINT32": "I", "INT32": "i", "UINT64": "Q",
        "INT64": "q", "FLOAT32": "f", "FLOAT64": "d", "BOOL": "?",
    }.items()
}  # fmt: skip
_RETIRED_TYPES = {4: "Q4_2", 5: "Q4_3", 31: "Q4_0_4_4", 32: "Q4_0_4_8", 33: "Q4_0_8_8", 36: "IQ4_NL_4_4"}
_CUT_SHORT = "the file is damaged or only partly downloaded; fetch it again"


class Placement(NamedTuple):
    """A tensor's entry in the header. `start` counts from the start of the file, and `shape` is in NumPy's order."""

    name: str
    type: TensorType
    shape: tuple[int, ...]
    start: int

    @property
    def stop(self) -> int:
        return self.start + math.prod(self.shape[:-1]) * row_bytes(self.type, self.shape[-1])


class Encoded(bytes):
    """A metadata value as a file holds it, after the number of its type."""


class Strings(Sequence[str]):
    """An array of strings, decoded on first use. `encoded` is the array as the file holds it."""

    def __init__(self, encoded: bytes, count: int) -> None:
        self.encoded = encoded
        self._count = count

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Any) -> Any:
        return self._decoded[index]

    def __iter__(self) -> Iterator[str]:
        return iter(self._decoded)

    def __eq__(self, other: object) -> bool:
        return self._decoded == other

    @cached_property
    def _decoded(self) -> list[str]:
        data = self.encoded
        length_at = _U64.unpack_from
        stop = 0
        decoded = []
        for _ in range(self._count):
            start = stop + 8
            stop = start + length_at(data, stop)[0]
            decoded.append(data[start:stop].decode("utf-8", "replace"))
        return decoded


def parse_header(file: OpenFile) -> tuple[dict[str, Any], list[Placement]]:
    """The metadata and tensors of a file that starts with `MAGIC`."""
    cursor = _Cursor(file)
    version = cursor.number(_U32)
    if version not in _VERSIONS:
        swapped = int.from_bytes(_U32.pack(version), "big") in _VERSIONS
        cause = "says that the file is big-endian" if swapped else f"is {version}"
        cursor.fail(cause, "only little-endian files of versions 2 and 3 can be read")
    cursor.field = "the tensor count"
    tensor_count = cursor.count(MAX_TENSORS)
    cursor.field = "the metadata count"
    metadata = _read_metadata(cursor, cursor.count(MAX_KEYS))

    cursor.field = "general.alignment"
    alignment = metadata.get(cursor.field, ALIGNMENT)
    if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
        cursor.fail(f"must be a power of two, not {alignment!r:.40}")
    relative = [_read_placement(cursor, number, alignment) for number in range(tensor_count)]
    origin = cursor.position + -cursor.position % alignment
    placements = [place._replace(start=origin + place.start) for place in relative]
    _check_extents(cursor, placements, file.size)
    return metadata, placements


def encoded_metadata(file: OpenFile) -> dict[str, Encoded]:
    """The metadata of a file that `parse_header` took, for a copy that keeps each value's type and bytes."""
    cursor = _Cursor(file)
    cursor.take(_U32.size + _U64.size)  # the version and the tensor count
    encoded = {}
    for _ in range(cursor.count(MAX_KEYS)):
        key = cursor.string(MAX_NAME_BYTES)
        start = cursor.position
        cursor.value(cursor.number(_U32))
        encoded[key] = Encoded(file.read(start, cursor.position - start))
    return encoded


class _Cursor:
    """A position in the file, and the name of the field there for error messages."""

    def __init__(self, file: OpenFile) -> None:
        self._file = file
        self._stream = file.stream()
        self._items_left = MAX_ITEMS
        self._arrays_left = MAX_INNER_ARRAYS
        self.position = self._stream.seek(len(MAGIC))
        self.field = "the version"

    def fail(self, cause: str, advice: str = "the file is damaged; fetch or convert it again") -> NoReturn:
        raise ModelError(f"{self._file.path}: {self.field} {cause}: {advice}")

    def take(self, size: int) -> bytes:
        self.position += size
        if self.position > self._file.size:
            self.fail("runs past the end of the file", _CUT_SHORT)
        return self._stream.read(size)

    def number(self, layout: struct.Struct) -> Any:
        return layout.unpack(self.take(layout.size))[0]

    def count(self, limit: int, layout: struct.Struct = _U64, unit: str = "entries") -> int:
        if (count := self.number(layout)) > limit:
            self.fail(f"claims {count:,} {unit}, and the limit is {limit:,}")
        return count

    def string(self, limit: int) -> str:
        return str(self.take(self.count(limit, unit="bytes")), "utf-8", "replace")

    def value(self, kind: int, depth: int = 0) -> Any:
        if kind == ValueType.STRING:
            return self.string(MAX_STRING_BYTES)
        if kind != ValueType.ARRAY:
            return self.number(self._layout(kind))
        item_kind = self.number(_U32)
        if item_kind == ValueType.STRING:
            return self._strings()
        if item_kind != ValueType.ARRAY:
            layout = self._layout(item_kind)
            return np.frombuffer(self.take(self.number(_U64) * layout.size), layout.format)
        if depth + 1 == MAX_ARRAY_DEPTH:
            self.fail(f"nests arrays more than {MAX_ARRAY_DEPTH} deep")
        count = self.count(self._arrays_left)
        self._arrays_left -= count
        return [self.value(item_kind, depth + 1) for _ in range(count)]

    def _layout(self, kind: int) -> struct.Struct:
        if kind not in NUMBERS:
            self.fail(f"has the unknown value type {kind}")
        return NUMBERS[ValueType(kind)]

    def _strings(self) -> Strings:
        count = self.count(self._items_left)
        self._items_left -= count
        length_at = _U64.unpack_from
        stop = self.position
        left = count
        while left:
            window = self._file.read(stop, _WINDOW_BYTES)
            at = 0
            with suppress(struct.error, OverflowError):  # the next length lies beyond the window
                while left:  # nearly all the time that opening a file takes
                    at += length_at(window, at)[0] + 8
                    left -= 1
            if not at:
                self.fail("runs past the end of the file", _CUT_SHORT)
            stop += at
        return Strings(self.take(stop - self.position), count)


def _read_metadata(cursor: _Cursor, count: int) -> dict[str, Any]:
    metadata: dict[str, Any] = {}
    for number in range(count):
        cursor.field = f"the name of metadata key {number}"
        key = cursor.string(MAX_NAME_BYTES)
        cursor.field = f"metadata key {key!r}"
        if key in metadata:
            cursor.fail("appears twice")
        metadata[key] = cursor.value(cursor.number(_U32))
    return metadata


def _read_placement(cursor: _Cursor, number: int, alignment: int) -> Placement:
    cursor.field = f"the name of tensor {number}"
    name = cursor.string(MAX_NAME_BYTES)
    cursor.field = f"tensor {name!r}"
    axes = cursor.count(_MAX_AXES, _U32, "dimensions")
    shape = tuple(reversed([cursor.number(_U64) for _ in range(axes)])) or (1,)
    kind = cursor.number(_U32)
    offset = cursor.number(_U64)
    if kind not in BLOCK_SIZES:
        label = _RETIRED_TYPES.get(kind, f"number {kind}")
        cursor.fail(f"has the unsupported weight type {label}", "use another quantisation, such as Q4_K_M or Q8_0")
    kind = TensorType(kind)
    if 0 in shape:
        cursor.fail(f"has a zero dimension in its shape {list(shape)}")
    if shape[-1] % (block := BLOCK_SIZES[kind][0]):
        cursor.fail(f"has rows of {shape[-1]} values, which {kind.name} blocks of {block} cannot hold")
    if offset % alignment:
        cursor.fail(f"has the offset {offset}, which is no multiple of the alignment {alignment}")
    return Placement(name, kind, shape, offset)


def _check_extents(cursor: _Cursor, placements: list[Placement], size: int) -> None:
    taken = 0
    for place in sorted(placements, key=lambda place: place.start):
        cursor.field = f"tensor {place.name!r}"
        if place.stop > size:
            cursor.fail(f"has an offset and size that end at byte {place.stop:,} of only {size:,}", _CUT_SHORT)
        if place.start < taken:
            cursor.fail("has an offset inside the tensor before it")
        taken = place.stop
