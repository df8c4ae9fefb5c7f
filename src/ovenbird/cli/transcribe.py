"""`ovenbird transcribe`"""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

import ovenbird
from ovenbird.base.errors import InputError, OptionError
from ovenbird.base.files import atomic_path
from ovenbird.cli.flags import ENGINE, only, with_flags
from ovenbird.cli.terminal import note

Format = Literal["txt", "srt", "vtt", "json"]

_LONG_SECONDS = 30
_NOTES = 10


@with_flags(options=only(ENGINE, "device", "mode", "threads", "cache_dir", "quantize", "device_properties"))
def transcribe(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A Whisper hub id, checkpoint folder or ggml-*.bin.")],
    audio: Annotated[str, typer.Argument(metavar="AUDIO", help="WAV, FLAC, MP3, Ogg, M4A; - for standard input.")],
    kind: Annotated[Format | None, typer.Option("--format", help="Default: the output's suffix, or txt.")] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Write to this file.")] = None,
    language: Annotated[str | None, typer.Option(help="A code or an English name. Default: detect it.")] = None,
    translate: Annotated[bool, typer.Option("--translate", help="Write English, whatever is spoken.")] = False,
    prompt: Annotated[str | None, typer.Option(help="Text with the names and spellings to expect.")] = None,
    temperature: Annotated[float, typer.Option(help="Of the first try at each window; 0 is greedy.")] = 0.0,
    *,
    options: dict[str, Any],
) -> None:
    """Turn speech into text or subtitles with a Whisper model."""
    from ovenbird.speech.transcript import WRITERS

    _check_paths(audio, output)
    suffix = output.suffix[1:].lower() if output else ""
    with ovenbird.Transcriber(model, **options) as transcriber, _progress() as progress:
        transcript = transcriber.transcribe(
            sys.stdin.buffer if audio == "-" else audio,
            language=language,
            translate=translate,
            prompt=prompt,
            temperature=temperature,
            progress=progress,
        )
    content = transcript.format(kind or (suffix if suffix in WRITERS else "txt"))
    if output:
        with atomic_path(output) as partial:
            partial.write_text(content, "utf-8")
    else:
        sys.stdout.buffer.write(content.encode())  # players and JSON readers expect UTF-8, whatever the locale
    if not transcript.segments:
        note(f"no speech was found in {audio}")


def _check_paths(audio: str, output: Path | None) -> None:
    """Before a model is downloaded, or an hour of audio transcribed, for nothing."""
    if audio != "-" and not Path(audio).exists():
        raise InputError(f"{audio}: no such file")
    if output is None:
        return
    if (output.exists() and not output.is_file()) or not (output.parent.is_dir() and os.access(output.parent, os.W_OK)):
        raise OptionError(f"cannot write {output}: name a file in a folder that exists and may be written")
    if output.resolve() == Path(audio).resolve():
        raise OptionError(f"--output would replace the recording {audio}; choose another name")


@contextmanager
def _progress() -> Iterator[Callable[[float, float], None]]:
    """A bar on a terminal, and otherwise a line for each tenth of a long recording."""
    from rich.console import Console
    from rich.progress import Progress

    noted = 0
    with Progress(console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()) as bar:
        task = bar.add_task("Transcribing", total=None)

        def update(done: float, total: float) -> None:
            nonlocal noted
            bar.update(task, completed=done, total=total)
            if bar.disable and total > _LONG_SECONDS and int(_NOTES * done / total) > noted:
                noted = int(_NOTES * done / total)
                note(f"transcribed {done:.0f} of {total:.0f} s ({done / total:.0%})")

        yield update
