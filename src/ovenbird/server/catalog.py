"""The models of one process, and which of them a request means."""

import asyncio
import re
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, Generic, Self, TypeVar

from ovenbird import Engine, OptionError, Reply, Transcriber
from ovenbird.loading.sources import is_whisper, locate
from ovenbird.server.config import Models
from ovenbird.server.errors import ApiError

_Runner = TypeVar("_Runner", Engine, Transcriber)
_T = TypeVar("_T")

# The other options describe the main model alone.
_SHARED_OPTIONS = ("device", "threads", "cache_dir", "device_properties")
_SPEECH_OPTIONS = (*_SHARED_OPTIONS, "quantize", "mode")
_FILE_OR_REPOSITORY = re.compile(r"[/\\]|^ollama:|\.(gguf|bin|task|litertlm|safetensors)$", re.IGNORECASE)


@dataclass(frozen=True)
class Served(Generic[_Runner]):
    """A name that requests can ask for. `jobs` are what it can do, and `settings` what its sessions start from."""

    name: str
    runner: _Runner
    jobs: tuple[str, ...]
    source: str
    settings: Mapping[str, Any] = field(default_factory=dict)
    _workers: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(4, "ovenbird-request"))

    async def run(self, call: Callable[..., _T], *arguments: Any) -> _T:
        """Make a long blocking call on this model's own threads, where it holds up no other model's requests."""
        return await asyncio.get_running_loop().run_in_executor(self._workers, call, *arguments)

    def close(self) -> None:
        self._workers.shutdown(cancel_futures=True)


class Catalog:
    """Everything is opened here, at the start. A request only chooses among these names."""

    def __init__(self, models: Models) -> None:
        self.created = int(time.time())
        self.served: dict[str, Served[Any]] = {}
        self.reply_listeners: list[Callable[[str, Reply], None]] = []
        with ExitStack() as self._resources:
            self._open(models)
            self._resources = self._resources.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._resources.close()

    def find(self, name: str, job: str) -> Served[Any]:
        """Where one model does the job, any plain name means it, so a client needs only a new base URL."""
        able = [served for served in self.served.values() if job in served.jobs]
        named = self.served.get(name) or next((one for one in self.served.values() if one.source == name), None)
        if named in able:
            return named
        if job == "embeddings":  # A chat model can embed, but one that does nothing else is there to be used.
            able = [served for served in able if "chat" not in served.jobs] or able
        if not named and able and (not name or (len(able) == 1 and not _FILE_OR_REPOSITORY.search(name))):
            return able[0]
        offer = f"use {' or '.join(repr(one.name) for one in able)}" if able else f"no model here does {job}"
        if named:
            raise ApiError(f"{name!r} is not a model for {job}; {offer}", param="model")
        raise ApiError(f"{name!r:.100} is not served; {offer}", status=404, param="model", code="model_not_found")

    def announce(self, served: Served[Engine], reply: Reply) -> None:
        for listener in self.reply_listeners:
            listener(served.name, reply)

    def _open(self, models: Models) -> None:
        shared = _pick(models.options, _SHARED_OPTIONS)
        if is_whisper(locate(models.model).path):
            if unusable := [*set(models.options) - set(_SPEECH_OPTIONS), *models.defaults, *models.adapter]:
                raise OptionError(f"{unusable[0]} does not apply to the speech model {models.model}; leave it out")
            self._add_transcriber(models.model, models.alias, models.options)
        else:
            engine = self._add_engine(models.model, models.alias, models.options, models.defaults)
            for name, path in models.adapter.items():
                self._add(Served(name, engine, ("chat",), name, {**models.defaults, "lora": path}))
        if models.embedding_model:
            embedder = self._resources.enter_context(Engine(models.embedding_model, **shared))
            self._add(Served(embedder.name, embedder, ("embeddings", "tokens"), models.embedding_model))
        if models.speech_model:
            self._add_transcriber(models.speech_model, None, shared)

    def _add_engine(
        self, source: str, alias: str | None, options: Mapping[str, Any], settings: Mapping[str, Any]
    ) -> Engine:
        engine = self._resources.enter_context(Engine(source, **options))
        jobs = ("chat", "embeddings", "tokens") if engine.can_generate else ("embeddings", "tokens")
        self._add(Served(alias or engine.name, engine, jobs, source, settings))
        return engine

    def _add_transcriber(self, source: str, alias: str | None, options: Mapping[str, Any]) -> None:
        transcriber = self._resources.enter_context(Transcriber(source, **options))
        self._add(Served(alias or transcriber.name, transcriber, ("transcription",), source))

    def _add(self, served: Served[Any]) -> None:
        self._resources.callback(served.close)
        if served.name in self.served:
            raise OptionError(f"two models are named {served.name!r}; rename one with --alias or --adapter")
        if served.settings:  # A bad default or adapter should stop the server now, not fail every request.
            served.runner.session(**served.settings).close()
        self.served[served.name] = served


def _pick(options: Mapping[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    return {name: options[name] for name in names if name in options}
