"""An engine: one model, compiled once and shared by any number of sessions and threads."""

import dataclasses
import os
from collections.abc import Iterable, Mapping
from typing import Any, Self

import numpy as np

from ovenbird.base.errors import InputError, ModelError, OptionError
from ovenbird.base.options import Options
from ovenbird.chat.conversation import Conversation
from ovenbird.graph import Graph
from ovenbird.results import Reply, Startup, Stats
from ovenbird.runtime.job import Readout
from ovenbird.session import Session
from ovenbird.sessions.core import Core
from ovenbird.sessions.file import saved
from ovenbird.settings import Settings
from ovenbird.tokenizer import Tokenizer

_TEXTS_AT_ONCE = 256


class Engine:
    """`model` is a GGUF file, a checkpoint folder, a LiteRT bundle, a hub id or `ollama:NAME:TAG`.

    `options` are `device`, `context_length`, `threads` and the others in docs/python.md.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        chat_template: str | None = None,
        draft: str | os.PathLike[str] | None = None,
        **options: Any,
    ) -> None:
        known = [field.name for field in dataclasses.fields(Options)]
        if unknown := options.keys() - known:
            raise OptionError(
                f"an engine has no option {min(unknown)!r}; it takes chat_template, draft, {', '.join(known)}"
            )
        if not isinstance(chat_template, str | None):
            raise OptionError(f"chat_template must be the text of a Jinja template, not {chat_template!r:.80}")
        if not isinstance(draft, str | os.PathLike | None):
            raise OptionError(f"draft must be 'lookup' or the name of a smaller model, not {draft!r:.80}")
        given = Options(**{name: value for name, value in options.items() if value is not None})
        self._core = core = Core(model, given, chat_template, draft)
        self.name: str = core.model.name
        self.tokenizer = Tokenizer(core.model.vocabulary)
        self.context_length: int = core.context
        self.vocabulary_size: int = core.model.vocabulary_size
        self.width: int = core.model.width
        self.can_generate: bool = core.model.can_generate
        self.graph: Graph | None = core.model.graph
        self.defaults: Settings = core.defaults
        self.startup: Startup = core.startup

    def session(self, **settings: Any) -> Session:
        """A new, empty session. It takes no cache until it computes."""
        core = self._core
        core.check_generates()
        chosen = core.defaults.updated(settings)
        lease = core.lease(chosen)
        return Session(core, saved.State(chosen, Conversation(), core.new_sequence(lease), lease))

    def load_session(self, path_or_file: saved.Place, *, lora: str | os.PathLike[str] | None = None) -> Session:
        """A session as `Session.save` left it. `lora` says where its adapter is now, if that has moved."""
        self._core.check_generates()
        return Session(self._core, saved.load(self._core, path_or_file, lora))

    def chat(self, messages: Iterable[Mapping[str, Any]], **settings: Any) -> Reply:
        """One reply to OpenAI-style messages."""
        with self.session(**settings) as session:
            session.add_messages(messages)
            return session.predict()

    def logits(
        self, ids: Iterable[int], *, lora: str | os.PathLike[str] | None = None, lora_scale: float = 1.0
    ) -> np.ndarray:
        """The logits after each token, from an empty context: float32 `[len(ids), vocabulary_size]`."""
        core = self._core
        core.check_generates()
        lease = core.lease(core.defaults.updated({"lora": lora, "lora_scale": lora_scale}))
        sequence = core.new_sequence(lease)
        sequence.tokens = core.model.vocabulary.check_ids(ids)
        core.editor.check_length(len(sequence.tokens))
        job = Readout(sequence, "logits", self.vocabulary_size, range(len(sequence.tokens)))
        core.complete([job] if sequence.tokens else [])
        return job.result

    def embed(self, texts: Iterable[str | Iterable[int]]) -> np.ndarray:
        """One vector for each text or list of ids, pooled as the model declares: float32 `[len(texts), width]`."""
        core, model = self._core, self._core.model
        if model.graph is None:
            raise ModelError(f"{self.name} gives logits only, so it cannot embed; use a GGUF file or a checkpoint")
        if isinstance(texts, str) or not isinstance(texts, Iterable):
            raise InputError("embed takes a list of texts; put a single one in a list")
        inputs = [self._embeddable(text, f"text {index}") for index, text in enumerate(texts)]
        vectors = np.empty((len(inputs), self.width), np.float32)
        for first in range(0, len(inputs), _TEXTS_AT_ONCE):
            jobs = [self._pooling(ids) for ids in inputs[first : first + _TEXTS_AT_ONCE]]
            core.complete(jobs)
            for index, job in enumerate(jobs, first):
                vectors[index] = job.result / (
                    (np.linalg.norm(job.result) or 1) if model.head.normalized else len(job.rows)
                )
        return vectors

    def embedding_tokens(self, text: str) -> list[int]:
        """The ids that `embed` gives the model for `text`, with the markers that it wants around them."""
        vocabulary = self._core.model.vocabulary
        return vocabulary.frame(vocabulary.encode(text))

    def stats(self) -> Stats:
        """How many replies are running and queued, and how the cache's pages are held."""
        return self._core.runner.stats()

    def profile(self, enabled: bool = True) -> dict[str, float]:
        """Turn the timing of ops on or off. Returns the seconds spent in each kind of op since the last call."""
        with self._core.runner.exclusive() as program:
            return dict(program.profile(enabled))

    def close(self) -> None:
        """Cancel all replies and free the model. Its sessions cannot be used afterwards."""
        self._core.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _embeddable(self, text: str | Iterable[int], what: str) -> list[int]:
        if isinstance(text, str):
            self._core.editor.check_not_huge(text, what)
            text = self.embedding_tokens(text)
        ids = self._core.model.vocabulary.check_ids(text)
        self._core.editor.check_length(len(ids), what)
        if not ids:
            raise InputError(f"{what} is empty, and {self.name} has no vector for that")
        return ids

    def _pooling(self, ids: list[int]) -> Readout:
        model, sequence = self._core.model, self._core.new_sequence()
        sequence.tokens = ids
        everything = range(len(ids))
        pooling = model.head.pooling or ("last" if model.causal else "mean")
        rows = {"mean": everything, "cls": everything[:1], "last": everything[-1:]}[pooling]
        job = Readout(sequence, "hidden", self.width, rows, summed=True)
        job.divisible = model.causal
        return job
