"""A model's file that is still on a server, of which only the header is fetched."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ovenbird.base.errors import ModelError
from ovenbird.formats.open_file import OpenFile

MAX_HEADER_BYTES = 256 << 20

_FIRST_BYTES = 64 << 10
_DOUBLED_FROM_BYTES = 512 << 10
_SMALL_TENSOR_BYTES = 1 << 10
_BLOCK_BYTES = 16 << 10
_CONTENT_RANGE = re.compile(r"bytes (\d{1,19})-\d+/(\d{1,19})")


class NetworkError(ModelError):
    """A server cannot be reached, or does not give what it is asked for. That says nothing about the model."""


class NotFoundError(NetworkError):
    """The hub or the registry has no model of that name, or hides it."""


class Part(NamedTuple):
    """Some of a file's bytes. `size` is the whole file's, if the server says; unless `is_ranged`, it sent them all."""

    content: bytes
    size: int | None
    is_ranged: bool


class RemoteFile(OpenFile):
    """An `OpenFile` whose header is fetched as it is read.

    Once `header_size` is set, what lies beyond it is weights. Small ones, such as RoPE's factors, are fetched too.
    Large ones read as zeros, and `was_guessed` then says that whatever was concluded from them may be wrong.
    `fetch` takes a start and a stop, and `listed_size` is for a server that gives no size.
    """

    def __init__(self, name: str, listed_size: int, fetch: Callable[[int, int], Part]) -> None:
        self.path = Path(name)
        self.header_size: int | None = None
        self.was_guessed = False
        self._is_cache_entry = False
        self._fetch = fetch
        first = fetch(0, _FIRST_BYTES)
        self.size = first.size or listed_size
        self._start = first.content
        self._is_ranged = first.is_ranged
        self._blocks: dict[int, bytes] = {}

    def check_unchanged(self) -> None:
        pass

    def _fill(self, target: memoryview, start: int) -> None:
        stop = start + len(target)
        if stop > len(self._start) and (self.header_size is None or start < self.header_size):
            self._extend(stop)
        if stop <= len(self._start):
            target[:] = self._start[start:stop]
        elif self._is_ranged and len(target) <= _SMALL_TENSOR_BYTES:
            first = start - start % _BLOCK_BYTES
            if first not in self._blocks:
                self._blocks[first] = self._exactly(first, first + _BLOCK_BYTES + _SMALL_TENSOR_BYTES)
            target[:] = self._blocks[first][start - first : stop - first]
        else:
            self.was_guessed = True
            target[:] = bytes(len(target))

    def _extend(self, stop: int) -> None:
        """A header's length may be known only at its end, so the requests for a long one grow as it does."""
        if stop > MAX_HEADER_BYTES:
            raise ModelError(f"the header of {self.path} is over the limit of {MAX_HEADER_BYTES >> 20} MiB")
        ahead = stop if stop > _DOUBLED_FROM_BYTES else _BLOCK_BYTES
        self._start += self._exactly(len(self._start), max(stop, self.header_size or stop + ahead))

    def _exactly(self, start: int, stop: int) -> bytes:
        stop = min(stop, self.size)
        content = self._fetch(start, stop).content
        if len(content) != stop - start:
            raise NetworkError(f"cannot download {self.path}: it is shorter than its server says; try again")
        return content


def read_range(response: Any, start: int, stop: int) -> Part:
    """From httpx's streamed response to a request for that range."""
    ranged = _CONTENT_RANGE.fullmatch(response.headers.get("content-range", ""))
    size = int(ranged[2] if ranged else response.headers.get("content-length", 0))
    return Part(b"".join(pieces_from(response, start, stop)), size or None, bool(ranged))


def pieces_from(response: Any, start: int, stop: int) -> Iterator[bytes]:
    """The bytes from `start` to `stop` of a file, even from a server that ignores the range and sends it all."""
    ranged = _CONTENT_RANGE.fullmatch(response.headers.get("content-range", ""))
    position = int(ranged[1]) if ranged else 0
    if position > start:
        raise NetworkError(f"{response.url.host} sent another part of a file than the one that was asked for")
    for piece in response.iter_bytes():
        if wanted := piece[max(0, start - position) : stop - position]:
            yield wanted
        position += len(piece)
        if position >= stop:
            return
