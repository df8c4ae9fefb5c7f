"""`ovenbird transcribe`"""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import typer

import ovenbird
from ovenbird.base.errors import InputError, OptionError
from ovenbird.base.files import atomic_path
from ovenbird.cli.flags import ENGINE, only, with_flags
from ovenbird.cli.terminal import mode_for_result_of, new_progress, note, show

Format = Literal["txt", "srt", "vtt", "json"]

_LONG_SECONDS = 30
_NOTES = 10
_AUDIO_HELP = "Recordings or videos; - for standard input, which is the default with --live."
_RATE_HELP = "With --live: the stream is 16-bit mono samples at this rate, with no header."
_OUTPUT_HELP = "Write to this file, or into this folder with a file for each recording."


@with_flags(options=only(ENGINE, "device", "mode", "threads", "cache_dir", "quantize", "device_properties"))
def transcribe(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A Whisper or Qwen3-ASR model.")],
    audio: Annotated[list[str] | None, typer.Argument(metavar="AUDIO...", help=_AUDIO_HELP)] = None,
    kind: Annotated[Format | None, typer.Option("--format", help="Default: the output's suffix, or txt.")] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help=_OUTPUT_HELP)] = None,
    language: Annotated[str | None, typer.Option(help="A code or an English name. Default: detect it.")] = None,
    translate: Annotated[bool, typer.Option("--translate", help="Write English, whatever is spoken.")] = False,
    prompt: Annotated[str | None, typer.Option(help="Text with the names and spellings to expect.")] = None,
    temperature: Annotated[float, typer.Option(help="Of the first try at each window; 0 is greedy.")] = 0.0,
    word_timestamps: Annotated[bool, typer.Option("--word-timestamps", help="Time each word.")] = False,
    beam_size: Annotated[int, typer.Option(help="Search with this many beams.", metavar="N")] = 1,
    vad_filter: Annotated[bool, typer.Option("--vad-filter", help="Skip long pauses.")] = False,
    width: Annotated[int, typer.Option(help="Of a subtitle's line; 0 never wraps.", metavar="N", min=0)] = 42,
    live: Annotated[bool, typer.Option("--live", help="Write the words as the sound arrives.")] = False,
    sample_rate: Annotated[int | None, typer.Option(help=_RATE_HELP, metavar="HZ", min=1)] = None,
    *,
    options: dict[str, Any],
) -> None:
    """Turn speech into text or subtitles with a speech model."""
    audio = audio or (["-"] if live else [])
    if not audio or (live and len(audio) > 1):
        raise typer.BadParameter("--live takes one stream" if live else "name a recording, or give --live")
    if sample_rate and not live:
        raise typer.BadParameter("--sample-rate needs --live; a file has its own rate")
    settings: dict[str, Any] = {
        "language": language,
        "translate": translate,
        "prompt": prompt,
        "temperature": temperature,
        "word_timestamps": word_timestamps,
        "beam_size": beam_size,
        "vad_filter": vad_filter,
    }
    suffix = output.suffix[1:].lower() if output and not output.is_dir() else ""
    chosen = kind or (suffix if suffix in get_args(Format) else "txt")
    targets = _targets(audio, output, chosen)
    if live:
        from ovenbird.cli.live import transcribe_live
        from ovenbird.speech.transcript import LiveWriter

        [(name, target)] = targets.items()
        if target and target.exists():
            raise OptionError(f"{target} exists, and --live would overwrite it from the start; choose another name")
        with ovenbird.Transcriber(model, **options) as transcriber:
            transcribe_live(transcriber, name, target, LiveWriter(chosen, width), sample_rate, **settings)
        return
    failed = False
    with ovenbird.Transcriber(model, **options) as transcriber:
        for name, target in targets.items():
            try:
                with _progress() as progress:
                    recording = sys.stdin.buffer if name == "-" else name
                    transcript = transcriber.transcribe(recording, progress=progress, **settings)
            except InputError as error:  # one bad file does not stop the others
                if len(targets) == 1:
                    raise
                note(f"error: {error}")
                failed = True
                continue
            heading = f"==> {name} <==\n" if len(targets) > 1 and not target and chosen != "json" else ""
            _write(heading + transcript.format(chosen, width=width), target, name)
            if not transcript.segments:
                note(f"no speech was found in {name}")
    if failed:
        raise typer.Exit(1)


def _targets(audio: list[str], output: Path | None, kind: str) -> dict[str, Path | None]:
    """Where each transcript goes. It is checked before a model is downloaded, or an hour transcribed, for nothing."""
    for name in audio:
        if name != "-" and not Path(name).exists():
            raise InputError(f"{name}: no such file")
    if output is None:
        return dict.fromkeys(audio)
    if len(audio) > 1 and not output.is_dir():
        raise OptionError(f"with several recordings, --output must be a folder that exists, which {output} is not")
    targets = {name: output / f"{Path(name).stem}.{kind}" if output.is_dir() else output for name in audio}
    taken = {Path(name).resolve(): f"the recording {name}" for name in audio}
    for name, target in targets.items():
        if (target.exists() and not target.is_file()) or not os.access(target.parent, os.W_OK):
            raise OptionError(f"cannot write {target}: name a file in a folder that exists and may be written")
        if other := taken.get(target.resolve()):
            raise OptionError(f"{target} would replace {other}; choose another name")
        taken[target.resolve()] = f"the transcript of {name}"
    return {**targets}


def _write(content: str, target: Path | None, recording: str) -> None:
    if target:
        with atomic_path(target, mode_for_result_of(recording)) as partial:
            partial.write_text(content, "utf-8")
    else:
        show(content, end="")


@contextmanager
def _progress() -> Iterator[Callable[[float, float], None]]:
    """A bar on a terminal, and otherwise a line for each tenth of a long recording."""
    noted = 0
    with new_progress(transient=True) as bar:
        task = bar.add_task("Transcribing", total=None)

        def update(done: float, total: float) -> None:
            nonlocal noted
            bar.update(task, completed=done, total=total)
            if bar.disable and total > _LONG_SECONDS and int(_NOTES * done / total) > noted:
                noted = int(_NOTES * done / total)
                note(f"transcribed {done:.0f} of {total:.0f} s ({done / total:.0%})")

        yield update
