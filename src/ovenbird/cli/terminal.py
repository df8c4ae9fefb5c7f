"""Results go to standard output; notes, progress and timings to standard error."""

import io
import json
import re
import stat
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

from ovenbird.base.errors import InputError
from ovenbird.base.files import PRIVATE
from ovenbird.base.progress import listening
from ovenbird.base.sizes import readable_size
from ovenbird.formats.document import Document, plain_text

if TYPE_CHECKING:
    from rich.progress import Progress, ProgressColumn

MAX_FILE_BYTES = 256 << 20
_LINE_SECONDS = 10  # between reports of progress to a file or a pipe

# All of Unicode's controls but tabs and line ends, and the two marks that make text run backwards.
_CONTROLS = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202d\u202e]|\r(?!\n)")


class _Screen(io.TextIOWrapper):
    """A terminal that shows control characters, and does not obey them.

    Replies, file names and metadata are other people's text, and an escape sequence in one could set the clipboard or
    rewrite earlier lines. This takes the place of the standard stream, so no way of printing has to remember that.
    """

    def write(self, text: str) -> int:
        super().write(visible(text))
        return len(text)


def visible(text: str) -> str:
    """The text with each control character spelled out, as in `\\x1b`."""
    return _CONTROLS.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def prepare_streams() -> None:
    sys.stdout = _prepared(sys.stdout)
    sys.stderr = _prepared(sys.stderr)


def _prepared(stream: TextIO) -> TextIO:
    """Files and pipes get the exact text, as UTF-8 in any locale. A terminal that lacks a character shows "?"."""
    if not isinstance(stream, io.TextIOWrapper):
        return stream
    if not stream.isatty():
        stream.reconfigure(encoding="utf-8", errors="replace", newline="")
        return stream
    stream.reconfigure(errors="replace")
    return _Screen(stream.buffer, stream.encoding, "replace", line_buffering=True)


def drawing_stream() -> TextIO:
    """Standard error as it came, for progress bars and the line editor, which steer the cursor."""
    return sys.__stderr__ or sys.stderr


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


def read_text(path: str | Path) -> str:
    """A UTF-8 file, or standard input for "-", without a byte-order mark and with plain line ends."""
    return plain_text(_read_bytes(path), input_name(path))


def read_document(path: str | Path) -> Document:
    """As `read_text`, or a PDF."""
    return Document.from_bytes(_read_bytes(path), input_name(path))


def input_name(path: str | Path) -> str:
    return "standard input" if str(path) == "-" else str(path)


def mode_for_result_of(source: str | Path) -> int | None:
    """The mode of a new file that is made from `source`: private, unless everyone may read that."""
    is_private = Path(source).is_file() and not Path(source).stat().st_mode & stat.S_IROTH
    return PRIVATE if is_private else None


def _read_bytes(path: str | Path) -> bytes:
    try:
        with nullcontext(sys.stdin.buffer) if str(path) == "-" else Path(path).open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {input_name(path)}: {error.strerror}") from error
    if len(data) > MAX_FILE_BYTES:
        raise InputError(f"{input_name(path)} is over the limit of {readable_size(MAX_FILE_BYTES)}")
    return data


def new_progress(*columns: "ProgressColumn", transient: bool = False) -> "Progress":
    """A display of progress bars, which is disabled unless standard error is a terminal."""
    from rich.console import Console
    from rich.progress import Progress

    return Progress(
        *columns,
        console=Console(file=drawing_stream()),
        transient=transient,
        disable=not sys.stderr.isatty(),
        redirect_stdout=False,  # or rich would take whatever is printed meanwhile past the `_Screen`
        redirect_stderr=False,
    )


@contextmanager
def progress_bars() -> Iterator[None]:
    """Show the library's downloads and conversions: as a bar on a terminal, otherwise as a line now and then."""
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
        self._last_line = 0.0
        self._display: Progress | None = None

    def update(self, task: str, done: int, total: int) -> None:
        with self._lock:
            if task != self._task and done < total:
                self.stop()
                self._task = task
                self._start(total)
            if self._display:
                self._display.update(self._display.task_ids[0], completed=done, total=total)
            elif done < total and time.monotonic() - self._last_line > _LINE_SECONDS:
                self._write_line(f"{task}: {done / total:.0%}")
            if done >= total:
                self.stop()

    def stop(self) -> None:
        if self._display:
            self._display.stop()
        self._display = None

    def _write_line(self, text: str) -> None:
        self._last_line = time.monotonic()
        note(text)

    def _start(self, total: int) -> None:
        if not sys.stderr.isatty():
            self._write_line(f"{self._task} ({readable_size(total)})")
            return
        from rich import progress, table

        label = progress.TextColumn("{task.description}", markup=False)
        size = progress.DownloadColumn(binary_units=True, table_column=table.Column(no_wrap=True))
        self._display = new_progress(label, progress.BarColumn(), size, progress.TimeRemainingColumn())
        self._display.add_task(visible(self._task), total=total)
        self._display.start()
