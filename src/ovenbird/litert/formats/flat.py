"""Checked access to the tables of an untrusted flatbuffer, by slot number."""

import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from flatbuffers import number_types
from flatbuffers.table import Table

from ovenbird.base.errors import ModelError

UINT8, UINT32, UINT64 = number_types.Uint8Flags, number_types.Uint32Flags, number_types.Uint64Flags
_MAX_TEXT_BYTES = 1024
_MAX_AXES = 8


def damaged(source: object, problem: str) -> ModelError:
    return ModelError(f"{source} is cut short or damaged: {problem}; download or export it again")


@contextmanager
def reading(source: object, part: str) -> Iterator[None]:
    """The library has no verifier, so a bad offset shows as one of these errors where it is followed."""
    try:
        yield
    except (struct.error, IndexError, TypeError, ValueError) as error:
        raise damaged(source, f"{part} cannot be read ({error})") from error


class Record:
    """One table. A slot that is absent reads as zero or as empty."""

    def __init__(self, data: memoryview, pointer: int = 0) -> None:
        self._data = data
        self._table = Table(data, Table(data, 0).Indirect(pointer))

    def number(self, slot: int, kind: type = UINT32) -> int:
        return self._table.GetSlot(_field(slot), 0, kind)

    def child(self, slot: int) -> "Record":
        offset = self._table.Offset(_field(slot))
        if not offset:
            raise ValueError("a table is missing")
        return Record(self._data, self._table.Pos + offset)

    def children(self, slot: int, most: int | None = None) -> Sequence["Record"]:
        return _Records(self._data, self._vector(slot, 4, most))

    def content(self, slot: int, most: int | None = None) -> memoryview:
        places = self._vector(slot, 1, most)
        return self._data[places.start : places.stop]

    def text(self, slot: int) -> str:
        return str(self.content(slot, _MAX_TEXT_BYTES), "utf-8")

    def shape(self, slot: int) -> tuple[int, ...]:
        return tuple(self._table.Get(number_types.Int32Flags, place) for place in self._vector(slot, 4, _MAX_AXES))

    def _vector(self, slot: int, item_bytes: int, most: int | None) -> range:
        """Where each item lies."""
        offset = self._table.Offset(_field(slot))
        start, count = (self._table.Vector(offset), self._table.VectorLen(offset)) if offset else (0, 0)
        if start + count * item_bytes > len(self._data):
            raise ValueError("a list runs past the end")
        if most is not None and count > most:
            raise ValueError(f"a list has {count:,} entries, and the limit is {most:,}")
        return range(start, start + count * item_bytes, item_bytes)


class _Records(Sequence):
    """Opened one at a time, since a graph has a hundred thousand tensors and few of them matter."""

    def __init__(self, data: memoryview, pointers: range) -> None:
        self._data, self._pointers = data, pointers

    def __len__(self) -> int:
        return len(self._pointers)

    def __getitem__(self, index: int) -> Record:  # type: ignore[override]
        return Record(self._data, self._pointers[index])


def _field(slot: int) -> int:
    """A slot's place in the table of offsets, which begins with two sizes."""
    return 4 + 2 * slot
