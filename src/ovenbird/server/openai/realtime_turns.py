"""A realtime session's turns: each is an item that gets final words as deltas, until a pause or a commit ends it."""

import secrets
from collections.abc import Iterator

from ovenbird import Segment
from ovenbird.server.request import Json

TRANSCRIPTION = "conversation.item.input_audio_transcription"


def new_id(kind: str) -> str:
    return f"{kind}_{secrets.token_hex(12)}"


class Turns:
    """The events that tell of a session's turns. Times are seconds of a listener's sound, which began at `offset`.

    A `pause` is the silence that ends a turn, or None if only the client does.
    """

    def __init__(self) -> None:
        self.offset = 0.0
        self.item_id = new_id("item")
        self._previous_id: str | None = None
        self._text = ""
        self._began = 0.0  # these two count from the session's start
        self._spoke_until: float | None = None  # set once this turn's speech has been announced

    def has_sound(self, now: float) -> bool:
        return self.offset + now > self._began or bool(self._text)

    def add(self, segments: list[Segment], pause: float | None) -> Iterator[Json]:
        for segment in segments:
            if pause is not None:
                yield from self._note_speech(segment.start, segment.end, pause)
            delta = segment.text if self._text else segment.text.lstrip()
            self._text += delta
            yield {"type": f"{TRANSCRIPTION}.delta", "item_id": self.item_id, "content_index": 0, "delta": delta}

    def follow(self, pending: tuple[float, float] | None, now: float, pause: float) -> Iterator[Json]:
        """Begin a turn for speech that has no final words yet, or end one whose speaker has stopped."""
        if pending:
            yield from self._note_speech(*pending, pause)
        else:
            yield from self._end_if_silent(now, pause)

    def clear(self, now: float) -> None:
        self._next(self.offset + now)

    def end(self, now: float) -> Iterator[Json]:
        item = {"item_id": self.item_id}
        stop = self.offset + now
        if self._spoke_until is not None:
            yield {"type": "input_audio_buffer.speech_stopped", "audio_end_ms": round(1000 * stop)} | item
        yield {"type": "input_audio_buffer.committed", "previous_item_id": self._previous_id} | item
        usage = {"type": "duration", "seconds": round(stop - self._began, 3)}
        yield {
            "type": f"{TRANSCRIPTION}.completed",
            "content_index": 0,
            "transcript": self._text,
            "usage": usage,
        } | item
        self._previous_id = self.item_id
        self._next(stop)

    def _note_speech(self, start: float, end: float, pause: float) -> Iterator[Json]:
        yield from self._end_if_silent(start, pause)
        if self._spoke_until is None:
            self._began = max(self._began, self.offset + start)
            began = round(1000 * self._began)
            yield {"type": "input_audio_buffer.speech_started", "audio_start_ms": began, "item_id": self.item_id}
        self._spoke_until = max(self._spoke_until or 0, self.offset + end)

    def _end_if_silent(self, now: float, pause: float) -> Iterator[Json]:
        if self._spoke_until is not None and self.offset + now > self._spoke_until + pause:
            yield from self.end(self._spoke_until + pause - self.offset)

    def _next(self, began: float) -> None:
        self.item_id = new_id("item")
        self._text = ""
        self._began = began
        self._spoke_until = None
