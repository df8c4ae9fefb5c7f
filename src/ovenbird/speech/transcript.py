"""What was said and when, and the files that it is written as."""

import html
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

from ovenbird.base.errors import OptionError
from ovenbird.speech.languages import LANGUAGES

_CUE_LINES = 2
_VTT_HEADER = "WEBVTT\n\n"
_IDEOGRAPHS = "\u3040-\u30ff\u3400-\u9fff"
# What is never broken: a word, or in Chinese and Japanese a character with the punctuation after it.
_PIECE = re.compile(rf"\s*(?:[{_IDEOGRAPHS}][^\w\s]*|[^\s{_IDEOGRAPHS}]+)")
FORMATS = ("txt", "srt", "vtt", "json")
LINE_WIDTH = 42  # characters, as most broadcasters have it


@dataclass(frozen=True)
class Word:
    """A timed word, with its leading space and its punctuation. `probability` is the mean of its tokens'."""

    word: str
    start: float
    end: float
    probability: float


@dataclass(frozen=True)
class Segment:
    """A phrase, from `start` to `end` in seconds. The fields are those of OpenAI's `verbose_json`.

    `text` keeps the model's leading space, so segments join to the whole text in any script. `seek` is where the
    segment's window began, in hundredths of a second, and the last four figures describe that whole window.
    `words` is empty unless `word_timestamps` was asked for.
    """

    id: int
    seek: int
    start: float
    end: float
    text: str
    tokens: list[int]
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float
    words: list[Word] = field(default_factory=list)


@dataclass(frozen=True)
class Transcript:
    """The text of a recording. `language` is the code of the one spoken, and `duration` is in seconds."""

    text: str
    language: str
    duration: float
    segments: list[Segment]

    @property
    def language_name(self) -> str:
        return LANGUAGES[self.language]

    def as_dict(self) -> dict[str, Any]:
        """For JSON. A segment has the key "words" only if it has any."""
        return asdict(self) | {"segments": [_as_dict(segment) for segment in self.segments]}

    def format(self, kind: str, *, width: int = LINE_WIDTH) -> str:
        """The content of a "txt", "srt", "vtt" or "json" file. Subtitles wrap at `width` characters, unless it is 0."""
        if type(width) is not int or width < 0:
            raise OptionError(f"width must be a whole number from 0, not {width!r:.40}", field="width")
        match kind:
            case "txt":
                return "".join(f"{_one_line(segment.text)}\n" for segment in self.segments)
            case "srt":
                return _srt(self.segments, width, itertools.count(1))
            case "vtt":
                return _VTT_HEADER + _vtt(self.segments, width)
            case "json":
                return json.dumps(self.as_dict(), ensure_ascii=False) + "\n"
        raise OptionError(f"format must be one of {', '.join(FORMATS)}, not {kind!r}")


class LiveWriter:
    """A file of a `kind` that `Transcript.format` has, a segment at a time. As "json", each is a line of its own."""

    def __init__(self, kind: str, width: int) -> None:
        self.header = _VTT_HEADER if kind == "vtt" else ""
        self._kind = kind
        self._width = width
        self._numbers = itertools.count(1)

    def text_of(self, segment: Segment) -> str:
        match self._kind:
            case "srt":
                return _srt([segment], self._width, self._numbers)
            case "vtt":
                return _vtt([segment], self._width)
            case "json":
                return json.dumps(_as_dict(segment), ensure_ascii=False) + "\n"
        return f"{_one_line(segment.text)}\n"


class Cue(NamedTuple):
    """One subtitle, and the seconds between which it is shown."""

    start: float
    end: float
    text: str


def _as_dict(segment: Segment) -> dict[str, Any]:
    return {key: value for key, value in asdict(segment).items() if key != "words" or value}


def _srt(segments: Iterable[Segment], width: int, numbers: Iterator[int]) -> str:
    return "".join(
        f"{number}\n{_times(cue, ',')}\n{cue.text.replace('-->', '->')}\n\n"
        for cue, number in zip(_cues(segments, width), numbers, strict=False)
    )


def _vtt(segments: Iterable[Segment], width: int) -> str:
    cues = (f"{_times(cue, '.')}\n{html.escape(cue.text, quote=False)}\n\n" for cue in _cues(segments, width))
    return "".join(cues)


def _one_line(text: str) -> str:
    """A blank line would end a cue."""
    return " ".join(text.split())


def _cues(segments: Iterable[Segment], width: int) -> Iterator[Cue]:
    """A long segment becomes several cues only if its words say when each is due."""
    for segment in segments:
        pieces = [word.word for word in segment.words] or _PIECE.findall(segment.text)
        lines = _wrapped(pieces, width)
        step = _CUE_LINES if segment.words else len(lines)
        for first in range(0, len(lines), step):
            shown = lines[first : first + step]
            text = "\n".join(_one_line("".join(pieces[line.start : line.stop])) for line in shown)
            if segment.words:
                yield Cue(segment.words[shown[0].start].start, segment.words[shown[-1].stop - 1].end, text)
            else:
                yield Cue(segment.start, segment.end, text)


def _wrapped(pieces: Sequence[str], width: int) -> list[range]:
    """The pieces on each line. One that is wider than `width` has a line to itself."""
    lines = [range(0)]
    for index in range(len(pieces)):
        last = lines[-1]
        if last and 0 < width < len(_one_line("".join(pieces[last.start : index + 1]))):
            lines.append(range(index, index + 1))
        else:
            lines[-1] = range(last.start, index + 1)
    return lines


def _times(cue: Cue, decimal_mark: str) -> str:
    return f"{_clock(cue.start, decimal_mark)} --> {_clock(cue.end, decimal_mark)}"


def _clock(time: float, decimal_mark: str) -> str:
    seconds, milliseconds = divmod(round(time * 1000), 1000)
    return f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}{decimal_mark}{milliseconds:03}"
