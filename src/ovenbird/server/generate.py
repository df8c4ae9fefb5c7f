"""The one way to text, whatever the dialect: prompts and settings in, chunks out."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from ovenbird import Chunk, Engine, InputError, Reply, Session
from ovenbird.base.cancellation import checkpoint
from ovenbird.server import limits
from ovenbird.server.errors import ApiError
from ovenbird.server.request import Json, check_may_fit
from ovenbird.server.served import Served

log = logging.getLogger(__name__)

LOG_PROGRESS_SECONDS = 5.0

_SEEDS = 1 << 64
_PROGRESS_SECONDS = 0.1


@dataclass(frozen=True)
class Chat:
    """Messages for the chat template, after any raw `preamble`."""

    messages: Sequence[Json]
    preamble: Sequence[int] = ()


@dataclass(frozen=True)
class Infill:
    """The text around a gap. `middle` is the start of what fills it, and `files` are other files' names and texts."""

    prefix: str
    suffix: str
    middle: str = ""
    files: Sequence[tuple[str, str]] | None = None


Prompt = str | list[int] | Chat | Infill


@asynccontextmanager
async def generate(
    served: Served[Engine], prompts: Sequence[Prompt], settings: Mapping[str, Any], n: int = 1
) -> AsyncIterator["Replies"]:
    """Start `n` replies to each prompt. Entering raises for a bad request, and leaving by any way ends the work."""
    replies = Replies(served, settings)
    # Rendering, tokenising and compiling a grammar are too slow for the event loop.
    with served.running(replies.start, prompts, n) as starting:
        try:
            await asyncio.wrap_future(starting)
            replies.begin_reading()
            yield replies
        finally:
            replies.stop_reading()
            starting.add_done_callback(lambda _: replies.close())  # at once, unless its thread is still running


class Replies:
    """The replies to one request, numbered prompt by prompt. Iterate for each chunk, with its reply's number.

    A reply runs only as far ahead of its reader as the engine lets it, so a client that stops reading stops the work.
    """

    def __init__(self, served: Served[Engine], settings: Mapping[str, Any]) -> None:
        self.prompt_tokens: list[list[int]] = []  # of each prompt
        self._served = served
        self._settings = {**settings, "cache_salt": served.cache_salt}
        self._sessions = ExitStack()
        self._streams: list[AsyncIterator[Chunk]] = []
        self._tasks: list[asyncio.Task[None]] = []
        self._queue: _Queue = asyncio.Queue()
        self._has_chunks = asyncio.Event()
        self._began = time.monotonic()
        self._logprob_tokens = 0

    def start(self, prompts: Sequence[Prompt], n: int) -> None:
        """Each prompt is prepared once, and its other choices are clones."""
        if len(prompts) * n > 1:  # One reply seldom reaches its `max_tokens`, so that is counted as it is written.
            self._check_logprobs(len(prompts) * n * (self._settings.get("max_tokens") or 0))
        sessions: list[tuple[Session, int]] = []
        for prompt in prompts:
            checkpoint()
            first = self._sessions.enter_context(self._served.runner.session(**self._settings))
            _add(prompt, first, self._served.runner)
            self.prompt_tokens.append(first.tokens)
            seed = first.settings.seed or 0
            sessions.append((first, seed))
            sessions += [(self._sessions.enter_context(first.clone()), (seed + i) % _SEEDS) for i in range(1, n)]
        if self._settings.get("prompt_logprobs") is not None:
            self._logprob_tokens = n * sum(map(len, self.prompt_tokens))
            self._check_logprobs(self._logprob_tokens)
        for session, seed in sessions:
            checkpoint()
            self._streams.append(session.astream(seed=seed))
        self._served.activity.sessions = [session for session, _ in sessions]

    def begin_reading(self) -> None:
        self._queue = asyncio.Queue(len(self._streams))
        work = [self._pump(index, stream) for index, stream in enumerate(self._streams)]
        self._tasks = list(map(asyncio.create_task, [*work, self._log_progress()]))

    def stop_reading(self) -> None:
        for task in self._tasks:
            task.cancel()
        self._tasks.clear()  # their tracebacks lead back here, and such a cycle outlives the request by far

    async def prompt_progress(self) -> AsyncIterator[Json]:
        """llama-server's `prompt_progress`: at once, and then whenever it changes, until the first chunk is ready."""
        processed = None
        while True:
            is_over = self._has_chunks.is_set()
            total = self._served.activity.total()
            if total.processed_tokens != processed:
                processed = total.processed_tokens
                counts = {"total": total.prompt_tokens, "cache": total.cached_tokens, "processed": processed}
                yield counts | {"time_ms": round(1000 * (time.monotonic() - self._began))}
            if is_over:
                return
            with suppress(TimeoutError):
                await asyncio.wait_for(self._has_chunks.wait(), _PROGRESS_SECONDS)

    def close(self) -> None:
        self._served.activity.end()
        self._streams.clear()
        self._sessions.close()

    async def __aiter__(self) -> AsyncIterator[tuple[int, Chunk]]:
        unfinished = len(self._streams)
        while unfinished:
            index, chunk = await self._queue.get()
            if isinstance(chunk, Exception):
                raise chunk
            if chunk.logprobs:
                self._logprob_tokens += len(chunk.logprobs)
                self._check_logprobs(self._logprob_tokens)
            if chunk.reply:
                if chunk.reply.finish_reason == "cancelled":
                    raise ApiError("the server is stopping", status=503)
                unfinished -= 1
                self._served.on_reply(self._served.name, chunk.reply)
            yield index, chunk

    async def finished(self) -> list[Reply]:
        """Wait for them all."""
        replies = {index: chunk.reply async for index, chunk in self if chunk.reply}
        return [replies[index] for index in range(len(replies))]

    async def _pump(self, index: int, stream: AsyncIterator[Chunk]) -> None:
        try:
            async for chunk in stream:
                self._has_chunks.set()
                await self._queue.put((index, chunk))
        except Exception as error:
            self._has_chunks.set()
            await self._queue.put((index, error))

    async def _log_progress(self) -> None:
        while True:
            await asyncio.sleep(LOG_PROGRESS_SECONDS)
            total = self._served.activity.total()
            if total.processed_tokens == total.prompt_tokens:
                return
            counts = (total.processed_tokens, total.prompt_tokens, total.cached_tokens, time.monotonic() - self._began)
            log.info("%s has read %d of %d prompt tokens, %d cached, in %.0f s", self._served.name, *counts)

    def _check_logprobs(self, tokens: int) -> None:
        alternatives = self._settings.get("logprobs")
        if alternatives is not None and (count := tokens * (alternatives + 1)) > limits.LOGPROBS:
            message = f"{count:,} log-probabilities are over the limit of {limits.LOGPROBS:,} for one request"
            raise ApiError(f"{message}; ask for fewer choices, tokens or alternatives", field="logprobs")


def _add(prompt: Prompt, session: Session, engine: Engine) -> None:
    match prompt:
        case Chat():
            if session.settings.overflow == "error":
                check_may_fit(characters_in(prompt.messages), engine, "the conversation")
            session.add_query_chunk(prompt.preamble)
            session.add_messages(prompt.messages)
        case Infill(prefix, suffix, middle, files):
            texts = [prefix, suffix, middle, *(text for file in files or () for text in file)]
            check_may_fit(sum(map(len, texts)), engine, "the prompt")
            if not engine.tokenizer.can_infill:
                raise InputError("the model has no fill-in-the-middle tokens; use a code model", field="suffix")
            session.add_query_chunk(engine.tokenizer.infill(prefix, suffix, middle=middle, files=files))
        case _:
            check_may_fit(len(prompt), engine, "the prompt")
            # Whoever sends a raw prompt has applied the template, so the spelling of a control token means that token.
            session.add_query_chunk(prompt, parse_special=True)
            if not session.tokens:
                raise InputError("it is empty, so there is nothing to continue")


def characters_in(messages: Sequence[Json]) -> int:
    count = 0
    for message in messages:
        content = message["content"]
        count += len(content) if isinstance(content, str) else sum(len(part.get("text", "")) for part in content)
    return count


async def render(served: Served[Engine], messages: Sequence[Json], settings: Mapping[str, Any]) -> list[int]:
    """The prompt that a reply to `messages` would follow."""
    if (characters := characters_in(messages)) > limits.TOKENIZE_CHARACTERS:
        sizes = f"{characters:,} characters are over the limit of {limits.TOKENIZE_CHARACTERS:,}"
        raise ApiError(sizes, field="messages")
    return await served.run(partial(served.runner.chat_tokens, messages, **settings))


_Queue = asyncio.Queue[tuple[int, Chunk | Exception]]


def timings(reply: Reply) -> Json:
    """A reply's speed, as llama-server reports it."""
    usage = reply.usage
    return {
        "cache_n": usage.cached_tokens,
        **_speed("prompt", usage.prompt_tokens - usage.cached_tokens, reply.timings.first_token),
        **_speed("predicted", usage.completion_tokens, reply.timings.total - reply.timings.first_token),
    }


def _speed(stage: str, tokens: int, seconds: float) -> Json:
    return {
        f"{stage}_n": tokens,
        f"{stage}_ms": 1000 * seconds,
        f"{stage}_per_token_ms": 1000 * seconds / tokens if tokens else 0,
        f"{stage}_per_second": tokens / seconds if seconds else 0,
    }
