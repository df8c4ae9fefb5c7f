"""Writing files so that a crash leaves the earlier version whole."""

import errno
import os
import secrets
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

PARTIAL_SUFFIX = ".partial"
PRIVATE = 0o600  # the mode of a file that only its owner may read
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def atomic_path(path: Path, mode: int | None = None) -> Iterator[Path]:
    """A temporary path to write to. If the block ends without an error, its content becomes that of `path`.

    What `path` is stays as it was: a file keeps its mode and owner, a link keeps its target, and a pipe or a device
    is written to. A new file gets `mode`, less the umask, and is never wider than that while it is written.
    """
    try:
        earlier = path.stat()
    except FileNotFoundError:
        earlier = None
    is_file = earlier is None or stat.S_ISREG(earlier.st_mode)
    with _replacing(path, earlier, mode) if is_file else _copying_into(path) as partial:
        yield partial


@contextmanager
def _replacing(path: Path, earlier: os.stat_result | None, mode: int | None) -> Iterator[Path]:
    target = path.resolve()
    partial = target.with_name(f".{target.name[:50]}.{secrets.token_hex(4)}{PARTIAL_SUFFIX}")
    try:
        if earlier:
            partial.touch(PRIVATE)  # private content must not be readable while it is written
        elif mode is not None:
            partial.touch(mode)
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        if earlier:
            _copy_permissions(earlier, partial)
        partial.replace(target)
    except OSError as error:
        if error.errno in _NO_ROOM or error.filename == str(partial):  # name the file that the caller knows
            raise OSError(error.errno, error.strerror, str(path)) from error
        raise
    finally:
        with suppress(OSError):
            partial.unlink()


def _copy_permissions(earlier: os.stat_result, path: Path) -> None:
    if hasattr(os, "chown"):
        with suppress(OSError):  # only root can give a file away
            os.chown(path, earlier.st_uid, earlier.st_gid)
    with suppress(OSError):  # a file system without modes
        path.chmod(stat.S_IMODE(earlier.st_mode))


@contextmanager
def _copying_into(path: Path) -> Iterator[Path]:
    """Writers seek and reopen their file, which a pipe does not allow."""
    with tempfile.TemporaryDirectory() as folder:
        partial = Path(folder) / f"content{PARTIAL_SUFFIX}"
        yield partial
        with partial.open("rb") as content, path.open("wb") as stream:
            shutil.copyfileobj(content, stream)
