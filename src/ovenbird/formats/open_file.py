"""The one way to read a model's files.

Anyone may `cp` over a file while it is open. A map of it would then show another model's weights, or raise SIGBUS
while the file is cut short. So a user's file is never mapped: it is read with `pread`, and checked after each read.
"""

import hashlib
import io
import mmap
import os
import stat
import time
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ovenbird.base.disk_cache import DiskCache, cache_key
from ovenbird.base.errors import ModelChangedError, ModelError
from ovenbird.base.pread import pread_into
from ovenbird.base.progress import reporter

PIECE_BYTES = 4 << 20  # of anything large that is read through once

_LFS_POINTER = b"version https://git-lfs"
_HASHED_IN_A_MOMENT = 1 << 30
_COARSEST_FILE_CLOCK_NS = 2_000_000_000
_STREAM_BUFFER_BYTES = 64 << 10
_SAMPLES = 16
_SAMPLE_BYTES = 256


class OpenFile:
    """A file that is held open. Each read gives what it had when it was opened, or raises `ModelChangedError`.

    Native code may read `descriptor` too. It sets `read_failed` if it cannot, and its caller then calls
    `check_unchanged`. `cache` remembers the digest between runs.
    """

    def __init__(self, path: Path, cache: DiskCache | None = None) -> None:
        self.path = path
        self.read_failed = np.zeros(1, np.int32)
        self._cache = cache
        # The cache never writes into an entry, though it touches one to note its use.
        self._is_cache_entry = cache is not None and cache.holds(path)
        try:
            if not stat.S_ISREG(path.stat().st_mode):  # opening a pipe would wait for ever
                raise ModelError(f"{path} is not a regular file")
            self.descriptor = os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
        except OSError as error:
            _pass_on_alarm(error)
            raise ModelError(f"cannot read {path}: {error.strerror}") from error
        weakref.finalize(self, os.close, self.descriptor).atexit = False
        self._status = os.fstat(self.descriptor)
        self._checked_ctime = self._status.st_ctime_ns
        self.size = self._status.st_size
        if not self.size:
            raise ModelError(f"{path} is empty; fetch it again")
        self._first_sample = self._sample()
        if self.starts_with(_LFS_POINTER):
            raise ModelError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull` to fetch it")

    @property
    def whole(self) -> "FileRange":
        return FileRange(self, 0, self.size)

    def content(self) -> "FileRange | np.ndarray":
        """All the bytes, for tensors to be cut from. An entry of our own cache is safe to map."""
        if self._is_cache_entry:
            return np.frombuffer(mmap.mmap(self.descriptor, 0, access=mmap.ACCESS_READ), np.uint8)
        return self.whole

    def starts_with(self, prefix: bytes) -> bool:
        return self.read(0, len(prefix)) == prefix

    def read(self, start: int, size: int) -> bytes:
        """Up to `size` bytes: fewer if the file, as it was opened, ends first."""
        content = bytearray(max(0, min(size, self.size - start)))
        self.read_into(memoryview(content), start)
        return bytes(content)

    def read_into(self, target: memoryview, start: int) -> None:
        self._fill(target, start)
        self.check_unchanged()  # a writer sets the file's time first, so no write goes unnoticed

    def stream(self) -> io.BufferedReader:
        """A buffered reader with a position of its own, for formats that are many small fields."""
        return io.BufferedReader(_Stream(self), _STREAM_BUFFER_BYTES)

    def check_unchanged(self) -> None:
        """Raise `ModelChangedError` if the file was written to since it was opened. It takes a microsecond."""
        if not self._is_cache_entry and self._was_written():
            raise self._changed()
        if self.read_failed[0]:
            raise ModelChangedError(f"{self.path} can no longer be read; check its disk, and open the model again")

    def changed(self) -> bool:
        """Whether `check_unchanged` would raise."""
        try:
            self.check_unchanged()
        except ModelChangedError:
            return True
        return False

    @cached_property
    def digest(self) -> str:
        """The SHA-256 of the content, remembered in the cache for as long as the file is untouched."""
        status = self._status
        # A file written this very moment could change again and keep its times.
        if self._cache is None or time.time_ns() - status.st_ctime_ns < _COARSEST_FILE_CLOCK_NS:
            return self._hash().hex()
        return self._cache.remember("digests", cache_key(*_identity(status)), self._hash).hex()

    def _fill(self, target: memoryview, start: int) -> None:
        done = 0
        while done < len(target):
            try:
                count = pread_into(self.descriptor, target[done:], start + done)
            except OSError as error:
                _pass_on_alarm(error)
                raise ModelChangedError(f"cannot read {self.path}: {error.strerror}") from error
            if not count:
                raise self._changed()
            done += count

    def _was_written(self) -> bool:
        try:
            now = os.fstat(self.descriptor)
        except OSError as error:  # a network's file that another machine has replaced
            _pass_on_alarm(error)
            return True
        if now.st_size != self.size or now.st_mtime_ns != self._status.st_mtime_ns:
            return True
        # `cp -p` can leave both as they were. It moves the ctime, but so do a rename and `chmod`.
        if now.st_ctime_ns != self._checked_ctime:
            if self._sample() != self._first_sample:
                return True
            self._checked_ctime = now.st_ctime_ns
        return False

    def _sample(self) -> bytearray:
        """Bytes from all over the file: enough to tell one model from another."""
        length = min(_SAMPLE_BYTES, self.size)
        sample = bytearray(_SAMPLES * length)
        for index in range(_SAMPLES):
            target = memoryview(sample)[index * length : (index + 1) * length]
            self._fill(target, (self.size - length) * index // (_SAMPLES - 1))
        return sample

    def _changed(self) -> ModelChangedError:
        return ModelChangedError(
            f"{self.path} was written to while the model was open; open it again. To replace a model that is in "
            "use, rename the new file over it"
        )

    def _hash(self) -> bytes:
        digest = hashlib.sha256()
        report = reporter(f"Reading {self.path.name}")
        done = 0
        for piece in self.whole.pieces():
            digest.update(piece)
            done += len(piece)
            if self.size > _HASHED_IN_A_MOMENT:
                report(done, self.size)
        return digest.digest()


@dataclass(frozen=True, eq=False)
class FileRange:
    """Bytes of an open file that have not been read. It has a length and can be sliced, as they could."""

    file: OpenFile
    start: int
    stop: int

    def __len__(self) -> int:
        return self.stop - self.start

    def __getitem__(self, part: slice) -> "FileRange":
        start, stop, _ = part.indices(len(self))
        return FileRange(self.file, self.start + start, self.start + max(start, stop))

    def read(self) -> bytes:
        return self.file.read(self.start, len(self))

    def read_array(self) -> np.ndarray:
        content = np.empty(len(self), np.uint8)
        self.file.read_into(content.data, self.start)
        return content

    def pieces(self) -> Iterator[memoryview]:
        """The bytes, a few megabytes at a time. Each piece overwrites the one before."""
        buffer = memoryview(bytearray(min(PIECE_BYTES, len(self))))
        for start in range(self.start, self.stop, PIECE_BYTES):
            piece = buffer[: self.stop - start]
            self.file.read_into(piece, start)
            yield piece


class FileStamp:
    """What a path named at one moment, to tell later whether it still does."""

    def __init__(self, path: Path) -> None:
        self._path = path.absolute()
        self._identity = self._look()

    def changed(self) -> bool:
        """Whether the file was touched, overwritten or renamed over. Deleting it leaves nothing newer to open."""
        return self._look() not in (self._identity, None)

    def _look(self) -> tuple[int, ...] | None:
        try:
            return _identity(self._path.stat())
        except OSError as error:
            _pass_on_alarm(error)
            return None


def _pass_on_alarm(error: OSError) -> None:
    """A signal handler's `TimeoutError` is an `OSError` too, but has no number and says nothing about the file."""
    if error.errno is None:
        raise error


def _identity(status: os.stat_result) -> tuple[int, ...]:
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


class _Stream(io.RawIOBase):
    def __init__(self, file: OpenFile) -> None:
        self._file = file
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origin = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._file.size}[whence]
        if origin + offset < 0:
            raise OSError("a position before the start of the file")
        self._position = origin + offset
        return self._position

    def readinto(self, target: Any) -> int:
        count = max(0, min(len(target), self._file.size - self._position))
        self._file.read_into(memoryview(target)[:count], self._position)
        self._position += count
        return count
