"""A batch's file of results, which is also its only record of progress."""

import json
import logging
import os
import stat
from collections.abc import Iterable, Iterator, Set
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any, Self

import filelock

from ovenbird.base.errors import InputError
from ovenbird.base.files import PRIVATE, atomic_path
from ovenbird.server.batch.work import Work
from ovenbird.server.request import Json

log = logging.getLogger(__name__)

ID_PREFIX = "batch_req_"
_RECORD_START = f'{{"id": "{ID_PREFIX}'.encode()


class BatchOutput:
    """A file of results, with what an earlier run left in it.

    `ids` are the lines that have a record, and `errors` say what went wrong in them.
    """

    def __init__(self, path: Path, source: Path, input_ids: Set[str], work: Work) -> None:
        self._work = work
        self._new_mode = 0o666 if source.stat().st_mode & stat.S_IROTH else PRIVATE  # as the requests are
        self.ids: set[str] = set()
        self.errors: list[str] = []
        self._path = path = path.resolve()
        if not path.parent.is_dir() or (path.exists() and not path.is_file()):
            raise InputError(f"cannot write {path}: name a file in a folder that exists")
        with ExitStack() as self._resources:
            self._lock()
            if path.exists():
                self._take_over(input_ids)
            self._resources = self._resources.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._resources.close()

    def write(self, record: Json) -> None:
        try:
            with open(self._path, "ab", opener=partial(os.open, mode=self._new_mode)) as file:
                file.write(json.dumps(record | {"work": self._work.stamp()}).encode() + b"\n")
        except OSError as error:
            raise InputError(f"cannot write {self._path}: {error.strerror}; the same command will resume") from error
        self._note(record)

    def _note(self, record: Json) -> None:
        self.ids.add(record["id"])
        if record["error"]:
            self.errors.append(record["error"]["message"])

    def _lock(self) -> None:
        lock = self._path.with_name(f".{self._path.name}.lock")
        try:
            self._resources.enter_context(filelock.FileLock(lock, blocking=False))
        except filelock.Timeout:
            raise InputError(f"another batch is writing {self._path}; wait for it, or choose another file") from None
        self._resources.callback(_remove_lock, lock)

    def _take_over(self, input_ids: Set[str]) -> None:
        """Keep the answers that still hold. Those of other work move to a file beside this one."""
        outdated = 0
        aside = self._path.with_name(f"{self._path.name}.old")
        with atomic_path(self._path) as rewritten, rewritten.open("wb") as kept:
            for line, record in self._answers(input_ids):
                if self._work.would_repeat(record):
                    self._note(record)
                    kept.write(line)
                else:
                    outdated += 1
            if outdated:  # A second pass, so that an output which is refused leaves nothing behind.
                lines = (line for line, record in self._answers(input_ids) if record["id"] not in self.ids)
                _set_aside(lines, aside, self._path.stat().st_mode)
        if outdated:
            cause = "came from other weights or flags, or had filled the context"
            log.warning("%d earlier answers %s; they run again, and the old ones are in %s", outdated, cause, aside)

    def _answers(self, input_ids: Set[str]) -> Iterator[tuple[bytes, Json]]:
        """Passes over a half-written last record, and over failures: their lines run again."""
        advice = "remove it or choose another file"
        is_ours = False
        with self._path.open("rb") as file:
            for number, line in enumerate(file, 1):
                is_ours = is_ours or _RECORD_START.startswith(line[: len(_RECORD_START)])
                if not line.strip() or (is_ours and not line.endswith(b"\n")):
                    continue
                match _parse(line):
                    case {"id": str(id), "error": None} as record if id in input_ids:
                        yield line, record
                    case {"id": str(), "error": {"message": str()}, "response": {"status_code": int()}}:
                        pass
                    case {"id": str(), "error": None}:
                        raise InputError(f"{self._path}: line {number} answers another input or model; {advice}")
                    case _:
                        raise InputError(f"{self._path}: line {number} is not a batch's result; {advice}")


def _set_aside(lines: Iterable[bytes], path: Path, source_mode: int) -> None:
    """Append to a file that only its owner can read: its group may not be that of the file which the lines leave."""
    mode = source_mode & PRIVATE
    with open(path, "ab", opener=partial(os.open, mode=mode)) as file:
        if os.name == "posix" and path.stat().st_mode & ~source_mode & 0o777:  # An earlier run made it.
            path.chmod(mode)
        file.writelines(lines)
        file.flush()
        os.fsync(file.fileno())  # before the only other copy is replaced


def _remove_lock(lock: Path) -> None:
    """Called while the lock is held. Windows cannot delete an open file, so there it is left to `filelock`."""
    with suppress(PermissionError):
        lock.unlink(missing_ok=True)


def _parse(line: bytes) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        return None
