"""A model's file, mapped read-only.

A map shows what is in the file now, not what was. After `cp` over the file, it gives another model's weights, or
SIGBUS while the file is cut short. So whoever reads a map first checks that the file is unchanged.
"""

import hashlib
import mmap
import os
import stat
import time
import weakref
from functools import cached_property
from pathlib import Path

from ovenbird.base.disk_cache import DiskCache, cache_key
from ovenbird.base.errors import ModelError
from ovenbird.base.progress import reporter

_LFS_POINTER = b"version https://git-lfs"
_HASH_STEP = 16 << 20
_HASHED_IN_A_MOMENT = 1 << 30
_COARSEST_FILE_CLOCK_NS = 2_000_000_000


class MappedFile:
    def __init__(self, path: Path, cache: DiskCache | None = None) -> None:
        self.path = path
        self._cache = cache
        try:
            if not stat.S_ISREG(path.stat().st_mode):  # opening a pipe would wait for ever
                raise ModelError(f"{path} is not a regular file")
            with path.open("rb") as file:
                self._status = os.fstat(file.fileno())
                if not self._status.st_size:
                    raise ModelError(f"{path} is empty; fetch it again")
                self.data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
                self._descriptor = os.dup(file.fileno())  # the name may come to mean another file
                weakref.finalize(self, os.close, self._descriptor).atexit = False
        except OSError as error:
            raise ModelError(f"cannot read {path}: {error.strerror}") from error
        if self.starts_with(_LFS_POINTER):
            raise ModelError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull` to fetch it")

    def starts_with(self, prefix: bytes) -> bool:
        return self.data[: len(prefix)] == prefix

    def check_unchanged(self) -> None:
        now = os.fstat(self._descriptor)
        if (now.st_size, now.st_mtime_ns) != (self._status.st_size, self._status.st_mtime_ns):
            raise ModelError(
                f"{self.path} was written to while the model was open; open it again. To replace a model that is in "
                "use, rename the new file over it"
            )

    @cached_property
    def digest(self) -> str:
        """The SHA-256 of the content, remembered in the cache for as long as the file is untouched."""
        status = self._status
        # A file written this very moment could change again and keep its times.
        if self._cache is None or time.time_ns() - status.st_ctime_ns < _COARSEST_FILE_CLOCK_NS:
            return self._hash().hex()
        key = cache_key(status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        return self._cache.remember("digests", key, self._hash).hex()

    def _hash(self) -> bytes:
        digest = hashlib.sha256()
        size = len(self.data)
        report = reporter(f"Reading {self.path.name}")
        for start in range(0, size, _HASH_STEP):
            self.check_unchanged()
            digest.update(memoryview(self.data)[start : start + _HASH_STEP])
            if hasattr(mmap, "MADV_DONTNEED"):  # or hashing would leave the whole file resident
                self.data.madvise(mmap.MADV_DONTNEED, start, _HASH_STEP)
            if size > _HASHED_IN_A_MOMENT:
                report(min(start + _HASH_STEP, size), size)
        return digest.digest()
