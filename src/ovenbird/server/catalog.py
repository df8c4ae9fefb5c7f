"""The models that a server offers, and which of them a request means."""

import logging
import math
import re
import threading
import time
from collections.abc import Callable, Hashable
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any, Self

from ovenbird import OptionError, OvenbirdError, Reply
from ovenbird.base.memory import BUDGET
from ovenbird.base.options import Options
from ovenbird.formats.open_file import FileStamp
from ovenbird.loading import hub
from ovenbird.loading.config_file import config_path, read_config
from ovenbird.loading.description import verdict
from ovenbird.loading.ollama.name import plain
from ovenbird.loading.readers import describe_source
from ovenbird.loading.sources import Source, Wanted, locate
from ovenbird.server.card import EMBEDDING_JOBS, LANGUAGE_JOBS, SPEECH_JOBS
from ovenbird.server.config import FIRST_STEPS, KEEP_ALIVE_SECONDS, Models
from ovenbird.server.errors import ApiError
from ovenbird.server.local_offers import LocalOffers
from ovenbird.server.names import Claims, distinct_names
from ovenbird.server.opener import Opener
from ovenbird.server.recent import RecentResponses
from ovenbird.server.residency import Residency, Slot
from ovenbird.server.served import Served
from ovenbird.server.tailoring import SPEECH_OPTIONS, Role
from ovenbird.server.workers import WORKERS
from ovenbird.settings import Settings

log = logging.getLogger(__name__)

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
        self.models = models
        self.responses = RecentResponses()
        self._slots: dict[Hashable, Slot] = {}
        self._claims = Claims()
        self._local = LocalOffers(models.cache_folder, self._claims, self._serve)
        self._config = FileStamp(config_path())
        self._looking = threading.Lock()
        with ExitStack() as self._resources:
            if models.memory:
                self._resources.callback(setattr, BUDGET, "limit", BUDGET.limit)
                BUDGET.limit = models.memory
            self._residency = Residency()
            self._resources.callback(self._residency.close)
            if models.model and models.is_single:
                self._add_single(models.model)
            else:
                self._add_several([models.model, *models.more_models] if models.model else [])
            self._add_companions()
            self._given = self.served
            self._claims.add({name: (name, *served.spellings) for name, served in self._given.items()})
            if models.offers_local:
                read_config()  # A file that cannot be read stops the start. Later it is only a warning.
            self.look_again()
            if not self.served:
                log.warning("no models yet; %s", FIRST_STEPS)
            self._resources = self._resources.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._resources.close()

    async def listing(self) -> list[Served[Any]]:
        """Every model, with any that have come to this machine since the start."""
        await WORKERS.run(self.look_again)
        return list(self.served.values())

    async def named(self, name: str) -> Served[Any]:
        if served := await self.look_up(name):
            return served
        raise self._not_served(name, "")

    async def find(self, name: str, job: str | None) -> Served[Any]:
        """Where only one of the named models does the job, any plain name means it: a client needs only a new URL."""
        named = await self.look_up(name)
        able = [served for served in self.served.values() if job is None or job in served.jobs]
        if named in able:
            return named
        if job == "embeddings":  # A chat model can embed, but one that does nothing else is there to be used.
            able = [served for served in able if "chat" not in served.jobs or served.card.is_embedder] or able
        elif job is None:
            able = [served for served in able if "chat" in served.jobs] or able
        is_plain = not self.models.offers_local and not _FILE_OR_REPOSITORY.search(name)
        if not named and able and (not name or (len(able) == 1 and is_plain)):
            return able[0]
        names = " or ".join(repr(one.name) for one in able[:_MAX_NAMES_OFFERED])
        offer = f"use {names}" if able else f"no model here does {job}" if self.served else ""
        if named:
            raise ApiError(f"{name!r} is not a model for {job}; {offer}", field="model")
        raise self._not_served(name, offer)

    async def look_up(self, name: str) -> Served[Any] | None:
        served = self._match(name)
        if self._config.changed() or (served.opener.is_superseded if served else self.models.offers_local):
            await self.listing()
        return self._match(name)

    def was_given(self, served: Served[Any]) -> bool:
        """Whether it was named at the start, and not found on the machine."""
        return served.name in self._given

    def loaded(self) -> list[Served[Any]]:
        """Each model that has been used since its weights were loaded, and at least one for all weights that are."""
        offered = list(self.served.values())
        used = [served for served in offered if served.is_loaded]
        others = {served.slot: served for served in reversed(offered) if served.slot.runner}
        return used + [served for slot, served in others.items() if all(one.slot is not slot for one in used)]

    def loading(self) -> list[str]:
        return [slot.name for slot in self._residency.waiting()]

    def look_again(self, forgetting: Served[Any] | None = None) -> None:
        """Follow what has changed on the machine. The names of a model that it is `forgetting` are free again."""
        with self._looking, hub.offline():
            if forgetting:
                self._claims.release(forgetting.spellings)
            earlier = self._config
            stamp = FileStamp(config_path())
            for opener in {served.opener for served in self._given.values()}:
                if opener.is_superseded or (opener.source.named and earlier.changed()):
                    self._renew(opener)
            self.served = self._given | self._local.look(self._given) if self.models.offers_local else self._given
            self._config = stamp
            in_use = {served.slot for served in self.served.values()}
            for key, slot in list(self._slots.items()):
                if slot not in in_use:
                    self._residency.set_keep_alive(self._slots.pop(key), 0)

    def _not_served(self, name: str, offer: str) -> ApiError:
        mistakes = self._local.mistakes
        advice = mistakes.get(plain(name)) or mistakes.get("") or offer
        if not self.served and not advice:
            advice = f"there are no models yet: {FIRST_STEPS}"
        message = f"{name!r:.100} is not served; {advice}".removesuffix("; ")
        return ApiError(message, status=404, field="model", code="model_not_found")

    def _match(self, name: str) -> Served[Any] | None:
        served = self.served
        if name in served:
            return served[name]
        wanted = plain(name)
        by_name = (one for one in served.values() if plain(one.name) == wanted)
        by_spelling = [one for one in served.values() if wanted in map(plain, one.spellings)]
        return next(by_name, by_spelling[0] if len(by_spelling) == 1 else None)

    def _add_single(self, typed: str) -> None:
        models = self.models
        source = locate(typed)
        if source.format.speech:
            unusable = [*set(models.options) - set(SPEECH_OPTIONS), *models.defaults, *models.adapter]
            if unusable:
                raise OptionError(f"{unusable[0]} does not apply to the speech model {typed}; leave it out")
        base = self._serve(typed, source, "alone", models.alias)
        self._add(base)
        for name, path in models.adapter.items():
            settings = {**base.settings, "lora": path}
            self._add(replace(base, name=name, spellings=(), settings=settings, base=base, only_jobs=("chat",)))

    def _add_several(self, typed_names: list[str]) -> None:
        """Each is found now, and downloaded if need be, but not loaded."""
        models = self.models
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
            served = self._serve(typed, sources[typed], name=name)
            self._add(served)
            if models.memory and "chat" in served.jobs:
                _say_if_short(served)

    def _add_companions(self) -> None:
        models = self.models
        for typed, jobs in ((models.embedding_model, EMBEDDING_JOBS), (models.speech_model, SPEECH_JOBS)):
            if not typed:
                continue
            source = locate(typed)
            served = self._serve(typed, source, "companion")
            own = served.card.jobs
            fits = "transcription" in own if jobs == SPEECH_JOBS else not source.format.speech
            if not fits:
                raise OptionError(f"{typed} is {source.format.noun}, so it cannot be served for {jobs[0]}")
            self._add(replace(served, only_jobs=jobs if own in (LANGUAGE_JOBS, LANGUAGE_JOBS + SPEECH_JOBS) else ()))

    def _renew(self, old: Opener) -> None:
        """Follow a name that was given at the start to what it means now. If that is nothing, it stays as it was."""
        try:
            source = locate(old.typed)
        except OvenbirdError as error:
            log.info("%s is served as it was: %s", old.typed, error)
            return
        if source == old.source and not old.is_superseded:
            return
        opener = Opener(old.typed, source, self.models, old.role)
        for name, served in self._given.items():
            if served.opener is old:
                slot = self._slot_for(opener, served.slot.pinned)
                if slot is not served.slot:
                    self._residency.retire(served.slot, served.slot.runner)
                adapter = {"lora": served.settings["lora"]} if served.base else {}
                self._given[name] = replace(served, opener=opener, slot=slot, settings=opener.settings | adapter)

    def _serve(self, typed: str, source: Source, role: Role = "several", name: str | None = None) -> Served[Any]:
        opener = Opener(typed, source, self.models, role)
        return Served(
            name=name or source.label,
            spellings=(typed, source.label) if source.named else (typed, source.name, source.path.name),
            opener=opener,
            slot=self._slot_for(opener, pinned=role != "several"),
            residency=self._residency,
            settings=opener.settings,
            truncate=self.models.truncate,
            on_reply=self._announce,
        )

    def _slot_for(self, opener: Opener, pinned: bool) -> Slot:
        keep_alive = self.models.keep_alive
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


def _say_if_short(served: Served[Any]) -> None:
    """For a model that is not loaded at the start, but should be known then to lack memory."""
    source = served.opener.source
    with suppress(OvenbirdError):  # Its first request hears what is wrong.
        report = describe_source(source, Wanted(served.name, source.path).options(served.opener.options))
        if (memory := report.get("memory")) and memory["context_that_fits"] < memory["context_length"]:
            log.warning("%s %s", served.name, verdict(report))
