"""A session: one growing text or conversation, and its share of the engine's cache."""

import copy
import secrets
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import TYPE_CHECKING, Any, Self, TypeVar, Unpack

from ovenbird.base.errors import BusyError, InputError, StateError
from ovenbird.base.signals import DeferredSignals
from ovenbird.base.tokens import visible_ids
from ovenbird.chat.conversation import Conversation
from ovenbird.chat.editor import ConversationEditor
from ovenbird.chat.rewind import rewind
from ovenbird.generation.generation import Generation
from ovenbird.generation.generator import Generator
from ovenbird.generation.streams import AsyncStream, StartingStream, Stream, follow_in_background
from ovenbird.keywords import CallSettings
from ovenbird.results import Chunk, Progress, Reply
from ovenbird.runner.forward import LoraHandle
from ovenbird.runtime.driver import Driver
from ovenbird.sessions.file.saved import Place, SessionFiles
from ovenbird.sessions.state import State
from ovenbird.settings import Settings

if TYPE_CHECKING:
    from concurrent.futures import Future

T = TypeVar("T")


class Session:
    """One growing text or conversation, with its share of the engine's cache.

    It is made by `Engine.session` or `Engine.load_session`. Any thread may use it, but it writes one reply at a time.
    """

    def __init__(
        self, driver: Driver, editor: ConversationEditor, generator: Generator, files: SessionFiles, state: State
    ) -> None:
        self._driver = driver
        self._editor = editor
        self._generator = generator
        self._files = files
        self._settings = state.settings
        if state.settings.seed is None:
            self._settings = replace(state.settings, seed=secrets.randbits(63))
        self._sequence = state.sequence
        self._lora = state.lora
        self._progress: tuple[Conversation, Generation | None] = (state.conversation, None)  # read with no lock
        self._lock = threading.RLock()  # a signal handler may call the session while its own thread is in it
        self._retire = weakref.finalize(self, driver.retire, state.sequence)

    @property
    def settings(self) -> Settings:
        """The session's own, with the model's defaults and the seed filled in."""
        return self._settings

    @property
    def tokens(self) -> list[int]:
        """The ids so far, the last sampled one included."""
        conversation, job = self._progress
        return visible_ids(conversation.tokens) + (job.tokens if job else [])

    @property
    def messages(self) -> list[dict[str, Any]]:
        """The conversation in OpenAI's form. A reply joins it when it ends."""
        conversation, job = self._progress
        if job and job.reply:
            conversation = conversation.with_reply(job.reply, job.reader)
        return copy.deepcopy(conversation.as_dicts())

    @property
    def progress(self) -> Progress | None:
        """How far the reply in progress has come, if there is one. Any thread may read it."""
        job = self._progress[1]
        return job.progress if job else None

    def size_in_tokens(self, text: str) -> int:
        """The number of tokens in `text`, without BOS."""
        return len(self._editor.vocabulary.encode(text))

    def add_query_chunk(self, text_or_ids: str | Iterable[int], *, parse_special: bool = False) -> None:
        """Append raw input. Text gets the model's BOS once, at the start; ids are taken as given."""
        vocabulary = self._editor.vocabulary
        with self._lock:
            old = self._settled()
            if isinstance(text_or_ids, str):
                self._editor.check_not_huge(text_or_ids)
                is_first = not (old.tokens or old.messages)
                continues = not is_first and old.tokens != [vocabulary.bos]
                ids = vocabulary.encode(text_or_ids, add_bos=is_first, parse_special=parse_special, continues=continues)
            elif isinstance(text_or_ids, bytes):
                raise InputError("add_query_chunk takes text or token ids, not bytes; decode them first")
            else:
                ids = vocabulary.check_ids(text_or_ids)
            self._progress = self._editor.add_tokens(old, ids, self._settings), None

    def add_message(
        self, role: str, content: Any, *, tool_calls: Sequence[Any] | None = None, tool_call_id: str | None = None
    ) -> None:
        """Append a chat turn through the model's template."""
        self.add_messages([{"role": role, "content": content, "tool_calls": tool_calls, "tool_call_id": tool_call_id}])

    def add_messages(self, messages: Iterable[Mapping[str, Any]]) -> None:
        """Append OpenAI-style messages, rendering the conversation only once."""
        added = listed_messages(messages)
        with self._lock:
            old = self._settled()
            self._progress = self._editor.add_messages(old, added, self._settings), None

    def predict(self, **settings: Unpack[CallSettings]) -> Reply:
        """Write a reply, or with no new input go on with the last. `settings` last for this call."""
        stream = self._start(settings, Stream, streaming=False)
        try:
            *_, last = stream
        finally:
            stream.close()
        assert last.reply
        return last.reply

    async def apredict(self, **settings: Unpack[CallSettings]) -> Reply:
        """`predict`, to await. Cancelling the task cancels the reply."""
        stream = StartingStream(partial(self._start, settings, AsyncStream, streaming=False))
        *_, last = [chunk async for chunk in stream]
        assert last.reply
        return last.reply

    def stream(self, **settings: Unpack[CallSettings]) -> Stream:
        """`predict`, as an iterator of chunks. Closing or dropping it cancels the reply."""
        return self._start(settings, Stream, streaming=True)

    def astream(self, **settings: Unpack[CallSettings]) -> AsyncStream:
        """`stream`, for `async for`. The work happens on a background thread."""
        return self._start(settings, AsyncStream, streaming=True)

    def predict_async(
        self, callback: Callable[[Chunk], object] | None = None, **settings: Unpack[CallSettings]
    ) -> "Future[Reply]":
        """`predict`, returning at once. If `callback` raises, the reply is cancelled and the future has the error."""
        if callback is not None and not callable(callback):
            raise InputError(f"callback must be a function that takes a Chunk, not {callback!r:.80}")
        return self._start(settings, partial(follow_in_background, callback=callback), streaming=bool(callback))

    def cancel(self) -> None:
        """End the reply in progress, if there is one, within a step. Any thread may call this."""
        if job := self._progress[1]:
            job.cancel()

    def clone(self) -> "Session":
        """An independent session with the same past and random state. A page is copied when either writes it."""
        with self._lock:
            conversation = self._settled()
            state = State(self._settings, conversation, self._driver.new_sequence(self._sequence.namespace), self._lora)
            twin = Session(self._driver, self._editor, self._generator, self._files, state)
            self._driver.clone(self._sequence, state.sequence, conversation.tokens)
            return twin

    def rewind(self, length: int) -> None:
        """Keep only the first `length` tokens. A message that this cuts into is cut too.

        A picture whose tokens see each other is never cut: if `length` is inside one, its tokens all go.
        """
        with self._lock:
            old = self._settled()
            if isinstance(length, bool) or not isinstance(length, Integral) or not 0 <= length <= len(old.tokens):
                raise InputError(f"rewind takes a length from 0 to {len(old.tokens)}, not {length!r}")
            self._progress = rewind(self._editor, old, int(length)), None

    def undo(self) -> None:
        """Remove the last user message and all that follows it."""
        with self._lock:
            old = self._settled()
            self._progress = self._editor.undo(old, self._settings), None

    def save(self, path_or_file: Place) -> None:
        """Write the whole session to a binary file, or atomically to a path."""
        with self._lock:
            self._files.save(State(self._settings, self._settled(), self._sequence, self._lora), path_or_file)

    def close(self) -> None:
        """Cancel any reply, and leave the cache for later sessions that start the same way."""
        with self._lock:
            self._retire()
            self._lora = LoraHandle()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _settled(self) -> Conversation:
        """The conversation, with the last reply in it. The caller has the lock."""
        self._driver.check_open()
        if not self._retire.alive:
            raise StateError("the session is closed")
        conversation, job = self._progress
        if job is None:
            return conversation
        if not (job.reply or job.cancelled):  # the last chunk can reach its reader just before `done` is set
            raise BusyError("the session is busy with a reply; wait for it, cancel it, or use a clone")
        if not job.done:
            self._driver.wait(lambda: job.done)
        assert job.reply
        conversation = conversation.with_reply(job.reply, job.reader)
        self._progress = conversation, None
        return conversation

    def _start(self, changes: Mapping[str, Any], follow: Callable[..., T], *, streaming: bool) -> T:
        started = time.perf_counter()
        settings = self._settings.for_call(changes)
        job = None
        try:
            with self._lock:
                conversation = self._editor.ready(self._settled(), settings)
                job = self._generator.job(self._sequence, conversation, settings, streaming=streaming, started=started)
                follower = follow(self._driver, job, self)
                with DeferredSignals():
                    self._settled()  # a signal handler may have closed the session, or begun a reply
                    self._driver.submit(job)
                    self._progress = conversation, job
        except BaseException:
            if job:
                job.cancel()
            raise
        return follower


def listed_messages(messages: Iterable[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    if isinstance(messages, str | Mapping) or not isinstance(messages, Iterable):
        raise InputError("messages must be a list, such as [{'role': 'user', 'content': 'Hello'}]", field="messages")
    return list(messages)
