"""A realtime session's settings, in the form of OpenAI's API and in that of its beta."""

from dataclasses import dataclass, replace
from typing import Any, Literal, Self

from pydantic import Field, ValidationError

from ovenbird.formats.sound import SAMPLE_RATES
from ovenbird.formats.sound.pcm import Encoding
from ovenbird.server.request import Json, List, Shape, explain

PROVISIONAL = "item.input_audio_transcription.provisional"  # our own, for `include`

_USUAL_RATE = 24_000
_TELEPHONE_RATE = 8000
_ENCODINGS: dict[str, Encoding] = {"audio/pcm": "pcm", "audio/pcmu": "pcmu", "audio/pcma": "pcma"}
_BETA_ENCODINGS: dict[str, Encoding] = {"pcm16": "pcm", "g711_ulaw": "pcmu", "g711_alaw": "pcma"}
_SEMANTIC_PAUSES = {"low": 2.0, "medium": 1.0, "auto": 1.0, "high": 0.5}  # turns are found by their pauses alone


class _Format(Shape):
    type: Literal["audio/pcm", "audio/pcmu", "audio/pcma"] = "audio/pcm"
    rate: int | None = Field(None, ge=SAMPLE_RATES[0], le=SAMPLE_RATES[-1])


class _Transcription(Shape):
    model: str | None = None
    language: str | None = None
    languages: List[str] | None = None
    prompt: str | None = None
    keywords: List[str] | None = None


class _TurnDetection(Shape):
    type: Literal["server_vad", "semantic_vad"] = "server_vad"
    silence_duration_ms: int = Field(500, ge=0, le=60_000)
    eagerness: Literal["low", "medium", "high", "auto"] = "auto"

    @property
    def pause(self) -> float:
        return self.silence_duration_ms / 1000 if self.type == "server_vad" else _SEMANTIC_PAUSES[self.eagerness]


class _Input(Shape):
    format: _Format | None = None
    transcription: _Transcription | None = None
    turn_detection: _TurnDetection | None = None


class _Audio(Shape):
    input: _Input = Field(default_factory=_Input)


class _Session(Shape):
    type: Literal["transcription"] = "transcription"
    audio: _Audio = Field(default_factory=_Audio)
    include: List[Literal["item.input_audio_transcription.provisional"]] | None = None
    # The beta's
    input_audio_format: Literal["pcm16", "g711_ulaw", "g711_alaw"] | None = None
    input_audio_transcription: _Transcription | None = None
    turn_detection: _TurnDetection | None = None


class _Update(Shape):
    session: _Session


@dataclass(frozen=True)
class SessionSettings:
    """`pause` is the seconds of silence that end a turn, or None if only the client ends one."""

    model: str = ""
    language: str | None = None
    prompt: str | None = None
    encoding: Encoding = "pcm"
    rate: int = _USUAL_RATE
    pause: float | None = 0.5
    include: tuple[str, ...] = ()

    def updated(self, given: Any) -> Self:
        """A field that is left out stays as it is."""
        try:
            session = _Update.model_validate({"session": given}).session
        except ValidationError as error:
            raise explain(error, {"session": given}) from None
        changes: dict[str, Any] = {}
        if format := session.audio.input.format:
            changes |= _format(_ENCODINGS[format.type], format.rate)
        if session.input_audio_format:
            changes |= _format(_BETA_ENCODINGS[session.input_audio_format], None)
        if transcription := session.audio.input.transcription or session.input_audio_transcription:
            changes |= _hints(transcription)
        for holder in (session.audio.input, session):
            if "turn_detection" in holder.model_fields_set:
                changes["pause"] = holder.turn_detection and holder.turn_detection.pause
        if "include" in session.model_fields_set:
            changes["include"] = tuple(session.include or ())
        return replace(self, **changes)

    def hears_like(self, other: Self) -> bool:
        return replace(self, pause=other.pause, include=other.include) == other

    def for_listener(self) -> dict[str, Any]:
        return {"sample_rate": self.rate, "language": self.language, "prompt": self.prompt}

    def describe(self, beta: bool) -> Json:
        transcription = {"model": self.model, "language": self.language, "prompt": self.prompt}
        turns = None if self.pause is None else {"type": "server_vad", "silence_duration_ms": round(1000 * self.pause)}
        common = {"object": "realtime.transcription_session", "type": "transcription"}
        if beta:
            [name] = (name for name, encoding in _BETA_ENCODINGS.items() if encoding == self.encoding)
            return common | {
                "input_audio_format": name,
                "input_audio_transcription": transcription,
                "turn_detection": turns,
            }
        format = {"type": f"audio/{self.encoding}", "rate": self.rate}
        return common | {
            "audio": {"input": {"format": format, "transcription": transcription, "turn_detection": turns}}
        }


def _format(encoding: Encoding, rate: int | None) -> dict[str, Any]:
    return {"encoding": encoding, "rate": rate or (_USUAL_RATE if encoding == "pcm" else _TELEPHONE_RATE)}


def _hints(given: _Transcription) -> dict[str, Any]:
    """Several `languages` leave it to be detected. Keywords join the prompt, which is how a model learns spellings."""
    hints: dict[str, Any] = {"model": given.model} if given.model else {}
    if {"language", "languages"} & given.model_fields_set:
        languages = [given.language] if given.language else given.languages or []
        hints["language"] = languages[0] if len(languages) == 1 else None
    if {"prompt", "keywords"} & given.model_fields_set:
        hints["prompt"] = " ".join(filter(None, [given.prompt, ", ".join(given.keywords or ())])) or None
    return hints
