"""The models on this machine as a server offers them, under names that keep their meaning."""

import logging
from collections.abc import Callable, Collection, Hashable
from dataclasses import replace
from pathlib import Path
from typing import Any

from ovenbird import ModelError
from ovenbird.loading import hub
from ovenbird.loading.local import LocalModel, local_models
from ovenbird.loading.ollama.name import plain
from ovenbird.loading.sources import Source
from ovenbird.server.names import Claims
from ovenbird.server.served import Served

log = logging.getLogger(__name__)


class LocalOffers:
    """`mistakes` says why each named model that is not offered is not, and under "" what is wrong with their file."""

    def __init__(self, cache_folder: Path, claims: Claims, serve: Callable[[str, Source], Served[Any]]) -> None:
        self.mistakes: dict[str, str] = {}
        self._cache_folder = cache_folder
        self._claims = claims
        self._serve = serve
        self._known: dict[Hashable, Served[Any]] = {}
        self._named: list[LocalModel] = []

    def look(self, taken: Collection[str]) -> dict[str, Served[Any]]:
        """A named model has its name. Any other has its short one if it has the claim to that, or else its full."""
        models = self._models()
        earlier = self._known
        self._known = {}
        found = {model.name: (model, served) for model in models if (served := self._served(model, earlier))}
        reserved = {plain(model.name) for model in self._named} | self.mistakes.keys()
        wishes = {name: _spellings(model) for name, (model, _) in found.items() if model.store != "named"}
        self._claims.add(wishes)
        offered = {}
        for full_name, (_, served) in found.items():
            claimed = (spelling for spelling in wishes.get(full_name, ()) if self._claims.means(spelling, full_name))
            own = tuple(spelling for spelling in claimed if plain(spelling) not in reserved)
            name = served.name if served.name in own else full_name
            is_hidden = full_name in wishes and plain(name) in reserved
            if name not in taken and not is_hidden:
                offered[name] = replace(served, name=name, spellings=own)
        return offered

    def _models(self) -> list[LocalModel]:
        """While the user's file cannot be read, the named models stay as they were."""
        mistakes: dict[str, str] = {}
        models = local_models(self._cache_folder, lambda name, mistake: mistakes.setdefault(plain(name), mistake))
        for mistake in set(mistakes.values()) - set(self.mistakes.values()):
            log.warning("%s", mistake)
        if "" in mistakes:
            self.mistakes |= mistakes
            return self._named + models
        self.mistakes = mistakes
        self._named = [model for model in models if model.store == "named"]
        return models

    def _served(self, model: LocalModel, earlier: dict[Hashable, Served[Any]]) -> Served[Any] | None:
        """A model that is pulled or defined again is a new one."""
        key = (model.name, model.modified, model.source.path, repr(model.source.named))
        served = earlier.get(key)
        if served is None or served.opener.is_superseded:
            try:
                served = self._serve(model.name, model.source)
            except ModelError:  # It has just been removed.
                return None
            served.card.size = model.size
        self._known[key] = served
        return served


def _spellings(model: LocalModel) -> tuple[str, ...]:
    """Ollama's clients put hf.co before the hub's names, and leave out the quantisation if it is the usual one."""
    source = model.source
    spellings = [model.name, source.name, source.path.name]
    if reference := source.reference:
        whole = reference._replace(pick=None)
        names = [reference, whole] if hub.find(whole) == source.path else [reference]
        spellings += [f"{host}{name}" for name in names for host in ("", "hf.co/", "huggingface.co/")]
    return tuple(dict.fromkeys(spellings))
