"""A batch's file of results, which is also its only record of progress."""

import json
from collections.abc import Iterator, Set
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

import filelock

from ovenbird.base.errors import InputError
from ovenbird.base.files import atomic_path
from ovenbird.server.openai.request import Json

ID_PREFIX = "batch_req_"
_RECORD_START = f'{{"id": "{ID_PREFIX}'.encode()


class BatchOutput:
    """Takes over an earlier run's records. `ids` are the lines with a record, and `errors` what went wrong in them."""

    def __init__(self, path: Path, input_ids: Set[str]) -> None:
        self.ids: set[str] = set()
        self.errors: list[str] = []
        self._path = path = path.resolve()
        if not path.parent.is_dir() or (path.exists() and not path.is_file()):
            raise InputError(f"cannot write {path}: name a file in a folder that exists")
        with ExitStack() as self._resources:
            self._lock()
            if path.exists():
                with atomic_path(path) as partial, partial.open("wb") as kept:
                    kept.writelines(self._valid_lines(input_ids))
            self._resources = self._resources.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._resources.close()

    def write(self, record: Json) -> None:
        try:
            with self._path.open("ab") as file:
                file.write(json.dumps(record).encode() + b"\n")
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
        self._resources.callback(lock.unlink, missing_ok=True)

    def _valid_lines(self, input_ids: Set[str]) -> Iterator[bytes]:
        """Drops a half-written last record, and the errors of lines that were mended or were not to blame."""
        advice = "remove it or choose another file"
        with self._path.open("rb") as file:
            for number, line in enumerate(file, 1):
                is_ours = self.ids or _RECORD_START.startswith(line[: len(_RECORD_START)])
                if not line.strip() or (is_ours and not line.endswith(b"\n")):
                    continue
                match _parse(line):
                    case {"id": str(id), "error": None} as record if id in input_ids:
                        self._note(record)
                        yield line
                    case {
                        "id": str(id),
                        "error": {"message": str()},
                        "response": {"status_code": int(status)},
                    } as record:
                        if id in input_ids and status < 500:
                            self._note(record)
                            yield line
                    case {"id": str(), "error": None}:
                        raise InputError(f"{self._path}: line {number} answers another input or model; {advice}")
                    case _:
                        raise InputError(f"{self._path}: line {number} is not a batch's result; {advice}")


def _parse(line: bytes) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        return None
