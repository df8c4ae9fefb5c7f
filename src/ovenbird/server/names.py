"""What clients call models."""

from collections import Counter
from collections.abc import Iterable, Mapping

from ovenbird.loading.ollama.name import plain
from ovenbird.loading.sources import Source


class Claims:
    """The meaning of each spelling of a name, which never changes while the server runs.

    A spelling belongs to the first model that has it, even once that has gone. If several come with it, none gets it.
    """

    def __init__(self) -> None:
        self._owners: dict[str, str | None] = {}

    def add(self, models: Mapping[str, Iterable[str]]) -> None:
        """`models` has the spellings that each model would like, under a name that is its alone."""
        wanted: dict[str, str | None] = {}
        for model, spellings in models.items():
            for spelling in set(map(plain, spellings)):
                wanted[spelling] = None if spelling in wanted else model
        self._owners = wanted | self._owners

    def release(self, spellings: Iterable[str]) -> None:
        """For a model that a request has deleted, whose names are then meant to be used again."""
        for spelling in spellings:
            self._owners.pop(plain(spelling), None)

    def means(self, spelling: str, model: str) -> bool:
        return self._owners.get(plain(spelling)) == model


def distinct_names(sources: Mapping[str, Source]) -> dict[str, str]:
    """Models of one name, such as two files model.gguf, are called by their folders too, or else as they were typed."""
    names = {typed: source.label for typed, source in sources.items()}
    longer = {typed: f"{source.path.absolute().parent.name}/{source.label}" for typed, source in sources.items()}
    for fallback in (longer, {typed: typed for typed in sources}):
        counts = Counter(names.values())
        names = {typed: name if counts[name] == 1 else fallback[typed] for typed, name in names.items()}
    return names
