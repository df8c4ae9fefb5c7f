"""Segments as cues of a few short lines, in SubRip and WebVTT files."""

import html
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from ovenbird.speech.transcript import Segment

_CUE_LINES = 2
_IDEOGRAPHS = "\u3040-\u30ff\u3400-\u9fff"
# What is never broken: a word, or in Chinese and Japanese a character with the punctuation after it.
_PIECE = re.compile(rf"\s*(?:[{_IDEOGRAPHS}][^\w\s]*|[^\s{_IDEOGRAPHS}]+)")


class Cue(NamedTuple):
    start: float
    end: float
    text: str


def srt(segments: Iterable["Segment"], width: int) -> str:
    return "".join(
        f"{number}\n{_times(cue, ',')}\n{cue.text.replace('-->', '->')}\n\n"
        for number, cue in enumerate(_cues(segments, width), 1)
    )


def vtt(segments: Iterable["Segment"], width: int) -> str:
    cues = (f"{_times(cue, '.')}\n{html.escape(cue.text, quote=False)}\n\n" for cue in _cues(segments, width))
    return "WEBVTT\n\n" + "".join(cues)


def one_line(text: str) -> str:
    """A blank line would end a cue."""
    return " ".join(text.split())


def _cues(segments: Iterable["Segment"], width: int) -> Iterator[Cue]:
    """A long segment becomes several cues only if its words say when each is due."""
    for segment in segments:
        pieces = [word.word for word in segment.words] or _PIECE.findall(segment.text)
        lines = _wrapped(pieces, width)
        step = _CUE_LINES if segment.words else len(lines)
        for first in range(0, len(lines), step):
            shown = lines[first : first + step]
            text = "\n".join(one_line("".join(pieces[line.start : line.stop])) for line in shown)
            if segment.words:
                yield Cue(segment.words[shown[0].start].start, segment.words[shown[-1].stop - 1].end, text)
            else:
                yield Cue(segment.start, segment.end, text)


def _wrapped(pieces: Sequence[str], width: int) -> list[range]:
    """The pieces on each line. One that is wider than `width` has a line to itself."""
    lines = [range(0)]
    for index in range(len(pieces)):
        last = lines[-1]
        if last and 0 < width < len(one_line("".join(pieces[last.start : index + 1]))):
            lines.append(range(index, index + 1))
        else:
            lines[-1] = range(last.start, index + 1)
    return lines


def _times(cue: Cue, decimal_mark: str) -> str:
    return f"{_clock(cue.start, decimal_mark)} --> {_clock(cue.end, decimal_mark)}"


def _clock(time: float, decimal_mark: str) -> str:
    seconds, milliseconds = divmod(round(time * 1000), 1000)
    return f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}{decimal_mark}{milliseconds:03}"
