"""Checked access to the tables of an untrusted flatbuffer, by slot number. The library would need the file mapped."""

import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ovenbird.base.errors import ModelError
from ovenbird.formats.open_file import FileRange

UINT8 = struct.Struct("<B")
UINT32 = struct.Struct("<I")
UINT64 = struct.Struct("<Q")
_UINT16 = struct.Struct("<H")
_INT32 = struct.Struct("<i")
_MAX_TEXT_BYTES = 1024
_MAX_AXES = 8


def damaged(source: object, problem: str) -> ModelError:
    return ModelError(f"{source} is cut short or damaged: {problem}; download or export it again")


@contextmanager
def reading(source: object, part: str) -> Iterator[None]:
    """Nothing is verified ahead, so a bad offset shows as one of these errors where it is followed."""
    try:
        yield
    except (struct.error, IndexError, TypeError, ValueError) as error:
        raise damaged(source, f"{part} cannot be read ({error})") from error


class Record:
    """One table of a flatbuffer. A slot that is absent reads as zero or as empty.

    A table begins with the distance back to its vtable: two sizes, then the place of each slot within the table.
    """

    def __init__(self, data: FileRange, pointer: int = 0) -> None:
        self._data = data
        self._start = self._follow(pointer)
        self._vtable = self._start - self._read(_INT32, self._start)
        self._vtable_bytes = self._read(_UINT16, self._vtable)

    def number(self, slot: int, kind: struct.Struct = UINT32) -> int:
        place = self._place(slot)
        return self._read(kind, place) if place else 0

    def child(self, slot: int) -> "Record":
        if not (place := self._place(slot)):
            raise ValueError("a table is missing")
        return Record(self._data, place)

    def children(self, slot: int, most: int | None = None) -> Sequence["Record"]:
        return _Records(self._data, self._vector(slot, 4, most))

    def content(self, slot: int, most: int | None = None) -> FileRange:
        places = self._vector(slot, 1, most)
        return self._data[places.start : places.stop]

    def text(self, slot: int) -> str:
        return self.content(slot, _MAX_TEXT_BYTES).read().decode()

    def shape(self, slot: int) -> tuple[int, ...]:
        places = self._vector(slot, 4, _MAX_AXES)
        return struct.unpack(f"<{len(places)}i", self._data[places.start : places.stop].read())

    def _read(self, kind: struct.Struct, place: int) -> int:
        if not 0 <= place <= len(self._data) - kind.size:
            raise ValueError("an offset leads outside it")
        return kind.unpack(self._data.file.read(self._data.start + place, kind.size))[0]

    def _follow(self, pointer: int) -> int:
        return pointer + self._read(UINT32, pointer)

    def _place(self, slot: int) -> int:
        """Where a slot's value lies, or 0 if it is absent."""
        entry = 4 + 2 * slot
        offset = self._read(_UINT16, self._vtable + entry) if entry < self._vtable_bytes else 0
        return self._start + offset if offset else 0

    def _vector(self, slot: int, item_bytes: int, most: int | None) -> range:
        """Where each item lies."""
        if not (place := self._place(slot)):
            return range(0)
        head = self._follow(place)
        count = self._read(UINT32, head)
        start = head + UINT32.size
        if start + count * item_bytes > len(self._data):
            raise ValueError("a list runs past the end")
        if most is not None and count > most:
            raise ValueError(f"a list has {count:,} entries, and the limit is {most:,}")
        return range(start, start + count * item_bytes, item_bytes)


class _Records(Sequence):
    """Opened one at a time, since a graph has a hundred thousand tensors and few of them matter."""

    def __init__(self, data: FileRange, pointers: range) -> None:
        self._data = data
        self._pointers = pointers

    def __len__(self) -> int:
        return len(self._pointers)

    def __getitem__(self, index: int) -> Record:  # type: ignore[override]
        return Record(self._data, self._pointers[index])
