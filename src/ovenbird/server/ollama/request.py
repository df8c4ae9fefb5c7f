"""What /api/chat and /api/generate share: `options`, `format`, and the frame of their answers."""

import re
import time
from abc import abstractmethod
from collections.abc import Sequence
from contextlib import aclosing
from datetime import UTC, datetime
from typing import Any, ClassVar, Literal, Self

from pydantic import PrivateAttr

from ovenbird import Chunk, Engine, Reply
from ovenbird.server.attachments import audio_part, image_part, text_part
from ovenbird.server.catalog import Catalog
from ovenbird.server.conversation import ANY_OBJECT, ConversationRequest, Schema, TopLogprobs, content_of
from ovenbird.server.errors import ApiError
from ovenbird.server.generate import Prompt, generate
from ovenbird.server.logprobs import logprob_entries, text_logprobs
from ovenbird.server.request import Answer, Json, filled
from ovenbird.server.sampling import SETTING_OF
from ovenbird.server.served import Served
from ovenbird.server.workers import WORKERS

# These say how to load a model, which is for the server's flags to decide.
_LOADING_OPTIONS = frozenset(
    {
        *("num_ctx", "num_batch", "num_gpu", "main_gpu", "num_thread", "num_keep", "numa", "low_vram", "f16_kv"),
        *("use_mmap", "use_mlock", "vocab_only", "logits_all", "embedding_only", "draft_num_predict"),
    }
)
_OVERFLOWS: dict[bool | None, str] = {True: "drop_oldest", False: "error"}

# How a WAV, an MP3, a FLAC and an Ogg file begin, in base64.
_SOUND = re.compile(r"UklGR.{6}XQVZF|SUQz|/[/+]|ZkxhQ|T2dnU")


class OllamaRequest(ConversationRequest):
    """A request for text. Its settings come inside `options`, and are checked as if they stood beside it."""

    HARMLESS = ConversationRequest.HARMLESS | _LOADING_OPTIONS | {"shift", "runner"}
    NEUTRAL: ClassVar = {**ConversationRequest.NEUTRAL, "format": ""}
    SHAPED_FIELDS: ClassVar = {"json_schema": "format", "continue_final_message": "messages"}
    DEFAULTS: ClassVar = {"overflow": "drop_oldest"}

    stream: bool = True
    options: Json = {}  # noqa: RUF012 (pydantic copies it)
    format: Literal["json"] | Schema | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    truncate: bool | None = None

    _received: float = PrivateAttr(default_factory=time.perf_counter)

    @classmethod
    def parse(cls, body: Any) -> Self:
        options = body.get("options") if isinstance(body, dict) else None
        if not isinstance(options, dict):
            return super().parse(body)
        given = cls.declared_fields(options, "options.")
        settings = {name: value for name, value in given.items() if name in SETTING_OF or name == "cache_salt"}
        if settings.get("seed") == -1:  # Ollama's word for a random one
            del settings["seed"]
        if settings.get("num_predict") == 0:  # and for no limit
            settings["num_predict"] = -1
        try:
            return super().parse(body | settings)
        except ApiError as error:
            raise (error.against(f"options.{error.field}") if error.field in settings else error) from None

    @property
    @abstractmethod
    def has_input(self) -> bool: ...

    async def prompt_for(self, served: Served[Engine]) -> Prompt:
        return await served.run(self.chat, served.runner)

    @abstractmethod
    def content(self, text: str = "", reasoning: str = "", reply: Reply | None = None) -> Json:
        """The fields that carry a reply, or a piece of one. `reply` brings the tool calls."""

    def closing_fields(self, prompt_tokens: list[int], reply: Reply) -> Json:
        return {}

    async def answer(self, catalog: Catalog) -> Answer:
        """A request with no input only loads the model, or with a `keep_alive` of 0 unloads it."""
        if self.has_input or self.keep_alive != 0:
            async with aclosing(super().answer(catalog)) as answer:
                async for event in answer:
                    yield event
        else:
            served = await catalog.find(self.model, None)
            await WORKERS.run(served.residency.unload, served.slot)
            yield self._frame(served.name, self.content(), done_reason="unload")

    @property
    def job(self) -> str | None:
        return self.JOB if self.has_input else None

    async def respond(self, served: Served[Engine]) -> Answer:
        load_seconds = time.perf_counter() - self._received
        if not self.has_input:
            yield self._frame(served.name, self.content(), done_reason="load")
            return
        async with generate(served, [await self.prompt_for(served)], self.settings(served.settings)) as replies:
            if self.stream:
                yield {}
                async for _, chunk in replies:
                    for piece in self._pieces(chunk):
                        yield self._frame(served.name, piece)
                    if chunk.reply:
                        reply = chunk.reply
                last = self.content()
            else:
                (reply,) = await replies.finished()
                last = self.content(reply.text, reply.reasoning, reply) | await served.run(_logprobs, reply)
        last |= self.closing_fields(replies.prompt_tokens[0], reply) | self.dropped_fields(reply)
        last |= self._statistics(reply, load_seconds)
        yield self._frame(served.name, last, done_reason="length" if reply.finish_reason == "length" else "stop")

    def heartbeat(self) -> Json:
        """Lines of JSON have no comments, so it is an empty piece of the reply."""
        return self._frame(self.model, self.content())

    def shaped_settings(self) -> Json:
        return {
            "json_schema": ANY_OBJECT if self.format == "json" else self.format,
            "logprobs": self.top_logprobs if self.logprobs else None,
            "overflow": _OVERFLOWS.get(self.truncate),
            **self.reasoning_settings(),
        }

    def field_for(self, setting: str) -> str | None:
        field = super().field_for(setting)
        return f"options.{field}" if field in self.options else field

    def _pieces(self, chunk: Chunk) -> Sequence[Json]:
        """Tool calls come whole, once the reply has ended."""
        logprobs = _logprobs(chunk)
        has_calls = chunk.reply and chunk.reply.tool_calls
        if chunk.text or chunk.reasoning or logprobs or has_calls:
            return [self.content(chunk.text, chunk.reasoning, chunk.reply) | logprobs]
        return []

    def _frame(self, served_name: str, fields: Json, *, done_reason: str | None = None) -> Json:
        ending = {"done": True, "done_reason": done_reason} if done_reason else {"done": False}
        return {"model": self.model or served_name, "created_at": timestamp(time.time()), **fields, **ending}

    def _statistics(self, reply: Reply, load_seconds: float) -> Json:
        """Clients divide by the durations, so none is 0."""
        return {
            "total_duration": nanoseconds(time.perf_counter() - self._received),
            "load_duration": nanoseconds(load_seconds),
            "prompt_eval_count": reply.usage.prompt_tokens,
            "prompt_eval_cached_count": reply.usage.cached_tokens,
            "prompt_eval_duration": nanoseconds(reply.timings.first_token),
            "eval_count": reply.usage.completion_tokens,
            "eval_duration": nanoseconds(reply.timings.total - reply.timings.first_token),
        }


def content_with_images(text: str, images: Sequence[str] | None) -> str | list[Json]:
    """Ollama's images are bare base64 of any format, and go before the text. Its clips come among them."""
    parts = [_medium_part(data) for data in images or ()]
    return content_of([*parts, text_part(text)] if text else parts)


def _medium_part(data: str) -> Json:
    return audio_part(data) if _SOUND.match(data) else image_part(f"data:image/*;base64,{data}")


def nanoseconds(seconds: float) -> int:
    return max(1, round(seconds * 1e9))


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat().replace("+00:00", "Z")


def _logprobs(source: Chunk | Reply) -> Json:
    return filled(logprobs=logprob_entries(text_logprobs(source)))
