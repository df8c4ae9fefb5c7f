"""Writing Ovenbird's own store, which has the layout of Ollama's.

manifests/HOST/NAMESPACE/MODEL/TAG    a model; written last, so that none is ever half there
unfinished/HOST/NAMESPACE/MODEL/TAG   the manifest of a pull that is under way, or was stopped
blobs/sha256-HEX                      whole, and checked against its name
blobs/sha256-HEX.partial              the start of one
uploads/KEY/FILE                      links to blobs that a client sent, under the names that it gave them
"""

import hashlib
import os
import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from ovenbird.base.disk_cache import Entry, cache_key
from ovenbird.base.errors import InputError, ModelError, OptionError
from ovenbird.base.files import PARTIAL_SUFFIX, atomic_path
from ovenbird.formats.checkpoint import read_json
from ovenbird.loading.ollama import store
from ovenbird.loading.ollama.name import Name

if TYPE_CHECKING:
    from filelock import BaseFileLock

_LOCK_POLL_SECONDS = 0.5
_STALLED_AFTER_SECONDS = 600


def writable_folder() -> Path:
    folder = store.own_folder()
    if any(folder.resolve().is_relative_to(theirs.resolve()) for theirs in store.ollamas_folders()):
        raise OptionError(f"{folder} is Ollama's store, which Ovenbird never writes; set OVENBIRD_MODELS to another")
    return folder


def blob(digest: str) -> Path:
    return store.blob_path(writable_folder(), digest)


def partial_of(path: Path) -> Path:
    return path.with_name(path.name + PARTIAL_SUFFIX)


@contextmanager
def locked(key: str, while_waiting: Callable[[], object]) -> Iterator[None]:
    """Keep other threads and processes from a name or a blob. `while_waiting` may raise, to give up."""
    from filelock import Timeout

    lock = _lock(key)
    while not lock.is_locked:
        try:
            lock.acquire(timeout=_LOCK_POLL_SECONDS)
        except Timeout:
            while_waiting()
    try:
        yield
    finally:
        lock.release()


@contextmanager
def adding(name: Name, manifest: bytes, while_waiting: Callable[[], object]) -> Iterator[None]:
    """The block fetches the manifest's blobs, which nothing deletes meanwhile. If it ends well, the name is theirs."""
    with locked(name.key, while_waiting):
        earlier = _digests(_manifests_of(name))
        unfinished = _path("unfinished", name)
        with _whole_store():
            _write(unfinished, manifest)
            (writable_folder() / "blobs").mkdir(exist_ok=True)
        yield
        with _whole_store():
            target = _path("manifests", name)
            if not target.exists() or target.read_bytes() != manifest:  # A server reopens a model that is touched.
                _write(target, manifest)
            unfinished.unlink()
            _prune(earlier)


def has(name: Name) -> bool:
    """Whether the store has all or part of a model."""
    return any(found.key == name.key for tree in ("manifests", "unfinished") for found, _ in _manifests(tree))


def remove(name: Name) -> int:
    """Delete a model, whole or not, and the blobs that no other has. Returns the bytes freed."""

    def refuse() -> None:
        raise ModelError(f"{name} is being pulled; stop that first")

    with locked(name.key, refuse), _whole_store():
        paths = _manifests_of(name)
        digests = _digests(paths)
        for path in paths:
            path.unlink()
        return _prune(digests)


def abandoned() -> list[Entry]:
    """What stopped pulls have left, and uploads that no model was made of."""
    if not (blobs := store.own_folder() / "blobs").is_dir():
        return []
    live = [path for name, path in _manifests("unfinished") if _is_held(name.key)]
    wanted = _digests([*live, *(path for _, path in _manifests("manifests"))])
    found = []
    for path in sorted(blobs.iterdir()):
        digest = path.name.removesuffix(PARTIAL_SUFFIX).replace("-", ":")
        with suppress(OSError):
            status = path.stat()
            if store.DIGEST.fullmatch(digest):
                is_left = digest not in wanted and status.st_nlink == 1 and not _is_held(digest)
            else:  # the hidden file of an upload
                is_left = path.suffix == PARTIAL_SUFFIX and time.time() - status.st_mtime > _STALLED_AFTER_SECONDS
            if is_left:
                found.append(Entry("downloads", path, status.st_size, status.st_mtime))
    return found


@contextmanager
def receiving(digest: str) -> Iterator[Callable[[bytes], None]]:
    """A function that takes an upload piece by piece. The blob is kept only if it is what its digest says."""
    path = blob(digest)
    path.parent.mkdir(parents=True, exist_ok=True)
    hashed = hashlib.sha256()
    with atomic_path(path) as partial, partial.open("wb") as file:

        def write(piece: bytes) -> None:
            hashed.update(piece)
            file.write(piece)

        yield write
        if f"sha256:{hashed.hexdigest()}" != digest:
            raise InputError(f"the upload has the digest sha256:{hashed.hexdigest()}, and not {digest}")


def lay_out(files: Mapping[str, str]) -> Path:
    """A folder that has each uploaded blob, given by its digest, under a relative name."""
    folder = writable_folder() / "uploads" / cache_key(sorted(files.items()))
    with _whole_store():
        if missing := [digest for digest in files.values() if not blob(digest).exists()]:
            raise InputError(f"{missing[0]} has not been uploaded; send it to /api/blobs first")
        for name, digest in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with suppress(FileExistsError):
                os.link(blob(digest), folder / name)
    return folder


def upload_of(path: Path) -> Path | None:
    """The folder from `lay_out` that a path is, or is in."""
    uploads = store.own_folder() / "uploads"
    return next((folder for folder in (path, *path.parents) if folder.parent == uploads), None)


def remove_upload(folder: Path) -> int:
    """Returns the bytes freed."""
    with _whole_store():
        inodes = {path.stat().st_ino for path in folder.rglob("*")}
        shutil.rmtree(folder, ignore_errors=True)
        blobs = (writable_folder() / "blobs").iterdir()
        return _prune(path.name.replace("-", ":") for path in blobs if path.stat().st_ino in inodes)


def _prune(digests: Iterable[str]) -> int:
    wanted = _digests(path for tree in ("manifests", "unfinished") for _, path in _manifests(tree))
    freed = 0
    for digest in set(digests) - wanted:
        for path in (blob(digest), partial_of(blob(digest))):
            with suppress(FileNotFoundError, PermissionError):  # Windows keeps a file that is open.
                status = path.stat()
                if status.st_nlink == 1:
                    path.unlink()
                    freed += status.st_size
    return freed


def _manifests(tree: str) -> Iterator[tuple[Name, Path]]:
    return store.manifests_in(store.own_folder() / tree)


def _path(tree: str, name: Name) -> Path:
    """In the case that it was first written in."""
    known = (path for found, path in _manifests(tree) if found.key == name.key)
    return next(known, writable_folder() / tree / name.place)


def _manifests_of(name: Name) -> list[Path]:
    return [path for tree in ("manifests", "unfinished") if (path := _path(tree, name)).exists()]


def _digests(manifests: Iterable[Path]) -> set[str]:
    digests: set[str] = set()
    for path in manifests:
        with suppress(ModelError):  # A damaged one can still be replaced or removed.
            digests.update(layer.digest for layer in store.layers_of(read_json(path), path))
    return digests


def _write(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_path(path) as partial:
        partial.write_bytes(content)


def _whole_store() -> "BaseFileLock":
    """Held for a moment, by whoever changes which blobs are wanted."""
    return _lock("")


def _lock(key: str) -> "BaseFileLock":
    from filelock import FileLock

    folder = writable_folder() / "locks"
    folder.mkdir(parents=True, exist_ok=True)
    return FileLock(folder / cache_key(key), thread_local=False)


def _is_held(key: str) -> bool:
    with suppress(TimeoutError), _lock(key).acquire(timeout=0):
        return False
    return True
