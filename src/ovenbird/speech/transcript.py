"""What was said and when, and the files that it is written as."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any

from ovenbird.base.errors import OptionError
from ovenbird.speech import subtitles
from ovenbird.speech.languages import LANGUAGES

FORMATS = ("txt", "srt", "vtt", "json")
LINE_WIDTH = 42  # characters, as most broadcasters have it


@dataclass(frozen=True)
class Word:
    """`word` keeps its leading space and its punctuation. `probability` is the mean of its tokens'."""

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
    """`language` is the code of the one spoken, and `duration` the recording's length in seconds."""

    text: str
    language: str
    duration: float
    segments: list[Segment]

    @property
    def language_name(self) -> str:
        return LANGUAGES[self.language]

    def as_dict(self) -> dict[str, Any]:
        """For JSON. A segment has the key "words" only if it has any."""
        whole = asdict(self)
        for segment in whole["segments"]:
            if not segment["words"]:
                del segment["words"]
        return whole

    def format(self, kind: str, *, width: int = LINE_WIDTH) -> str:
        """The content of a "txt", "srt", "vtt" or "json" file. Subtitles wrap at `width` characters, unless it is 0."""
        if type(width) is not int or width < 0:
            raise OptionError(f"width must be a whole number from 0, not {width!r:.40}", field="width")
        match kind:
            case "txt":
                return "".join(f"{subtitles.one_line(segment.text)}\n" for segment in self.segments)
            case "srt":
                return subtitles.srt(self.segments, width)
            case "vtt":
                return subtitles.vtt(self.segments, width)
            case "json":
                return json.dumps(self.as_dict(), ensure_ascii=False) + "\n"
        raise OptionError(f"format must be one of {', '.join(FORMATS)}, not {kind!r}")
