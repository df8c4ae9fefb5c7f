"""/v1/realtime: OpenAI's realtime API, as far as it transcribes. One connection is one session."""

import base64
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from dataclasses import replace
from typing import Any

from ovenbird.base.errors import InputError, ModelError, OptionError
from ovenbird.formats.sound.pcm import RawDecoder
from ovenbird.server.catalog import Catalog
from ovenbird.server.errors import ApiError
from ovenbird.server.openai.audio import transcriber_of
from ovenbird.server.openai.errors import error_body
from ovenbird.server.openai.realtime_settings import PROVISIONAL, SessionSettings
from ovenbird.server.openai.realtime_turns import TRANSCRIPTION, Turns, new_id
from ovenbird.server.request import Json
from ovenbird.server.served import Served
from ovenbird.speech.live import Listener

_APPEND = "input_audio_buffer.append"


class RealtimeSession:
    """The answers to one client's events. Its model is loaded at the first that needs it, and stays until `close`."""

    def __init__(self, catalog: Catalog, model: str, send: Callable[[Json], Awaitable[None]], *, beta: bool) -> None:
        self._catalog = catalog
        self._send = send
        self._beta = beta
        self._id = new_id("sess")
        self._settings = SessionSettings(model=model)
        self._turns = Turns()
        self._using = AsyncExitStack()
        self._served: Served[Any]
        self._listener: Listener | None = None
        self._decoder = RawDecoder()
        self._guess = ""

    async def greet(self) -> None:
        await self._describe("created")

    async def close(self) -> None:
        await self._using.aclose()

    async def handle(self, events: list[Any]) -> None:
        """All that has come meanwhile. Sound that has piled up is heard at once, which is how a slow model catches up.

        A bad event gets an error, and the session goes on.
        """
        sound = bytearray()
        for event in events:
            try:
                if isinstance(event, ApiError):
                    raise event
                if not isinstance(event, dict) or not isinstance(event.get("type"), str):
                    raise ApiError("an event must be a JSON object with a type", field="type")
                if event["type"] == _APPEND:
                    sound += _audio_of(event)
                else:
                    await self._hear(sound)
                    await self._obey(event)
            except (ApiError, InputError, OptionError) as error:
                await self.report(error, event.get("event_id") if isinstance(event, dict) else None)
        await self._hear(sound)

    async def report(self, error: Exception, event_id: object = None) -> None:
        if isinstance(error, InputError | ModelError | OptionError):
            error = ApiError(str(error), field=error.field)
        body = error_body(ApiError.of(error))["error"] | {"event_id": event_id if isinstance(event_id, str) else None}
        await self._emit({"type": "error", "error": body})

    async def _obey(self, event: Json) -> None:
        match event["type"]:
            case "session.update" | "transcription_session.update":
                self._beta = self._beta or event["type"] != "session.update"
                await self._update(self._settings.updated(event.get("session")))
            case "input_audio_buffer.commit":
                if not (self._listener and self._turns.has_sound(self._listener.seconds)):
                    raise ApiError("there is no sound to commit", code="input_audio_buffer_commit_empty")
                await self._end_turn()
            case "input_audio_buffer.clear":
                if self._listener:
                    self._listener.discard()
                    self._turns.clear(self._listener.seconds)
                await self._emit({"type": "input_audio_buffer.cleared"})
            case other:
                raise ApiError(f"{other!r:.80} is not supported; this server's sessions only transcribe", field="type")

    async def _update(self, settings: SessionSettings) -> None:
        """Settings that are refused change nothing. Sound that came before them is heard with the old ones."""
        if self._listener is None or not settings.hears_like(self._settings):
            await self._start(settings)
        self._settings = settings
        await self._describe("updated")

    async def _start(self, settings: SessionSettings) -> None:
        found = await self._catalog.find(settings.model, "transcription")
        async with AsyncExitStack() as using:
            served = await using.enter_async_context(replace(found, cache_salt=self._id).in_use())
            listener = await served.run(lambda: transcriber_of(served).listener(**settings.for_listener()))
            if self._listener:
                await self._emit(*self._turns.add(await self._served.run(self._listener.finish), self._settings.pause))
                self._turns.offset += self._listener.seconds
            await self._using.aclose()
            self._using = using.pop_all()
        self._served = served
        self._listener = listener
        self._decoder = RawDecoder(settings.encoding)

    async def _hear(self, sound: bytearray) -> None:
        if not sound:
            return
        data = bytes(sound)
        sound.clear()
        if self._listener is None:
            await self._start(self._settings)
        listener = self._listener
        assert listener
        pause = self._settings.pause
        segments = await self._served.run(lambda: listener.feed(self._decoder.decode(data)))
        await self._emit(*self._turns.add(segments, pause))
        if pause is not None:
            await self._emit(*self._turns.follow(listener.pending_speech, listener.seconds, pause))
        guess = await self._served.run(listener.provisional) if PROVISIONAL in self._settings.include else self._guess
        if guess != self._guess:
            self._guess = guess
            await self._emit({"type": f"{TRANSCRIPTION}.provisional", "item_id": self._turns.item_id, "text": guess})

    async def _end_turn(self) -> None:
        assert self._listener
        pause = self._settings.pause
        await self._emit(*self._turns.add(await self._served.run(self._listener.flush), pause))
        await self._emit(*self._turns.end(self._listener.seconds))

    async def _describe(self, what: str) -> None:
        kind = "transcription_session" if self._beta else "session"
        await self._emit({"type": f"{kind}.{what}", "session": {"id": self._id} | self._settings.describe(self._beta)})

    async def _emit(self, *events: Json) -> None:
        for event in events:
            await self._send({"event_id": new_id("event")} | event)


def _audio_of(event: Json) -> bytes:
    try:
        return base64.b64decode(event.get("audio"), validate=True)  # type: ignore[arg-type]
    except (TypeError, ValueError):
        raise ApiError("this must be samples in base64", field="audio") from None
