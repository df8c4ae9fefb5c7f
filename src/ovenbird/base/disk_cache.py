"""One disk cache for machine code, compiled models and whatever else can be made again."""

import hashlib
import io
import logging
import os
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from ovenbird.base.files import PARTIAL_SUFFIX, atomic_path

log = logging.getLogger(__name__)

SIZE_LIMIT = 32 << 30
_ABANDONED_AFTER_SECONDS = 3600
_CHECKSUM_BYTES = 4


def cache_key(*parts: object) -> str:
    """A file name that changes whenever the `repr` of any part does."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:40]


def in_memory(write: Callable[[BinaryIO], object]) -> np.ndarray:
    write(memory := io.BytesIO())
    return np.frombuffer(memory.getbuffer(), np.uint8)


@dataclass(frozen=True)
class Entry:
    kind: str
    path: Path
    size: int
    last_used: float


class DiskCache:
    """Entries are `<folder>/<kind>/<key>.entry`: the content, then its CRC-32.

    Nothing here raises for a damaged entry or a disk that is full or read-only: the first is a miss and the others
    are warnings.
    """

    def __init__(self, folder: Path, limit: int = SIZE_LIMIT) -> None:
        self.folder = folder
        self._limit = limit
        self._warned = False

    def load(self, kind: str, key: str) -> np.ndarray | None:
        """The entry's bytes, mapped read-only from the start of a page; None if it is absent or damaged."""
        path = self._path(kind, key)
        try:
            stored = np.memmap(path, mode="r")
        except (OSError, ValueError):
            return None
        content = stored[:-_CHECKSUM_BYTES]
        if _checksum(content) != stored[-_CHECKSUM_BYTES:].tobytes():
            log.warning("%s is damaged and will be made again", path)
            return None
        with suppress(OSError):
            os.utime(path)
        return content

    def store(self, kind: str, key: str, write: Callable[[BinaryIO], object]) -> bool:
        """Keep what `write` puts in the file that it is given. Returns whether that worked."""
        path = self._path(kind, key)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with atomic_path(path) as partial, partial.open("wb") as file:
                write(file)
                file.flush()
                file.write(_checksum(np.memmap(partial, mode="r")))
            self.trim(keep=path)
        except OSError as error:
            if not self._warned:
                log.warning("cannot write to the cache in %s (%s); the next start will be slower", self.folder, error)
            self._warned = True
            return False
        return True

    def remember(self, kind: str, key: str, make: Callable[[], bytes]) -> bytes:
        """A small entry's content, made and stored if it is not there yet."""
        if (stored := self.load(kind, key)) is not None:
            return stored.tobytes()
        content = make()
        self.store(kind, key, lambda file: file.write(content))
        return content

    def obtain(self, kind: str, key: str, write: Callable[[BinaryIO], object]) -> np.ndarray:
        """A large entry's bytes, written if they are not there yet: mapped, or in memory if they cannot be kept."""
        content = self.load(kind, key)
        if content is None and self.store(kind, key, write):
            content = self.load(kind, key)
        return in_memory(write) if content is None else content

    def entries(self) -> list[Entry]:
        """Every entry, least recently used first. Other files in the folder are not ours to touch."""
        return self._find("*/*.entry")

    def clear(self) -> None:
        for entry in self.entries() + self._find(f"*/.*{PARTIAL_SUFFIX}"):
            entry.path.unlink(missing_ok=True)

    def trim(self, keep: Path) -> None:
        """Evict past the size limit, and sweep up after writers that were killed."""
        for entry in self._find(f"*/.*{PARTIAL_SUFFIX}"):
            if time.time() - entry.last_used > _ABANDONED_AFTER_SECONDS:
                entry.path.unlink(missing_ok=True)
        entries = self.entries()
        excess = sum(entry.size for entry in entries) - self._limit
        for entry in entries:
            if excess > 0 and entry.path != keep:
                entry.path.unlink(missing_ok=True)
                excess -= entry.size

    def _find(self, pattern: str) -> list[Entry]:
        found = []
        for path in self.folder.glob(pattern):
            with suppress(OSError):  # another process evicted it
                status = path.stat()
                found.append(Entry(path.parent.name, path, status.st_size, status.st_mtime))
        return sorted(found, key=lambda entry: entry.last_used)

    def _path(self, kind: str, key: str) -> Path:
        return self.folder / kind / f"{key}.entry"


def _checksum(content: np.ndarray) -> bytes:
    return zlib.crc32(content.data).to_bytes(_CHECKSUM_BYTES, "little")
