"""The faults of WAV and Ogg files that FFmpeg passes over without a sign."""

import re
from typing import BinaryIO

_UNKNOWN_RIFF_SIZE = 0x7FFF0000  # a program that writes to a pipe claims about 2 or 4 GB
_RIFF_SLACK = 64  # some writers count the header twice
_TRAILER = re.compile(rb"\0?(?:ID3|TAG|APETAGEX|[A-Za-z_][\w ]{3}(....))", re.DOTALL)
_LEAST_UNREAD = 2048
_OGG_HEADER = 27
_MAX_OGG_PAGE_BYTES = _OGG_HEADER + 255 + 255 * 255


def understates_wav(file: BinaryIO, last_byte: int, size: int) -> bool:
    """Whether samples follow the last that the header owns to, as when a recorder has crashed."""
    if not last_byte or size - last_byte < _LEAST_UNREAD or _read(file, 0, 4) != b"RIFF":
        return False
    trailer = _TRAILER.match(_read(file, last_byte, 9))
    return not trailer or int.from_bytes(trailer[1] or b"", "little") > size - last_byte


def is_cut_wav(file: BinaryIO, size: int) -> bool:
    header = _read(file, 0, 8)
    return header[:4] == b"RIFF" and size + _RIFF_SLACK < int.from_bytes(header[4:], "little") < _UNKNOWN_RIFF_SIZE


def is_cut_ogg(file: BinaryIO, size: int) -> bool:
    if _read(file, 0, 4) != b"OggS":
        return False
    tail = _read(file, max(0, size - _MAX_OGG_PAGE_BYTES), _MAX_OGG_PAGE_BYTES)
    page = tail[max(0, tail.rfind(b"OggS\0")) :]
    if len(page) < _OGG_HEADER:
        return True
    body = _OGG_HEADER + page[_OGG_HEADER - 1]
    return len(page) < body + sum(page[_OGG_HEADER:body])


def _read(file: BinaryIO, start: int, count: int) -> bytes:
    file.seek(start)
    return file.read(count)
