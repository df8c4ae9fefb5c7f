"""An engine: one model, compiled once and shared by any number of sessions and threads."""

import copy
import logging
import os
import time
from collections.abc import Callable, Coroutine, Iterable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from types import MappingProxyType
from typing import Any, Literal, Self, Unpack, overload

import numpy as np

from ovenbird.base.disk_cache import DiskCache
from ovenbird.base.errors import ModelError, OptionError
from ovenbird.base.options import MAX_CONTEXT, OPTIONS, Options
from ovenbird.base.progress import listening
from ovenbird.base.tokens import visible_ids
from ovenbird.chat.conversation import Conversation
from ovenbird.chat.editor import ConversationEditor
from ovenbird.chat.template.chat_template import ChatTemplate
from ovenbird.generation.generator import Generator
from ovenbird.generation.speculation import start_with_drafters
from ovenbird.generation.streams import StartingStream, Stream
from ovenbird.graph import Graph
from ovenbird.keywords import EngineOptions, ScoreSettings, SessionSettings
from ovenbird.loading.model import Model
from ovenbird.loading.readers import load_model
from ovenbird.loading.sources import locate, with_own_options
from ovenbird.media.encoders import MediaEncoders
from ovenbird.results import Reply, Startup, Stats
from ovenbird.retrieval import scoring
from ovenbird.retrieval.classification import TextOrPair, classify
from ovenbird.retrieval.embedding import Embedder
from ovenbird.retrieval.inputs import InputEncoder
from ovenbird.retrieval.reranking import Reranker
from ovenbird.runtime.job import Readout
from ovenbird.session import Session, listed_messages
from ovenbird.sessions.file.saved import Place, SessionFiles
from ovenbird.sessions.lora import Adapters
from ovenbird.sessions.state import State, namespace_of
from ovenbird.settings import Settings
from ovenbird.tokenizer import Tokenizer

log = logging.getLogger(__name__)

Messages = Iterable[Mapping[str, Any]]
Text = str | Iterable[int]
AwaitedReply = Coroutine[Any, Any, Reply]


class Engine:
    """A model that is loaded and compiled, for any number of sessions and threads.

    `model` is a GGUF file, a checkpoint folder, a LiteRT bundle, a hub id, an Ollama name or a named model.
    `options` are `device`, `context_length`, `threads` and the others in docs/python.md.
    `revision` is a branch, tag or commit of a model on the hub.
    `progress` is called with a task's name, its bytes done and its bytes in all, during downloads and conversions.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        chat_template: str | None = None,
        draft: str | os.PathLike[str] | None = None,
        revision: str | None = None,
        progress: Callable[[str, int, int], None] | None = None,
        **options: Unpack[EngineOptions],
    ) -> None:
        given = with_own_options(model, {**options, "draft": draft})
        draft = given.pop("draft", None)
        self._options = chosen = _checked(given, chat_template, draft, progress)
        started = time.perf_counter()
        with listening(progress) if progress else nullcontext():
            loaded = load_model(locate(model, revision=revision), chosen)
            self._media = MediaEncoders(loaded, chosen)
            self._describe(loaded, chat_template)
            load_seconds = time.perf_counter() - started
            self._runner, self._new_drafters = start_with_drafters(loaded, chosen, "auto" if draft is None else draft)
        self.startup: Startup = Startup(load_seconds, time.perf_counter() - started - load_seconds)
        log.info("%s: loaded in %.2f s, compiled in %.2f s", self.name, self.startup.load, self.startup.compile)
        self.context_length: int = self._runner.context_length
        self._adapters = Adapters(loaded, self._runner)
        self._wire()

    def variant(self, model: str | os.PathLike[str], *, chat_template: str | None = None) -> Self:
        """Another name for the same weights, such as a second Modelfile over one blob, with its own chat and defaults.

        The two share the compiled model, its batch and its cache, so closing either closes both.
        """
        loaded = load_model(model, self._options)
        if _weights_of(loaded) != _weights_of(self._model):
            raise ModelError(f"{loaded.name} has other weights than {self.name}; open it as an Engine of its own")
        twin = copy.copy(self)
        twin._describe(loaded, chat_template)
        twin._wire()
        return twin

    def session(self, **settings: Unpack[SessionSettings]) -> Session:
        """A new, empty session. It takes no cache until it computes."""
        self._model.check_generates()
        chosen = self.defaults.updated(settings)
        lora = self._adapters.acquire(chosen)
        return self._session(
            State(chosen, Conversation(), self._runner.driver.new_sequence(namespace_of(chosen, lora)), lora)
        )

    def load_session(self, path_or_file: Place, *, lora: str | os.PathLike[str] | None = None) -> Session:
        """A session as `Session.save` left it. `lora` says where its adapter is now, if that has moved."""
        self._model.check_generates()
        return self._session(self._files.load(path_or_file, lora))

    @overload
    def chat(
        self, messages: Messages, *, stream: Literal[False] = False, **settings: Unpack[SessionSettings]
    ) -> Reply: ...
    @overload
    def chat(self, messages: Messages, *, stream: Literal[True], **settings: Unpack[SessionSettings]) -> Stream: ...
    def chat(self, messages: Messages, *, stream: bool = False, **settings: Any) -> Reply | Stream:
        """One reply to OpenAI-style messages, or with `stream` an iterator of its chunks."""
        return _only_reply(self._with_messages(messages, settings), stream)

    @overload
    def achat(
        self, messages: Messages, *, stream: Literal[False] = False, **settings: Unpack[SessionSettings]
    ) -> AwaitedReply: ...
    @overload
    def achat(
        self, messages: Messages, *, stream: Literal[True], **settings: Unpack[SessionSettings]
    ) -> StartingStream: ...
    def achat(self, messages: Messages, *, stream: bool = False, **settings: Any) -> AwaitedReply | StartingStream:
        """`chat`, to await, or with `stream` for `async for`. Cancelling the task cancels the reply."""
        return _only_awaited_reply(partial(self._with_messages, messages, settings), stream)

    @overload
    def complete(
        self, prompt: Text, *, stream: Literal[False] = False, **settings: Unpack[SessionSettings]
    ) -> Reply: ...
    @overload
    def complete(self, prompt: Text, *, stream: Literal[True], **settings: Unpack[SessionSettings]) -> Stream: ...
    def complete(
        self, prompt: Text, *, stream: bool = False, parse_special: bool | None = False, **settings: Any
    ) -> Reply | Stream:
        """One continuation of raw text or token ids, with no chat template. `stream` is as for `chat`."""
        return _only_reply(self._with_prompt(prompt, settings | {"parse_special": parse_special}), stream)

    @overload
    def acomplete(
        self, prompt: Text, *, stream: Literal[False] = False, **settings: Unpack[SessionSettings]
    ) -> AwaitedReply: ...
    @overload
    def acomplete(
        self, prompt: Text, *, stream: Literal[True], **settings: Unpack[SessionSettings]
    ) -> StartingStream: ...
    def acomplete(self, prompt: Text, *, stream: bool = False, **settings: Any) -> AwaitedReply | StartingStream:
        """`complete`, as `achat` is `chat`."""
        return _only_awaited_reply(partial(self._with_prompt, prompt, settings), stream)

    def score(self, prompt: Text, continuations: Iterable[Text], **settings: Unpack[ScoreSettings]) -> np.ndarray:
        """Each continuation's summed log-probability after the prompt: float32 `[len(continuations)]`.

        Both are raw text or token ids. The prompt is computed once.
        """
        self._model.check_generates()
        chosen = self.defaults.for_scoring(settings)
        question = scoring.raw_question(self._editor, prompt, continuations, chosen.parse_special)
        lora = self._adapters.acquire(chosen)
        return scoring.score(self._runner.driver, namespace_of(chosen, lora), question).astype(np.float32)

    def choose(self, messages: Messages, choices: Iterable[str], **settings: Unpack[ScoreSettings]) -> dict[str, float]:
        """Each choice's probability of being the whole answer, given that one of them is. They sum to 1."""
        self._model.check_generates()
        chosen = self.defaults.for_scoring(settings)
        listed = scoring.checked_choices(choices)
        asked = self._editor.add_messages(Conversation(), listed_messages(messages), chosen)
        question = scoring.chat_question(self._editor, asked, listed, chosen)
        lora = self._adapters.acquire(chosen)
        media = partial(self._generator.media, replace(asked, tokens=question.prompt), chosen)
        scores = scoring.score(self._runner.driver, namespace_of(chosen, lora), question, media)
        return dict(zip(listed, np.exp(scores - np.logaddexp.reduce(scores)).tolist(), strict=True))

    def chat_tokens(self, messages: Messages, **settings: Unpack[SessionSettings]) -> list[int]:
        """The ids of the prompt that `chat` would answer, even if the context is too short for them."""
        chosen = self.defaults.updated(settings)
        editor = ConversationEditor(self._template, self._model.vocabulary, MAX_CONTEXT, "context_length")
        conversation = editor.add_messages(Conversation(), listed_messages(messages), chosen)
        return visible_ids(editor.ready(conversation, chosen).tokens)

    def logits(
        self, ids: Iterable[int], *, lora: str | os.PathLike[str] | None = None, lora_scale: float = 1.0
    ) -> np.ndarray:
        """The logits after each token, from an empty context: float32 `[len(ids), vocabulary_size]`."""
        self._model.check_generates()
        settings = self.defaults.updated({"lora": lora, "lora_scale": lora_scale})
        handle = self._adapters.acquire(settings)
        tokens = self._model.vocabulary.check_ids(ids)
        self._editor.check_length(len(tokens))
        sequence = self._runner.driver.new_sequence(namespace_of(settings, handle), tokens)
        job = Readout(sequence, "logits", self.vocabulary_size, range(len(tokens)))
        self._runner.driver.complete([job] if tokens else [])
        return job.result

    def embed(
        self, texts: Iterable[Text], *, truncate: bool = False, dimensions: int | None = None, prompt: str | None = None
    ) -> np.ndarray:
        """One vector for each text or list of ids, as the model declares it: float32 `[len(texts), embedding_width]`.

        `truncate` cuts long texts where sentence-transformers does, `dimensions` keeps the first values of each
        vector, and `prompt` names one of the model's own prompts, such as "query".
        """
        return self._embedder.embed(texts, truncate, dimensions, prompt)

    def embedding_tokens(self, text: Text, *, truncate: bool = False, prompt: str | None = None) -> list[int]:
        """The ids that `embed` gives the model for `text`, with the markers that it wants around them."""
        return self._embedder.tokens(text, truncate, prompt)

    def rerank(self, query: str, documents: Iterable[str], *, truncate: bool = False) -> np.ndarray:
        """How well each document answers the query, as raw scores in their order: float32 `[len(documents)]`."""
        return self._reranker.rerank(query, documents, truncate)

    def reranking_tokens(self, query: str, document: str, *, truncate: bool = False) -> list[int]:
        """The ids that `rerank` gives the model for one document, even if the context is too short for them."""
        return self._reranker.tokens(query, document, truncate)

    def classify(self, texts: Iterable[TextOrPair], *, truncate: bool = False) -> list[dict[str, float]]:
        """The probability of each of a classifier's `labels`, for each text or pair of texts."""
        return list(classify(self._encoder, self._runner.driver, texts, truncate))

    def stats(self) -> Stats:
        """How many replies are running and queued, and how the cache's pages are held."""
        return Stats(**self._runner.driver.stats(), memory_bytes=self._runner.memory_bytes)

    def profile(self, enabled: bool = True) -> dict[str, float]:
        """Turn the timing of ops on or off. Returns the seconds spent in each kind of op since the last call."""
        with self._runner.driver.exclusive() as program:
            return dict(program.profile(enabled))

    def files_changed(self) -> bool:
        """Whether a file of the model was touched, overwritten or renamed over since it was opened."""
        return self._runner.files_changed()

    def close(self) -> None:
        """Cancel all replies and free the model. Its sessions cannot be used afterwards."""
        self._runner.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _session(self, state: State) -> Session:
        return Session(self._runner.driver, self._editor, self._generator, self._files, state)

    def _with_messages(self, messages: Messages, settings: Mapping[str, Any]) -> Session:
        session = self.session(**settings)
        session.add_messages(messages)
        return session

    def _with_prompt(self, prompt: Text, settings: Mapping[str, Any]) -> Session:
        session = self.session(**settings)
        session.add_query_chunk(prompt, parse_special=session.settings.parse_special)
        return session

    def _describe(self, model: Model, chat_template: str | None) -> None:
        self._model = model
        self.name: str = model.alias or model.name
        self.tokenizer = Tokenizer(model.vocabulary)
        self.vocabulary_size: int = model.vocabulary_size
        self.width: int = model.width
        self.can_generate: bool = model.can_generate
        self.can_see: bool = "vision" in self._media.modalities
        self.can_hear: bool = "audio" in self._media.modalities
        self.labels: tuple[str, ...] = model.head.labels
        self.graph: Graph | None = model.graph
        self.metadata: Mapping[str, Any] = MappingProxyType(model.metadata)
        self.defaults: Settings = Settings().updated(model.defaults)
        source = model.chat_template if chat_template is None else chat_template
        self.chat_template: str | None = source.get("default") if isinstance(source, Mapping) else source
        self._template = ChatTemplate(source, model.vocabulary, model.name, model.preamble, self._media)

    def _wire(self) -> None:
        """Put together what turns each kind of call into the runner's jobs."""
        model = self._model
        runner = self._runner
        self._editor = ConversationEditor(self._template, model.vocabulary, runner.context_length, runner.limited_by)
        self._generator = Generator(model, runner, self._editor, self._media, self._new_drafters)
        disk = DiskCache(self._options.cache_folder)
        self._files = SessionFiles(model, runner, self._editor, self._adapters, self._media, disk)
        self._encoder = encoder = InputEncoder(model, runner.context_length, runner.limited_by)
        self._embedder = Embedder(encoder, runner.driver)
        self._reranker = Reranker(encoder, runner.driver)
        self.embedding_width: int = self._embedder.width
        self.can_rerank: bool = self._reranker.declared


def _weights_of(model: Model) -> object:
    return model.file.path if model.file else model.digest(), model.projector


def _checked(options: Mapping[str, Any], chat_template: object, draft: object, progress: object) -> Options:
    if unknown := options.keys() - OPTIONS.keys():
        name = min(unknown)
        known = ", ".join(["chat_template", "draft", "revision", "progress", *OPTIONS])
        raise OptionError(f"an engine has no option {name!r}; it takes {known}", field=name)
    if not isinstance(chat_template, str | None):
        message = f"chat_template must be the text of a Jinja template, not {chat_template!r:.80}"
        raise OptionError(message, field="chat_template")
    if not isinstance(draft, str | os.PathLike | None):
        message = f"draft must be 'auto', 'off', 'lookup', 'own' or the name of a smaller model, not {draft!r:.80}"
        raise OptionError(message, field="draft")
    if progress is not None and not callable(progress):
        message = f"progress must be a function of a task's name, its bytes done and in all, not {progress!r:.80}"
        raise OptionError(message, field="progress")
    return Options(**{name: value for name, value in options.items() if value is not None})


def _only_reply(session: Session, stream: bool) -> Reply | Stream:
    if stream:
        return session.stream()  # which keeps the session open for as long as it is needed
    with session:
        return session.predict()


def _only_awaited_reply(new_session: Callable[[], Session], stream: bool) -> AwaitedReply | StartingStream:
    async def reply() -> Reply:
        import asyncio

        with await asyncio.to_thread(new_session) as session:
            return await session.apredict()

    return StartingStream(lambda: new_session().astream()) if stream else reply()
