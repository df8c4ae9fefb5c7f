"""What every request for text shares: its sampling fields, and running its sessions."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager
from functools import partial
from typing import Annotated, Any, ClassVar

from pydantic import Field

from ovenbird import Chunk, Engine, InputError, Logprob, Reply, Session
from ovenbird.server import limits
from ovenbird.server.catalog import Catalog, Served
from ovenbird.server.errors import ApiError
from ovenbird.server.openai.request import Json, List, Request, check_may_fit

Prompt = str | list[int] | tuple[Json, ...]  # raw text, token ids or messages
Chunks = AsyncIterator[tuple[int, Chunk]]

_SEEDS = 1 << 64
_MIN_LOGPROB = -9999.0  # what OpenAI sends for an impossible token: JSON has no infinity


class Sampling(Request):
    """These fields are settings of the same name. Those from `top_k` on are not OpenAI's."""

    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    logit_bias: dict[str, Annotated[float, Field(ge=-100, le=100)]] | None = Field(None, fail_fast=True)
    seed: int | None = Field(None, ge=-(_SEEDS // 2), lt=_SEEDS)
    stop: str | Annotated[List[str], Field(max_length=limits.STOP_STRINGS)] | None = None
    top_k: int | None = Field(None, ge=0)
    min_p: float | None = Field(None, ge=0, le=1)
    repeat_penalty: float | None = Field(None, gt=0)
    ignore_eos: bool | None = None
    regex: str | None = Field(None, max_length=limits.SCHEMA_BYTES)
    grammar: str | None = Field(None, max_length=limits.SCHEMA_BYTES)


_SETTINGS = Sampling.model_fields.keys() - Request.model_fields.keys()


class GenerationRequest(Sampling):
    # These steer billing, storage, caching or speed. None of them changes the answer.
    HARMLESS = Request.HARMLESS | {
        *("metadata", "store", "service_tier", "safety_identifier", "prediction", "cache_prompt"),
        *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
    }
    NEUTRAL: ClassVar[Mapping[str, Any]] = {"grammar": "", "regex": "", "stop": ""}
    RENAMED: ClassVar[Mapping[str, str]] = {}

    stream: bool = False

    @asynccontextmanager
    async def generating(
        self, catalog: Catalog, served: Served[Engine], prompts: Sequence[Prompt], own_settings: Json, n: int = 1
    ) -> AsyncIterator[Chunks]:
        """Start `n` replies to each prompt, and give their chunks as they come, each with its reply's index.

        Entering raises for whatever is wrong with the request. Leaving, by any way, ends the work.
        """
        given = self.model_dump(include=set(_SETTINGS)) | own_settings
        settings = {**served.settings, **{name: value for name, value in given.items() if value is not None}}
        sessions = ExitStack()

        def start(prompt: Prompt, choice: int) -> AsyncIterator[Chunk]:
            seed = {"seed": (settings["seed"] + choice) % _SEEDS} if "seed" in settings else {}
            session = sessions.enter_context(served.runner.session(**settings | seed))
            _add(prompt, session, served.runner)
            return session.astream()

        # Rendering, tokenising and compiling a grammar are too slow for the event loop.
        starting = asyncio.get_running_loop().run_in_executor(
            None, lambda: [start(prompt, choice) for prompt in prompts for choice in range(n)]
        )
        pumps: list[asyncio.Task[None]] = []
        try:
            with self.naming_fields(self.RENAMED):
                streams = await asyncio.shield(starting)
                queue: _Queue = asyncio.Queue()
                pumps = [asyncio.create_task(_pump(index, stream, queue)) for index, stream in enumerate(streams)]
                yield _drain(queue, len(streams), partial(catalog.announce, served))
        finally:
            for pump in pumps:
                pump.cancel()
            if starting.done():
                sessions.close()
            else:  # A thread cannot be cancelled, so its sessions are closed as soon as it returns.
                starting.add_done_callback(lambda _: sessions.close())


def _add(prompt: Prompt, session: Session, engine: Engine) -> None:
    if isinstance(prompt, tuple):
        if session.settings.overflow == "error":
            check_may_fit(sum(len(message["content"]) for message in prompt), engine, "the conversation")
        session.add_messages(prompt)
        return
    check_may_fit(len(prompt), engine, "the prompt")
    # Whoever sends a raw prompt has applied the template, so the spelling of a control token means that token.
    session.add_query_chunk(prompt, parse_special=True)
    if not session.tokens:
        raise InputError("it is empty, so there is nothing to continue")


_Queue = asyncio.Queue[tuple[int, Chunk | Exception]]


async def _pump(index: int, stream: AsyncIterator[Chunk], queue: _Queue) -> None:
    try:
        async for chunk in stream:
            queue.put_nowait((index, chunk))
    except Exception as error:
        queue.put_nowait((index, error))


async def _drain(queue: _Queue, unfinished: int, on_reply: Callable[[Reply], None]) -> Chunks:
    while unfinished:
        index, chunk = await queue.get()
        if isinstance(chunk, Exception):
            raise chunk
        if chunk.reply:
            if chunk.reply.finish_reason == "cancelled":
                raise ApiError("the server is stopping", status=503)
            unfinished -= 1
            on_reply(chunk.reply)
        yield index, chunk


def text_logprobs(source: Chunk | Reply) -> list[Logprob] | None:
    """Without the token that stopped the reply, unless that is part of the text."""
    reply, logprobs = source.reply if isinstance(source, Chunk) else source, source.logprobs
    if logprobs and reply and reply.finish_reason != "length" and not reply.text.encode().endswith(logprobs[-1].bytes):
        return logprobs[:-1]
    return logprobs


def finite(logprob: Logprob) -> float:
    return max(_MIN_LOGPROB, logprob.logprob)


def logprob_entries(logprobs: Sequence[Logprob] | None) -> list[Json]:
    def entry(one: Logprob) -> Json:
        return {"token": one.text, "bytes": list(one.bytes), "logprob": finite(one)}

    return [entry(chosen) | {"top_logprobs": list(map(entry, chosen.alternatives))} for chosen in logprobs or ()]
