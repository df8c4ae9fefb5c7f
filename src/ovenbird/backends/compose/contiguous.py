"""Makes a model that holds one contiguous sequence look like a paged program.

The model's memory is a write-back cache over host pages. Its rows go out to their pages only when another sequence
takes its turn or someone reads or copies them, and come in only from the first page that differs. So a lone session
moves nothing.
"""

from collections.abc import Mapping, Sequence
from typing import Protocol

import numpy as np

from ovenbird.backends.batch import Batch, Span
from ovenbird.backends.cache import NULL_PAGE, PAGE_TOKENS, Cache, CacheLayout, HostCache
from ovenbird.backends.program import Arrays, Limits
from ovenbird.graph import Graph


class ContiguousModel(Protocol):
    """A model with the cache of one sequence, a row per position. Groups and arrays are those of `Cache`.

    `run` and `write` never start past the rows that are held, and may drop all rows from their start onwards.
    """

    limits: Limits

    def check(self, batch: Batch, inputs: Arrays | None) -> Arrays:
        """Refuse a batch that is not within the limits, before anything moves. Returns the inputs for `run`."""

    def run(self, batch: Batch, inputs: Arrays, outputs: Sequence[str] | None) -> Arrays:
        """As `Program.run`, for one span whose tables mean nothing. A span that starts at 0 has a zero state."""

    def read(self, group: int, start: int, stop: int) -> Arrays: ...

    def write(self, group: int, start: int, arrays: Arrays) -> None: ...

    def recompile(self, graph: Graph) -> None:
        """Switch to another graph. The rows may be lost."""

    def profile(self, enabled: bool) -> Mapping[str, float]:
        """As `Program.profile`. The rows may be lost."""

    def close(self) -> None: ...


class ContiguousProgram:
    """A program over a model that holds one sequence at a time. Its rows go to pages when another takes a turn.

    A model that `has_rings` keeps only a window's rows of a group that has one, and can `read` only its last run's.
    """

    def __init__(self, model: ContiguousModel, layout: CacheLayout, *, has_rings: bool = False) -> None:
        self.limits = model.limits
        self._model = model
        self._memory = _WriteBackCache(model, layout, has_rings)
        self.cache: Cache = self._memory

    def run(self, batch: Batch, inputs: Arrays | None = None, outputs: Sequence[str] | None = None) -> Arrays:
        checked = self._model.check(batch, inputs)
        turns = [(resident, span) for span in batch.spans for resident in self._memory.residents]
        for resident, span in turns:
            resident.prepare(span)
        results = self._model.run(batch, checked, outputs)
        for resident, span in turns:
            resident.advance(span)
        return results

    def recompile(self, graph: Graph) -> None:
        self._memory.evict()
        self._model.recompile(graph)

    def profile(self, enabled: bool) -> Mapping[str, float]:
        self._memory.evict()
        return self._model.profile(enabled)

    def close(self) -> None:
        self._model.close()


class _Resident:
    """What the model holds of one K/V group: `length` rows that belong in `pages`, the first `saved` already there."""

    def __init__(self, model: ContiguousModel, host: HostCache, group: int) -> None:
        self._model = model
        self._host = host
        self._group = group
        self.pages: list[int] = []
        self.length = self.saved = 0

    def prepare(self, span: Span) -> None:
        """Hold the rows that come before the span."""
        table = span.tables[self._group]
        pairs = enumerate(zip(self.pages, table, strict=False))
        alike = next((entry for entry, (held, wanted) in pairs if wanted not in (held, NULL_PAGE)), len(self.pages))
        kept = min(alike * PAGE_TOKENS, self.length, span.start)
        if not kept == self.length == span.start:
            self.flush()
            self.length = self.saved = kept
            if kept < span.start:
                self._model.write(self._group, kept, self._host.read(self._group, table, kept, span.start))
            self.pages[kept // PAGE_TOKENS :] = table[kept // PAGE_TOKENS : _entries(span.start)]
            self.length = self.saved = span.start

    def advance(self, span: Span) -> None:
        """Note the rows that the span has added."""
        added = span.tables[self._group][len(self.pages) : _entries(span.stop)]
        if added:
            self.forget(added)  # a window has left these pages behind, and they have come round again
            self.pages += added
        self.length = span.stop

    def flush(self) -> None:
        if self.saved < self.length:
            arrays = self._model.read(self._group, self.saved, self.length)
            self._host.write(self._group, self.pages, self.saved, arrays)
            self.saved = self.length

    def settle(self, pages: Sequence[int]) -> None:
        """Bring these host pages up to date."""
        if not set(pages).isdisjoint(self._unsaved_pages()):
            self.flush()

    def forget(self, pages: Sequence[int]) -> None:
        """These pages are about to hold something else."""
        reused = set(pages)
        self.pages = [NULL_PAGE if page in reused else page for page in self.pages]

    def _unsaved_pages(self) -> Sequence[int]:
        return self.pages[self.saved // PAGE_TOKENS :]


class _ResidentState(_Resident):
    """A recurrent group: one page, which is unsaved once `length` has moved past `saved`."""

    def prepare(self, span: Span) -> None:
        table = list(span.tables[self._group][:1])
        if self.pages != table:
            self.flush()
            self.pages = []
            if span.start:
                self._model.write(self._group, 0, self._host.read(self._group, table, 0, span.start))
            self.pages = table

    def advance(self, span: Span) -> None:
        self.saved = span.start
        self.length = span.stop

    def _unsaved_pages(self) -> Sequence[int]:
        return self.pages


class _ResidentRing(_Resident):
    """A window in a ring buffer. Its rows are soon overwritten, so each step's go to their pages at once."""

    def prepare(self, span: Span) -> None:
        table = span.tables[self._group]
        first = max(0, span.start - (self._host.layout.groups[self._group].window or 0) + 1)
        seen = slice(first // PAGE_TOKENS, _entries(span.start))
        is_held = self.length == span.start and self.pages[seen] == list(table[seen])
        self.pages = []  # until the run has succeeded
        if first < span.start and not is_held:
            self._model.write(self._group, first, self._host.read(self._group, table, first, span.start))

    def advance(self, span: Span) -> None:
        self.pages = list(span.tables[self._group])
        self.saved = span.start
        self.length = span.stop
        self.flush()


class _WriteBackCache:
    def __init__(self, model: ContiguousModel, layout: CacheLayout, has_rings: bool) -> None:
        self.layout = layout
        self._host = HostCache(layout)
        self.residents: list[_Resident] = []
        for index, group in enumerate(layout.groups):
            kind = _ResidentState if group.recurrent else _ResidentRing if has_rings and group.window else _Resident
            self.residents.append(kind(model, self._host, index))

    def evict(self) -> None:
        for resident in self.residents:
            resident.flush()
            resident.pages = []
            resident.length = 0
            resident.saved = 0

    def copy(self, group: int, source: int, target: int) -> None:
        self.residents[group].settle([source])
        self.residents[group].forget([target])
        self._host.copy(group, source, target)

    def read(self, group: int, table: Sequence[int], start: int, stop: int) -> dict[str, np.ndarray]:
        self.residents[group].settle(table)
        return self._host.read(group, table, start, stop)

    def write(self, group: int, table: Sequence[int], start: int, arrays: Arrays) -> None:
        touched = table if self.layout.groups[group].recurrent else table[start // PAGE_TOKENS :]
        self.residents[group].flush()
        self.residents[group].forget(touched)
        self._host.write(group, table, start, arrays)


def _entries(length: int) -> int:
    return -(-length // PAGE_TOKENS)
