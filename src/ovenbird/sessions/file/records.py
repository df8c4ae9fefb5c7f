"""The framing of a saved session: a signature, a version, and checksummed records up to an empty one."""

import struct
import zlib
from typing import BinaryIO

from ovenbird.base.errors import StateError

SIGNATURE = b"OVENBIRD SESSION"
VERSION = 3
_WORD = struct.Struct("<I")
_LENGTH = struct.Struct("<Q")
_PIECE = 16 << 20  # a length in the file is only a claim: memory is taken as the bytes really arrive


class RecordWriter:
    """A writer of a session file's checksummed records."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._checksum = 0
        self._put(SIGNATURE + _WORD.pack(VERSION))

    def write(self, *parts: bytes | memoryview) -> None:
        self._put(_LENGTH.pack(sum(map(len, parts))))
        for part in parts:
            self._put(part)
        self._send(_WORD.pack(self._checksum))

    def _put(self, data: bytes | memoryview) -> None:
        self._checksum = zlib.crc32(data, self._checksum)
        self._send(data)

    def _send(self, data: bytes | memoryview) -> None:
        while data:  # an unbuffered file may take only a part
            written = self._file.write(data)
            data = b"" if written is None else data[written:]


class RecordReader:
    """A reader of a session file's checksummed records."""

    def __init__(self, file: BinaryIO, name: str) -> None:
        self._file = file
        self.name = name
        self._checksum = 0
        signature = self._receive(len(SIGNATURE))
        if signature != SIGNATURE:
            raise StateError(f"{name} is not a saved session; Session.save writes one")
        self._checksum = zlib.crc32(signature)
        (version,) = _WORD.unpack(self._take(_WORD.size))
        if not 1 <= version <= VERSION:
            raise StateError(
                f"{name} has format version {version}, and this one reads up to {VERSION}; upgrade Ovenbird"
            )

    def damaged(self, cause: str) -> StateError:
        return StateError(f"{self.name} is damaged: {cause}; restore it from a copy, or start a new session")

    def read(self, most: int) -> bytes:
        (length,) = _LENGTH.unpack(self._take(_LENGTH.size))
        if length > most:
            raise self.damaged(f"a record claims {length:,} bytes, where there can be at most {most:,}")
        content = self._take(length)
        expected = self._checksum
        if self._take(_WORD.size) != _WORD.pack(expected):
            raise self.damaged("a checksum is wrong")
        self._checksum = expected  # a CRC that took in its own value would forget all that came before
        return content

    def _take(self, size: int) -> bytes:
        data = self._receive(size)
        if len(data) < size:
            raise self.damaged("it ends too soon")
        self._checksum = zlib.crc32(data, self._checksum)
        return data

    def _receive(self, size: int) -> bytes:
        pieces = []
        while size and (piece := self._file.read(min(size, _PIECE))):
            pieces.append(piece)
            size -= len(piece)
        return b"".join(pieces)
