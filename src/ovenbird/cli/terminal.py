"""Results go to standard output; notes, progress and timings to standard error."""

import io
import json
import sys
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ovenbird.base.errors import InputError
from ovenbird.base.progress import listening

if TYPE_CHECKING:
    from rich.progress import Progress

MAX_TEXT_BYTES = 64 << 20


def show(text: str = "", end: str = "\n") -> None:
    sys.stdout.write(text + end)
    sys.stdout.flush()


def note(text: str, end: str = "\n") -> None:
    sys.stderr.write(text + end)
    sys.stderr.flush()


def show_json(value: object) -> None:
    show(json.dumps(value, indent=2))


def show_table(header: Sequence[str], rows: Iterable[Sequence[object]], *, numbers: Sequence[int] = ()) -> None:
    """Plain columns, never wrapped or cut, so that `grep` finds whole rows. The columns `numbers` align right."""
    cells = [[str(cell) for cell in row] for row in ([header] if header else []) + list(rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = (cell.rjust(widths[i]) if i in numbers else cell.ljust(widths[i]) for i, cell in enumerate(row))
        show("  ".join(padded).rstrip())


def readable_size(size: float) -> str:
    for power, unit in ((30, "GiB"), (20, "MiB"), (10, "KiB")):
        if size >= 1 << power:
            return f"{size / (1 << power):.1f} {unit}"
    return f"{size:.0f} B"


def read_text(path: str | Path) -> str:
    """A UTF-8 file, or standard input for "-", without a byte-order mark and with plain line ends."""
    label = "standard input" if str(path) == "-" else path
    try:
        with io.TextIOWrapper(sys.stdin.buffer if str(path) == "-" else Path(path).open("rb"), "utf-8-sig") as file:
            text = file.read(MAX_TEXT_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {label}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{label} is not UTF-8 text; save it as UTF-8") from error
    if len(text) > MAX_TEXT_BYTES:
        raise InputError(f"{label} is longer than the limit of {MAX_TEXT_BYTES:,} characters")
    return text


@contextmanager
def progress_bars() -> Iterator[None]:
    """Show the library's downloads and conversions: as a bar on a terminal, otherwise as one line each."""
    bar = _Bar()
    try:
        with listening(bar.update):
            yield
    finally:
        bar.stop()


class _Bar:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._task = ""
        self._display: Progress | None = None

    def update(self, task: str, done: int, total: int) -> None:
        with self._lock:
            if task != self._task and done < total:
                self.stop()
                self._task = task
                self._start(total)
            if self._display:
                self._display.update(self._display.task_ids[0], completed=done, total=total)
            if done >= total:
                self.stop()

    def stop(self) -> None:
        if self._display:
            self._display.stop()
        self._display = None

    def _start(self, total: int) -> None:
        if not sys.stderr.isatty():
            note(f"{self._task} ({readable_size(total)})")
            return
        from rich import console, progress, table

        label = progress.TextColumn("{task.description}", markup=False)
        size = progress.DownloadColumn(binary_units=True, table_column=table.Column(no_wrap=True))
        columns: list[Any] = [
            label,
            progress.BarColumn(),
            size,
            progress.TimeRemainingColumn(),
        ]
        self._display = progress.Progress(*columns, console=console.Console(stderr=True), redirect_stdout=False)
        self._display.add_task(self._task, total=total)
        self._display.start()
