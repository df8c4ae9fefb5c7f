"""The files of the prefix cache on disk: encrypted, bounded in bytes, and dropped least recently used first.

A file's name and its key both come from one secret, which only someone who has the prompt can work out. There is no
index, so a lookup takes the same time however many files there are, and processes need no lock to share the folder.
"""

import hashlib
import logging
import os
import secrets
import shutil
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from ovenbird.base.disk_cache import FOLDER_SUFFIX, cache_key, files_in

log = logging.getLogger(__name__)

_NONCE_BYTES = 12
_OVERHEAD = _NONCE_BYTES + 16  # with the authentication tag
_PIECE_BYTES = 256 << 10  # encrypted at a time. New memory for a whole entry would cost more than the cipher
_MAX_LEFT_FREE = 4 << 30  # a tenth of the disk is left free, or this much of a large one
_SURVEYS = 16  # while the limit's worth is written. Between two, other processes' writes go unseen


class _File(NamedTuple):
    last_used: int
    size: int
    path: str


class PrefixFiles:
    """One model's folder of stored pages. `limit` is for the folders of all models together.

    Any thread may read, and one at a time writes. A file that cannot be read or written is just not there.
    """

    def __init__(self, cache_folder: Path, model: Path, limit: int) -> None:
        self._folder = cache_folder / "prefixes" / (cache_key(os.fsencode(model)) + FOLDER_SUFFIX)
        self._model = model
        self._limit = limit
        self._oldest_last: list[_File] = []
        self._room = 0  # bytes that can be added without dropping a file
        self._until_survey = 0
        self._warned = False

    def is_empty(self) -> bool:
        return not os.path.isdir(self._folder)  # noqa: PTH112 (Path.is_dir raises if the parent is unreadable)

    def has(self, secret: bytes, size: int) -> bool:
        try:
            return self._path(secret).stat().st_size == size + _OVERHEAD
        except OSError:
            return False

    def mark_used(self, secret: bytes, time_ns: int) -> None:
        with suppress(OSError):
            os.utime(self._path(secret), ns=(time_ns, time_ns))

    def read(self, secret: bytes) -> bytes | None:
        path = self._path(secret)
        try:
            sealed = memoryview(path.read_bytes())
            return AESGCM(_key(secret)).decrypt(sealed[:_NONCE_BYTES], sealed[_NONCE_BYTES:], None)
        except OSError:
            return None
        except (InvalidTag, ValueError):
            log.warning("%s is damaged, and its tokens will be computed again", path)
            with suppress(OSError):
                path.unlink()
            return None

    def write(self, secret: bytes, parts: list[memoryview], time_ns: int) -> None:
        """Store the joined parts as last used at `time_ns`, unless only files that were used later could make room."""
        size = sum(map(len, parts))
        try:
            self._create_folder()
            if not self.has(secret, size) and self._make_room(size + _OVERHEAD, time_ns):
                self._replace(secret, parts)
            self.mark_used(secret, time_ns)
        except OSError as error:
            if not self._warned:
                log.warning("cannot keep prompts in %s (%s); they will be computed again", self._folder.parent, error)
            self._warned = True
            self._until_survey = 0

    def _path(self, secret: bytes) -> Path:
        return self._folder / hashlib.blake2b(b"name", key=secret, digest_size=16).hexdigest()

    def _create_folder(self) -> None:
        if self.is_empty():  # at first, and after `cache clear`
            self._folder.parent.mkdir(0o700, parents=True, exist_ok=True)
            with open(self._folder.with_suffix(".owner"), "wb", opener=_private) as note:
                note.write(os.fsencode(self._model))
            self._folder.mkdir(0o700, exist_ok=True)
            self._until_survey = 0

    def _replace(self, secret: bytes, parts: list[memoryview]) -> None:
        """There is no fsync: what a crash leaves of a file fails authentication."""
        nonce = secrets.token_bytes(_NONCE_BYTES)
        encryptor = Cipher(algorithms.AES(_key(secret)), modes.GCM(nonce)).encryptor()
        partial = self._folder / f".{nonce.hex()}"
        try:
            with open(partial, "xb", opener=_private) as file:
                file.write(nonce)
                for part in parts:
                    for start in range(0, len(part), _PIECE_BYTES):
                        file.write(encryptor.update(part[start : start + _PIECE_BYTES]))
                file.write(encryptor.finalize() + encryptor.tag)
            partial.replace(self._path(secret))
        finally:
            partial.unlink(missing_ok=True)

    def _make_room(self, size: int, time_ns: int) -> bool:
        if self._until_survey < size or (self._room < size and not self._oldest_last):
            self._survey()
        self._until_survey -= size
        while self._room < size and self._oldest_last and self._oldest_last[-1].last_used < time_ns:
            oldest = self._oldest_last.pop()
            with suppress(OSError):  # another process dropped it
                if Path(oldest.path).stat().st_mtime_ns == oldest.last_used:
                    Path(oldest.path).unlink()
                    self._room += oldest.size
        if self._room < size:
            return False
        self._room -= size
        return True

    def _survey(self) -> None:
        files = []
        for folder in self._folder.parent.glob(f"*{FOLDER_SUFFIX}"):
            files += [_File(status.st_mtime_ns, status.st_size, path) for path, status in files_in(folder)]
        disk = shutil.disk_usage(self._folder)
        spare = disk.free - min(disk.total // 10, _MAX_LEFT_FREE)
        used = sum(file.size for file in files)
        self._oldest_last = sorted(files, reverse=True)
        self._room = min(self._limit - used, spare)
        self._until_survey = min(self._limit, used + spare) // _SURVEYS


def _key(secret: bytes) -> bytes:
    return hashlib.blake2b(b"key", key=secret, digest_size=32).digest()


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
