"""`ovenbird transcribe --live`"""

import os
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.cells import set_cell_size

from ovenbird.base.errors import InputError
from ovenbird.base.files import PRIVATE
from ovenbird.base.signals import DeferredSignals
from ovenbird.cli.terminal import note, show
from ovenbird.formats.sound import SAMPLE_RATE
from ovenbird.formats.sound.streams import Read, as_it_arrives, decoded_blocks, raw_blocks
from ovenbird.speech.transcript import LiveWriter, Segment

if TYPE_CHECKING:
    from ovenbird import Transcriber

_STALL_SECONDS = 2.0  # without any sound, after which the speaker is taken to have finished


def transcribe_live(
    transcriber: "Transcriber", name: str, target: Path | None, writer: LiveWriter, rate: int | None, **settings: Any
) -> None:
    """Write each segment once it is final. With a `rate`, the stream has no header. Ctrl-C keeps the last words."""
    listener = transcriber.listener(sample_rate=rate or SAMPLE_RATE, **settings)
    read = _opened(name)
    blocks = raw_blocks(read) if rate else decoded_blocks(read, "standard input" if name == "-" else name)
    with _output(target) as output:

        def write(segments: list[Segment]) -> None:
            _show_guess("")
            for segment in segments:
                output(writer.text_of(segment))

        output(writer.header)
        with suppress(KeyboardInterrupt):
            for piece in as_it_arrives(blocks, _STALL_SECONDS):
                with DeferredSignals():
                    write(listener.flush() if piece is None else listener.feed(piece))
                if sys.stderr.isatty():
                    _show_guess(listener.provisional())
        write(listener.finish())


def _opened(name: str) -> Read:
    """Unbuffered, since the thread that reads it may still be waiting when the program ends."""
    if name != "-":
        return Path(name).open("rb", buffering=0).read
    if sys.stdin.isatty():
        raise InputError("--live reads sound from a pipe, as in `arecord -f cd | ovenbird transcribe MODEL --live`")
    return getattr(sys.stdin.buffer, "raw", sys.stdin.buffer).read


@contextmanager
def _output(target: Path | None) -> Iterator[Callable[[str], None]]:
    """A file grows as the words come, so that a crash loses none."""
    if target is None:
        yield lambda text: show(text, end="")
        return
    with open(target, "x", 1, "utf-8", opener=lambda path, flags: os.open(path, flags, PRIVATE)) as file:
        yield lambda text: print(text, end="", file=file)


def _show_guess(text: str) -> None:
    """On one line of the terminal, which the next guess or the next segment replaces."""
    if sys.stderr.isatty():
        width = shutil.get_terminal_size().columns - 1
        note(f"\r{set_cell_size(' '.join(text.split())[-width:], width)}\r", end="")
