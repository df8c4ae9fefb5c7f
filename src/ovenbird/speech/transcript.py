"""What was said and when, and the files that it is written as."""

import html
import json
from collections.abc import Callable
from dataclasses import asdict, dataclass

from ovenbird.base.errors import OptionError
from ovenbird.speech.languages import LANGUAGES


@dataclass(frozen=True)
class Segment:
    """A phrase, from `start` to `end` in seconds. The fields are those of OpenAI's `verbose_json`.

    `text` keeps the model's leading space, so segments join to the whole text in any script. `seek` is where the
    segment's window began, in hundredths of a second, and the last four figures describe that whole window.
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


@dataclass(frozen=True)
class Transcript:
    """`language` is the code of the one spoken, and `duration` the recording's length in seconds."""

    text: str
    language: str
    duration: float
    segments: list[Segment]

    @property
    def language_name(self) -> str:
        return LANGUAGES[self.language]

    def format(self, kind: str) -> str:
        """The content of a "txt", "srt", "vtt" or "json" file."""
        if kind not in WRITERS:
            raise OptionError(f"format must be one of {', '.join(WRITERS)}, not {kind!r}")
        return WRITERS[kind](self)


def _txt(transcript: Transcript) -> str:
    return "".join(f"{_line(segment)}\n" for segment in transcript.segments)


def _srt(transcript: Transcript) -> str:
    return "".join(
        f"{number}\n{_times(segment, ',')}\n{_line(segment).replace('-->', '->')}\n\n"
        for number, segment in enumerate(transcript.segments, 1)
    )


def _vtt(transcript: Transcript) -> str:
    cues = (
        f"{_times(segment, '.')}\n{html.escape(_line(segment), quote=False)}\n\n" for segment in transcript.segments
    )
    return "WEBVTT\n\n" + "".join(cues)


def _json(transcript: Transcript) -> str:
    return json.dumps(asdict(transcript), ensure_ascii=False) + "\n"


def _line(segment: Segment) -> str:
    """A blank line would end a cue."""
    return " ".join(segment.text.split())


def _times(segment: Segment, decimal_mark: str) -> str:
    return f"{_clock(segment.start, decimal_mark)} --> {_clock(segment.end, decimal_mark)}"


def _clock(time: float, decimal_mark: str) -> str:
    seconds, milliseconds = divmod(round(time * 1000), 1000)
    return f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}{decimal_mark}{milliseconds:03}"


WRITERS: dict[str, Callable[[Transcript], str]] = {"txt": _txt, "srt": _srt, "vtt": _vtt, "json": _json}
