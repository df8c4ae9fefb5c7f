"""The models that a server offers, and which of them a request means."""

import math
import re
import threading
import time
from collections.abc import Callable, Hashable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any, Self

from ovenbird import ModelError, OptionError, Reply
from ovenbird.base.memory import BUDGET
from ovenbird.base.options import Options
from ovenbird.loading import hub
from ovenbird.loading.local import LocalModel, local_models
from ovenbird.loading.sources import Source, locate
from ovenbird.server.card import EMBEDDING_JOBS, LANGUAGE_JOBS, SPEECH_JOBS, Card, read_card
from ovenbird.server.config import KEEP_ALIVE_SECONDS, Models
from ovenbird.server.errors import ApiError
from ovenbird.server.names import Claims, distinct_names, plain
from ovenbird.server.opener import Opener
from ovenbird.server.residency import Residency, Slot
from ovenbird.server.served import Served
from ovenbird.server.workers import WORKERS
from ovenbird.settings import Settings

# The other options describe a language model.
_SHARED_OPTIONS = ("device", "threads", "cache_dir", "device_properties")
_SPEECH_OPTIONS = (*_SHARED_OPTIONS, "quantize", "mode")
_FILE_OR_REPOSITORY = re.compile(r"[/\\]|^ollama:|\.(gguf|bin|task|litertlm|safetensors)$", re.IGNORECASE)
_MAX_NAMES_OFFERED = 20


class Catalog:
    """The models on offer. A request only chooses among them, so it can neither open a file nor start a download.

    One model that was named alone is loaded at the start, and stays. Of several, each is loaded when it is wanted.
    """

    def __init__(self, models: Models) -> None:
        self.created = int(time.time())
        self.served: dict[str, Served[Any]] = {}
        self.reply_listeners: list[Callable[[str, Reply], None]] = []
        self.single_client = models.single_client
        self._models = models
        self._slots: dict[Hashable, Slot] = {}
        self._local: dict[tuple[str, float], Served[Any]] = {}
        self._claims = Claims()
        self._looking = threading.Lock()
        with ExitStack() as self._resources:
            if models.memory:
                self._resources.callback(setattr, BUDGET, "limit", BUDGET.limit)
                BUDGET.limit = models.memory
            self._residency = Residency()
            self._resources.callback(self._residency.close)
            if models.model and not models.more_models:
                self._add_single(models.model)
            else:
                self._add_several([models.model, *models.more_models] if models.model else [])
            self._add_companions()
            self._named = self.served
            self._claims.add({name: (name, *served.spellings) for name, served in self._named.items()})
            self._look_again()
            self._resources = self._resources.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._resources.close()

    async def listing(self) -> list[Served[Any]]:
        """Every model, with any that have come to this machine since the start."""
        await WORKERS.run(self._look_again)
        return list(self.served.values())

    async def named(self, name: str) -> Served[Any]:
        if served := await self._look_up(name):
            return served
        raise ApiError(f"{name!r:.100} is not served", status=404, field="model", code="model_not_found")

    async def find(self, name: str, job: str | None) -> Served[Any]:
        """Where only one of the named models does the job, any plain name means it: a client needs only a new URL."""
        named = await self._look_up(name)
        able = [served for served in self.served.values() if job is None or job in served.jobs]
        if named in able:
            return named
        if job == "embeddings":  # A chat model can embed, but one that does nothing else is there to be used.
            able = [served for served in able if "chat" not in served.jobs or served.card.is_embedder] or able
        elif job is None:
            able = [served for served in able if "chat" in served.jobs] or able
        is_plain = self._models.model and not _FILE_OR_REPOSITORY.search(name)
        if not named and able and (not name or (len(able) == 1 and is_plain)):
            return able[0]
        names = " or ".join(repr(one.name) for one in able[:_MAX_NAMES_OFFERED])
        offer = f"use {names}" if able else f"no model here does {job or 'anything'}"
        if named:
            raise ApiError(f"{name!r} is not a model for {job}; {offer}", field="model")
        raise ApiError(f"{name!r:.100} is not served; {offer}", status=404, field="model", code="model_not_found")

    async def _look_up(self, name: str) -> Served[Any] | None:
        served = self._match(name)
        if served.opener.is_superseded if served else not self._models.model:
            await self.listing()
        return self._match(name)

    def _match(self, name: str) -> Served[Any] | None:
        served = self.served
        if name in served:
            return served[name]
        wanted = plain(name)
        by_name = (one for one in served.values() if plain(one.name) == wanted)
        by_spelling = [one for one in served.values() if wanted in map(plain, one.spellings)]
        return next(by_name, by_spelling[0] if len(by_spelling) == 1 else None)

    def _add_single(self, typed: str) -> None:
        models = self._models
        source = locate(typed)
        card = read_card(source)
        if source.format.speech:
            unusable = [*set(models.options) - set(_SPEECH_OPTIONS), *models.defaults, *models.adapter]
            if unusable:
                raise OptionError(f"{unusable[0]} does not apply to the speech model {typed}; leave it out")
        base = self._serve(typed, source, card, models.options, name=models.alias, pinned=True)
        self._add(base)
        for name, path in models.adapter.items():
            settings = {**models.defaults, "lora": path}
            self._add(replace(base, name=name, spellings=(), settings=settings, base=base, only_jobs=("chat",)))

    def _add_several(self, typed_names: list[str]) -> None:
        """Each is found now, and downloaded if need be, but not loaded."""
        models = self._models
        particular = {
            "alias": models.alias,
            "adapter": models.adapter,
            "mmproj": models.options.get("mmproj"),
            "lora": models.defaults.get("lora"),
            "draft": models.options.get("draft") not in (None, "auto", "lookup", "off"),
        }
        for flag, value in particular.items():
            if value:
                raise OptionError(f"--{flag} belongs to one model; name one MODEL, or leave it out", field=flag)
        # A bad flag should stop the server now, not fail every request.
        Options(**{name: value for name, value in models.options.items() if name not in ("chat_template", "draft")})
        Settings().updated(models.defaults)

        sources = {typed: locate(typed) for typed in typed_names}
        for typed, name in distinct_names(sources).items():
            self._add(self._on_demand(typed, sources[typed], name))

    def _add_companions(self) -> None:
        models = self._models
        for typed, jobs in ((models.embedding_model, EMBEDDING_JOBS), (models.speech_model, SPEECH_JOBS)):
            if not typed:
                continue
            source = locate(typed)
            card = read_card(source)
            if source.format.speech != (jobs == SPEECH_JOBS):
                raise OptionError(f"{typed} is {source.format.noun}, so it cannot be served for {jobs[0]}")
            served = self._serve(typed, source, card, _pick(models.options, _SHARED_OPTIONS), pinned=True)
            self._add(replace(served, settings={}, only_jobs=jobs if card.jobs == LANGUAGE_JOBS else ()))

    def _look_again(self) -> None:
        with self._looking, hub.offline():
            for opener in {served.opener for served in self._named.values() if served.opener.is_superseded}:
                with suppress(ModelError):  # It has just been removed.
                    self._renew(opener)
            self.served = self._named if self._models.model else self._named | self._local_models()

    def _renew(self, old: Opener) -> None:
        """Follow a name in Ollama's store to the model that has it now."""
        source = locate(old.typed)
        opener = Opener(old.typed, source, read_card(source), old.options)
        for name, served in self._named.items():
            if served.opener is old:
                slot = self._slot_for(opener, served.slot.pinned)
                if slot is not served.slot:
                    self._residency.retire(served.slot, served.slot.runner)
                self._named[name] = replace(served, opener=opener, slot=slot)

    def _local_models(self) -> dict[str, Served[Any]]:
        """Each goes by its short name if it has the claim to that, and otherwise by its full one."""
        folder = Options(cache_dir=self._models.options.get("cache_dir")).cache_folder
        found = {}
        for local in local_models(folder):
            with suppress(ModelError):  # It has just been removed.
                found[local.name] = self._local_model(local)
        self._claims.add({name: served.spellings for name, served in found.items()})
        offered = {}
        for full_name, served in found.items():
            own = tuple(spelling for spelling in served.spellings if self._claims.means(spelling, full_name))
            name = served.name if served.name in own else full_name
            if name not in self._named:
                offered[name] = replace(served, name=name, spellings=own)
        return offered

    def _local_model(self, local: LocalModel) -> Served[Any]:
        """A model that is pulled again is a new one, and the old one is unloaded as any idle model is."""
        key = (local.name, local.modified)
        if key not in self._local or self._local[key].opener.is_superseded:
            self._local[key] = self._on_demand(local.name, locate(local.name), local.label)
            self._local[key].card.size = local.size
        return self._local[key]

    def _on_demand(self, typed: str, source: Source, name: str) -> Served[Any]:
        """One of several models, which takes those of the options that apply to its kind."""
        card = read_card(source)
        options = dict(self._models.options)
        if "chat" not in card.jobs or card.is_embedder:
            options = _pick(options, _SHARED_OPTIONS)
        if card.format != "safetensors":
            options.pop("quantize", None)
        return self._serve(typed, source, card, options, name=name)

    def _serve(
        self,
        typed: str,
        source: Source,
        card: Card,
        options: Mapping[str, Any],
        *,
        name: str | None = None,
        pinned: bool = False,
    ) -> Served[Any]:
        models = self._models
        if card.jobs == SPEECH_JOBS:
            options = {**options, "quantize": models.speech_quantize or options.get("quantize")}
        elif "chat" in card.jobs:
            options = {"disk_cache": models.disk_cache, **options}
        opener = Opener(typed, source, card, options)
        return Served(
            name=name or source.name,
            spellings=(typed, source.name, source.path.name),
            opener=opener,
            slot=self._slot_for(opener, pinned),
            residency=self._residency,
            settings=models.defaults,
            truncate=models.truncate,
            on_reply=self._announce,
        )

    def _slot_for(self, opener: Opener, pinned: bool) -> Slot:
        keep_alive = self._models.keep_alive
        if keep_alive is None:
            keep_alive = math.inf if pinned else KEEP_ALIVE_SECONDS
        return self._slots.setdefault((opener.weights, pinned), Slot(opener, keep_alive, pinned))

    def _add(self, served: Served[Any]) -> None:
        if served.name in self.served:
            raise OptionError(f"two models are named {served.name!r}; rename one with --alias or --adapter")
        self.served[served.name] = served
        if served.slot.pinned:
            with self._residency.loaded_now(served.slot, served.opener):
                if served.settings:  # A bad default or adapter should stop the server now, not fail every request.
                    served.runner.session(**served.settings).close()

    def _announce(self, name: str, reply: Reply) -> None:
        for listener in self.reply_listeners:
            listener(name, reply)


def _pick(options: Mapping[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    return {name: options[name] for name in names if name in options}
