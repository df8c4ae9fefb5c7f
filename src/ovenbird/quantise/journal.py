"""What a calibration has done so far, kept on disk so that it can go on after a kill."""

import json
import os
import time
from collections.abc import Mapping, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from ovenbird.base.files import atomic_path
from ovenbird.formats.gguf_writer import Entry
from ovenbird.formats.open_file import OpenFile
from ovenbird.formats.tensor import Tensor
from ovenbird.quantise.stages import Tape, Tapes

_LEAST_SECONDS = 2  # between two saves
_WORK_PER_SAVE = 20  # times as long as the last one took


class Journal:
    """The rounded matrices, each at its own place in one file, and the tapes as they were after some stage.

    `folder` must belong to one model, text and choice of types.
    """

    def __init__(self, folder: Path, entries: Mapping[str, Entry]) -> None:
        self.folder = folder
        self._entries = entries
        self._starts = dict(zip(entries, accumulate((e.nbytes for e in entries.values()), initial=0), strict=False))
        self._matrices = folder / "matrices"
        self._state = folder / "state"
        self._due = time.monotonic() + _LEAST_SECONDS

    def resume(self) -> tuple[int, list[Tapes]]:
        """The number of stages that are done, and the tapes of the original and of the quantised model after them."""
        if not (self._state.exists() and self._matrices.exists()):
            self._state.unlink(missing_ok=True)
            self._matrices.touch()
            return 0, [{}, {}]
        with self._state.open("rb") as file:
            done, described = json.loads(file.readline())

            def read(shape: list[int], dtype: str, count: int) -> Tape:
                tape = Tape(self.folder, shape, dtype)
                for _ in range(count):
                    tape.append(np.frombuffer(file.read(tape.item_bytes), dtype))
                return tape

            return done, [{key: read(*each) for key, each in tapes.items()} for tapes in described]

    def save_if_due(self, done: int, models: Sequence[Tapes]) -> None:
        started = time.monotonic()
        if started < self._due:
            return
        with self._matrices.open("rb+") as file:
            os.fsync(file.fileno())
        described: Any = [{key: (t.shape, t.dtype, len(t)) for key, t in tapes.items()} for tapes in models]
        with atomic_path(self._state) as partial, partial.open("wb") as state:
            state.write(json.dumps([done, described]).encode() + b"\n")
            state.writelines(values.data for tapes in models for tape in tapes.values() for values in tape)
        now = time.monotonic()
        self._due = now + max(_LEAST_SECONDS, _WORK_PER_SAVE * (now - started))

    def put(self, name: str, data: np.ndarray) -> None:
        with self._matrices.open("rb+") as file:
            file.seek(self._starts[name])
            file.write(data.data)

    def tensors(self, names: Sequence[str]) -> dict[str, Tensor]:
        """Matrices that have been put. They stay in the file, and can be read until the next one is put."""
        content = OpenFile(self._matrices).whole if names else np.empty(0, np.uint8)
        return {
            name: Tensor(name, *self._entries[name], content[self._starts[name] :][: self._entries[name].nbytes])
            for name in names
        }
