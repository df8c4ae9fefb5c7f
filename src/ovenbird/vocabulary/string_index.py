"""Finding a string's place in a long list, without making a Python object for each entry.

Dictionaries of a large model's tokens and merges take several times as long to build as this does: a sorted
array of hashes over the bytes as the file holds them.
"""

from bisect import bisect_left
from collections.abc import Sequence
from typing import Any

import numpy as np

from ovenbird.formats.gguf_header import Strings

_WORD = 8  # also the size of the length that comes before each string in a file
_MODULUS = 2_147_483_587
_HASHED_BYTES = 256


class StringIndex(Sequence[str]):
    """A list of strings with a hash index, to find the place of one."""

    def __init__(self, strings: Sequence[str]) -> None:
        data, starts, lengths = (isinstance(strings, Strings) and _in_place(strings)) or _packed(strings)
        self.data = data  # each string's UTF-8 follows a zero byte
        self._starts = starts.data
        self._ends = (starts + lengths).data
        hashes = _hash_all(data, starts, np.minimum(lengths, _HASHED_BYTES))
        self._entries = np.sort(hashes << np.uint64(32) | np.arange(len(starts), dtype=np.uint64)).data

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, place: Any) -> Any:
        return self.data[self._starts[place] : self._ends[place]].decode(errors="replace")

    def find(self, string: str) -> int | None:
        """The first place of the string, if it has one."""
        wanted = string.encode(errors="replace")
        entries = self._entries
        hashed = int.from_bytes(wanted[:_HASHED_BYTES], "little") % _MODULUS
        at = bisect_left(entries, hashed << 32)
        while at < len(entries) and entries[at] >> 32 == hashed:
            place = entries[at] & 0xFFFFFFFF
            if self.data[self._starts[place] : self._ends[place]] == wanted:
                return place
            at += 1
        return None


Layout = tuple[bytes, np.ndarray, np.ndarray]  # the bytes, with a word to spare; each string's start; its length


def _in_place(strings: Strings) -> Layout | None:
    """A string starts where the zeros of its length end. None if that guess does not add up, as with an empty one."""
    data = b"".join([strings.encoded, bytes(_WORD)])
    is_zero = np.frombuffer(data, np.uint8) == 0
    starts = np.flatnonzero(is_zero[_WORD - 3 : -3] & is_zero[_WORD - 1 : -1] & ~is_zero[_WORD:]) + _WORD
    lengths = np.diff(starts, append=len(data)) - _WORD
    adds_up = len(starts) == len(strings) and starts[:1].tolist() == [_WORD]
    return (data, starts, lengths) if adds_up and np.array_equal(_words(data)[starts - _WORD], lengths) else None


def _packed(strings: Sequence[str]) -> Layout:
    encoded = [string.encode() for string in strings]
    lengths = np.fromiter(map(len, encoded), np.int64, len(encoded))
    return b"\0".join([b"", *encoded, bytes(_WORD)]), np.cumsum(lengths + 1) - lengths, lengths


def _words(data: bytes) -> np.ndarray:
    """The 64-bit number that starts at each byte."""
    return np.ndarray(len(data) - _WORD + 1, "<u8", data, strides=1)


def _hash_all(data: bytes, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Each string as a little-endian number, modulo `_MODULUS`."""
    words = _words(data)
    modulus = np.uint64(_MODULUS)
    masks = np.array([(1 << 8 * count) - 1 for count in range(_WORD + 1)], np.uint64)
    hashes = np.zeros(len(starts), np.uint64)
    places = np.arange(len(starts))
    for offset in range(0, _HASHED_BYTES, _WORD):
        places = places[lengths[places] > offset]
        word = words[starts[places] + offset] & masks[np.minimum(lengths[places] - offset, _WORD)]
        hashes[places] = (hashes[places] + word % modulus * np.uint64(pow(256, offset, _MODULUS))) % modulus
    return hashes
