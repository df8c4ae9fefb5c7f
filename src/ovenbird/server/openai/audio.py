"""/v1/audio/transcriptions and /v1/audio/translations"""

import asyncio
import math
import os
from contextlib import ExitStack
from typing import Annotated, Any, ClassVar, Literal

from pydantic import ConfigDict, Field, WithJsonSchema

from ovenbird import Segment, Transcriber, Transcript
from ovenbird.server.errors import ApiError
from ovenbird.server.request import Answer, Json, List, Request
from ovenbird.server.served import Served
from ovenbird.speech.transcript import LINE_WIDTH

Granularity = Literal["segment", "word"]

_PLAIN_TYPES = {"text": "text/plain", "srt": "text/plain", "vtt": "text/vtt"}


def transcriber_of(served: Served[Any]) -> Transcriber:
    """Qwen3-ASR chats too, so it is loaded as an engine."""
    runner = served.runner
    return runner if isinstance(runner, Transcriber) else Transcriber.from_engine(runner, cache_salt=served.cache_salt)


class TranscriptionRequest(Request):
    """A recording to transcribe. It comes as a form, so numbers and flags come as strings.

    `file` is an open binary file.
    """

    model_config = ConfigDict(strict=False)
    JOB = "transcription"
    INPUT = "file"
    NEUTRAL: ClassVar = {
        "chunking_strategy": "auto",
        "include": [],
        "known_speaker_names": [],
    }
    TASK: ClassVar = "transcribe"

    file: Annotated[Any, WithJsonSchema({"type": "string", "format": "binary"})]
    language: str = ""
    prompt: str | None = None
    temperature: float = Field(0, ge=0, le=1)
    response_format: Literal["json", "verbose_json", "text", "srt", "vtt"] = "json"
    stream: bool = False
    timestamp_granularities: List[Granularity] | Granularity = "segment"
    beam_size: int = 1
    vad_filter: bool = False
    line_width: int = Field(LINE_WIDTH, ge=0)

    @property
    def plain_type(self) -> str | None:
        return _PLAIN_TYPES.get(self.response_format)

    async def respond(self, served: Served[Any]) -> Answer:
        if not hasattr(self.file, "read"):
            raise ApiError("this must be an uploaded recording, not a name or an address", field="file")
        if self.stream and self.response_format not in ("json", "text"):
            raise ApiError(f"{self.response_format} cannot be streamed; use json or text", field="response_format")
        loop = asyncio.get_running_loop()
        segments: asyncio.Queue[Segment | None] = asyncio.Queue()

        # The upload is closed when the request ends, and a cancelled call may go on reading for a moment.
        recording = os.fdopen(os.dup(self.file.fileno()), "rb")

        def transcribe() -> Transcript:
            return transcriber_of(served).transcribe(
                recording,
                language=self.language or None,
                translate=self.TASK == "translate",
                prompt=self.prompt,
                temperature=self.temperature,
                word_timestamps="word" in self.timestamp_granularities,
                beam_size=self.beam_size,
                vad_filter=self.vad_filter,
                on_segment=lambda segment: loop.call_soon_threadsafe(segments.put_nowait, segment),
            )

        with served.running(transcribe) as call, ExitStack() as cleanup:
            call.add_done_callback(lambda _: recording.close())
            working = asyncio.wrap_future(call)
            cleanup.callback(working.cancel)
            working.add_done_callback(lambda _: segments.put_nowait(None))
            started = False
            while self.stream and (segment := await segments.get()):
                yield {"type": "transcript.text.delta", "delta": segment.text if started else segment.text.lstrip()}
                started = True
            transcript = await working
        if self.stream:
            yield {"type": "transcript.text.done", "text": transcript.text}
        else:
            yield await served.run(self._whole, transcript)

    def _whole(self, transcript: Transcript) -> Json:
        usage = {"type": "duration", "seconds": math.ceil(transcript.duration)}
        match self.response_format:
            case "json":
                return {"text": transcript.text, "usage": usage}
            case "verbose_json":
                body = transcript.as_dict()
                body.update(task=self.TASK, language=transcript.language_name, usage=usage)
                if "word" in self.timestamp_granularities:
                    words = (word for segment in body["segments"] for word in segment["words"])
                    body["words"] = [word | {"word": word["word"].strip()} for word in words]
                return body
            case "text":
                return {"text": f"{transcript.text}\n"}
            case subtitles:
                return {"text": transcript.format(subtitles, width=self.line_width)}


class TranslationRequest(TranscriptionRequest):
    """A recording to translate into English."""

    TASK: ClassVar = "translate"
