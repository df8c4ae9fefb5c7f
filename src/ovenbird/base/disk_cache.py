"""One disk cache for machine code, converted and packed weights, and whatever else can be made again."""

import errno
import hashlib
import io
import logging
import os
import shutil
import tempfile
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import BinaryIO, TypeVar

import numpy as np

from ovenbird.base.errors import OvenbirdError
from ovenbird.base.files import PARTIAL_SUFFIX, atomic_path

log = logging.getLogger(__name__)

SIZE_LIMIT = 32 << 30
FOLDER_SUFFIX = ".folder"  # of an entry that is many files, and keeps to a limit of its own
_ABANDONED_AFTER_SECONDS = 3600
_MARK_USE_AFTER_SECONDS = 24 * 3600
_TRIM_AFTER_BYTES = 16 << 20
_CHECKSUM_BYTES = 4

Write = Callable[[BinaryIO], object]
_T = TypeVar("_T")

_owner: ContextVar[Path | None] = ContextVar("owner", default=None)


def cache_key(*parts: object) -> str:
    """A file name that changes whenever the `repr` of any part does."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:40]


def in_memory(write: Write) -> np.ndarray:
    write(memory := io.BytesIO())
    return np.frombuffer(memory.getbuffer(), np.uint8)


@contextmanager
def owned_by(model: Path) -> Iterator[None]:
    """Note the large entries that are used inside the block as copies of this model, so that `rm` can find them."""
    token = _owner.set(model.resolve())
    try:
        yield
    finally:
        _owner.reset(token)


@dataclass(frozen=True)
class Entry:
    """One file in the cache."""

    kind: str
    path: Path
    size: int
    last_used: float

    @property
    def owner(self) -> Path | None:
        """The model that this entry was made from, if it is a copy of one."""
        with suppress(OSError):
            return Path(os.fsdecode(_note_of(self.path).read_bytes()))
        return None

    def remove(self) -> bool:
        try:
            if self.path.suffix == FOLDER_SUFFIX:
                shutil.rmtree(self.path, ignore_errors=True)  # another process may be adding to it
            else:
                self.path.unlink(missing_ok=True)
        except PermissionError:  # Windows keeps a file for as long as a process maps it
            return False
        note = _note_of(self.path)
        if not note.with_suffix(".entry").exists():  # an unfinished file may lie beside the whole one
            note.unlink(missing_ok=True)
        return True


class DiskCache:
    """A folder of files that can be made again, of which the least recently used are evicted.

    Entries are `<folder>/<kind>/<key>.entry`: the content, then its CRC-32. A damaged entry is a miss. A folder that
    is full or read-only costs one warning, and what could not be kept is made again for this process alone.
    """

    def __init__(self, folder: Path, limit: int = SIZE_LIMIT) -> None:
        self.folder = folder
        self._limit = limit
        self._warned = False
        self._room = 0  # bytes that may be added before the next `trim`, which looks at every entry

    def path(self, kind: str, key: str) -> Path:
        return self.folder / kind / f"{key}.entry"

    def holds(self, path: Path) -> bool:
        """Whether a path is that of an entry."""
        return path == self.path(path.parent.name, path.stem)

    def load(self, kind: str, key: str) -> np.ndarray | None:
        """The entry's bytes, mapped read-only from the start of a page; None if it is absent or damaged."""
        path = self.path(kind, key)
        if (content := _read(path)) is not None:
            self.mark_used(path)
        return content

    def store(self, kind: str, key: str, write: Write) -> bool:
        """Keep what `write` puts in the file that it is given. Returns whether that worked."""
        path = self.path(kind, key)

        def add() -> bool:
            with atomic_path(path) as partial, partial.open("wb") as file:
                write(file)
                file.flush()
                file.write(_checksum(np.memmap(partial, mode="r")))
            self.mark_used(path)
            return True

        return bool(self.try_adding(path, add))

    def remember(self, kind: str, key: str, make: Callable[[], bytes]) -> bytes:
        """A small entry's content, made and stored if it is not there yet. It belongs to no model."""
        token = _owner.set(None)
        try:
            if (stored := self.load(kind, key)) is not None:
                return stored.tobytes()
            content = make()
            self.store(kind, key, lambda file: file.write(content))
            return content
        finally:
            _owner.reset(token)

    def obtain(self, kind: str, key: str, write: Write) -> np.ndarray:
        """A large entry's bytes, written if they are not there yet: mapped, or in memory if they cannot be kept."""
        content = self.load(kind, key)
        if content is None and self.store(kind, key, write):
            content = self.load(kind, key)
        return in_memory(write) if content is None else content

    def obtain_file(self, kind: str, key: str, write: Callable[[Path], object], read: Callable[[Path], _T]) -> _T:
        """Like `obtain`, for a file too large to checksum at every start. One process writes it while others wait.

        `write` must be atomic. `read` maps the file, and raises an `OvenbirdError` if it is damaged. A file that
        cannot be kept goes to the temporary folder, and an `OSError` means that there is no room there either.
        """
        path = self.path(kind, key)
        if (found := self._reuse(path, read)) is not None:
            return found
        if (found := self.try_adding(path, lambda: self._write_once(path, write, read))) is not None:
            return found
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            path = Path(folder) / path.name
            write(path)
            return read(path)  # the map outlives the file's name

    def obtain_huge(self, kind: str, key: str, size: int, write: Write) -> np.ndarray:
        """Like `obtain`, for `size` bytes that do not fit in memory. Raises an `OSError` if the disk has no room.

        Only the length is checked, since a checksum would read the whole entry at every start.
        """
        path = self.path(kind, key)

        def read(path: Path) -> np.ndarray:
            if path.stat().st_size != size:
                raise OvenbirdError("cut short")
            return np.memmap(path, mode="r")

        def write_file(path: Path) -> None:
            if (free := shutil.disk_usage(path.parent).free) < size:
                raise OSError(errno.ENOSPC, f"only {free / 1e9:.1f} GB are free")
            with atomic_path(path) as partial, partial.open("wb") as file:
                write(file)

        if (found := self._reuse(path, read)) is None:
            path.parent.mkdir(parents=True, exist_ok=True)
            found = self._write_once(path, write_file, read)
            with suppress(OSError):
                self.trim(keep=path)
        return found

    def scratch(self, write: Write) -> np.ndarray:
        """What `write` gives, for this process alone: mapped from a file with no name, or in memory if need be."""
        with suppress(OSError):
            self.folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=self.folder) as file:
                write(file)
                file.flush()
                return np.memmap(file, mode="r")
        return in_memory(write)

    def try_adding(self, path: Path, add: Callable[[], _T]) -> _T | None:
        """The result of `add`, which writes the entry `path`. If the disk refuses, None and a warning."""
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self.mark_used(path, touch=False)  # so that `rm` finds what a killed writer leaves
            result = add()
        except OSError as error:
            if not self._warned:
                log.warning("cannot write to the cache in %s (%s); the next start will be slower", self.folder, error)
            self._warned = True
            return None
        with suppress(OSError):
            self._room -= path.stat().st_size
            if self._room < 0:
                self.trim(keep=path)
        return result

    def mark_used(self, path: Path, *, touch: bool = True) -> None:
        """Put an entry last in line for eviction, and note whose it is."""
        with suppress(OSError):
            if touch:
                os.utime(path)
            note = _note_of(path)
            if (owner := _owner.get()) and not (note.exists() and note.read_bytes() == bytes(owner)):
                note.write_bytes(bytes(owner))

    def entries(self) -> list[Entry]:
        """Every entry, least recently used first. Other files in the folder are not ours to touch."""
        return self._find("*/*.entry", f"*/*{FOLDER_SUFFIX}")

    def unfinished(self) -> list[Entry]:
        """The files that are being written, or whose writers were killed."""
        return self._find(f"*/.*{PARTIAL_SUFFIX}")

    def clear(self) -> int:
        """Returns the bytes freed."""
        return sum(entry.size for entry in self.entries() + self.unfinished() if entry.remove())

    def trim(self, keep: Path) -> None:
        """Evict past the size limit, and sweep up after writers that were killed.

        The model that is being opened keeps its newest entry of each kind, even if they are larger than the limit.
        """
        for entry in self.unfinished():
            if time.time() - entry.last_used > _ABANDONED_AFTER_SECONDS:
                entry.remove()
        entries = self._find("*/*.entry")
        owner = _owner.get()
        newest = {entry.kind: entry.path for entry in entries if owner and entry.owner == owner}
        excess = sum(entry.size for entry in entries) - self._limit
        for entry in entries:
            if excess > 0 and entry.path not in (keep, newest.get(entry.kind)) and entry.remove():
                excess -= entry.size
        self._room = min(-excess, _TRIM_AFTER_BYTES)

    def _write_once(self, path: Path, write: Callable[[Path], object], read: Callable[[Path], _T]) -> _T:
        from filelock import FileLock

        with FileLock(path.with_suffix(".lock")):
            if (found := self._reuse(path, read)) is not None:  # another process held the lock first
                return found
            for entry in self.unfinished():
                if _note_of(entry.path) == _note_of(path):  # with the lock held, its writer must be dead
                    entry.remove()
            self.mark_used(path, touch=False)
            write(path)
            return read(path)

    def _reuse(self, path: Path, read: Callable[[Path], _T]) -> _T | None:
        try:
            # New times make the file's remembered digest stale, so they are not set at every use.
            self.mark_used(path, touch=time.time() - path.stat().st_mtime > _MARK_USE_AFTER_SECONDS)
            return read(path)
        except OSError:
            return None
        except OvenbirdError:
            log.warning("%s is damaged and will be made again", path)
            with suppress(OSError):
                path.unlink()
            return None

    def _find(self, *patterns: str) -> list[Entry]:
        found = []
        for path in chain.from_iterable(map(self.folder.glob, patterns)):
            with suppress(OSError):  # another process evicted it
                status = path.stat()
                size = sum(file.st_size for _, file in files_in(path)) if path.is_dir() else status.st_size
                found.append(Entry(path.parent.name, path, size, status.st_mtime))
        return sorted(found, key=lambda entry: entry.last_used)


def _note_of(path: Path) -> Path:
    """The file that names the owner of an entry, whole or unfinished."""
    key = path.name.removeprefix(".").partition(".")[0]
    return path.with_name(f"{key}.owner")


def files_in(folder: Path) -> Iterator[tuple[str, os.stat_result]]:
    """The path and status of each file, in a folder that other processes may be changing."""
    with suppress(OSError), os.scandir(folder) as listing:
        for file in listing:
            with suppress(OSError):
                yield file.path, file.stat()


def _read(path: Path) -> np.ndarray | None:
    try:
        stored = np.memmap(path, mode="r")
    except (OSError, ValueError):
        return None
    content = stored[:-_CHECKSUM_BYTES]
    if _checksum(content) != stored[-_CHECKSUM_BYTES:].tobytes():
        log.warning("%s is damaged and will be made again", path)
        return None
    return content


def _checksum(content: np.ndarray) -> bytes:
    return zlib.crc32(content.data).to_bytes(_CHECKSUM_BYTES, "little")
