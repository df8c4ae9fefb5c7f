"""A digest of Ovenbird's own code, for the keys of whatever that code makes and keeps."""

import hashlib
import secrets
import sys
from collections.abc import Iterator
from functools import cache
from importlib import resources
from importlib.resources.abc import Traversable
from pathlib import Path

_CODE_SUFFIXES = (".py", ".pyc", ".pyd", ".so")


@cache
def code_digest(*packages: str) -> str:
    """A text that changes with the code of these packages, named in full like "ovenbird.graph". None is imported.

    The code may be source or bytecode, in a folder or a zip archive, or inside a frozen app's executable.
    """
    digest = hashlib.sha256()
    for package in packages:
        root, *inner = package.split(".")
        files = list(_code_files(resources.files(root).joinpath(*inner)))
        for file in files:
            digest.update(hashlib.sha256(file.read_bytes()).digest())
        if not files or getattr(sys, "frozen", False):
            digest.update(_executable().encode())
    return digest.hexdigest()


def _code_files(folder: Traversable) -> Iterator[Traversable]:
    for entry in sorted(folder.iterdir() if folder.is_dir() else (), key=lambda entry: entry.name):
        if entry.name.endswith(_CODE_SUFFIXES):
            yield entry
        elif entry.name != "__pycache__":
            yield from _code_files(entry)


def _executable() -> str:
    """Its size and times, since it may be large. If it cannot be found, nothing from an earlier run is trusted."""
    try:
        status = Path(sys.executable).stat()
    except OSError:
        return secrets.token_hex()
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
