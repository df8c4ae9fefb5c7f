"""Paged attention's bookkeeping: reference-counted pages, and the page tables that hold one sequence.

Nobody knows how long a sequence will get, so its keys and values are kept in pages of 32 tokens, as an operating system
keeps a process's memory. Sequences that start alike share pages. The first write to a shared page copies it
(copy-on-write). Only page numbers are handled here; the program has the memory behind them.

    first   [1, 2, 3]      pages 1 and 2 have two references each
    clone   [1, 2, 4]      page 4 began as a copy of page 3

A recurrent state is one page, which every token overwrites. While a draft is verified, the state after each of its
tokens gets a page too, so taking back the wrong ones only means choosing a page.

    verifying three tokens   [5, 6, 7, 8]      page 5 has the state before them
    the first was right      [6]
"""

from collections.abc import Callable, Iterable, Mapping

import numpy as np

from ovenbird.backends.cache import NULL_PAGE, PAGE_TOKENS, Group
from ovenbird.base.memory import Account

CopyPage = Callable[[int, int, int], None]  # Cache.copy


class PagePool:
    """The pages of one cache group. A freed page is used again before a new one, which would take new memory."""

    def __init__(self, group: Group, capacity: int, account: Account) -> None:
        self.group = group
        self.size = capacity - 1
        self._account = account
        self._references = [0]  # by page number, from NULL_PAGE to the highest ever used
        self._freed: list[int] = []

    @property
    def used(self) -> int:
        return len(self._references) - 1 - len(self._freed)

    @property
    def affordable(self) -> int:
        """How many of its pages the process's memory budget lets it use now."""
        return min(self.size, len(self._references) - 1 + self._account.left // self.group.page_bytes)

    def allocate(self, overdraw: bool) -> int | None:
        if self._freed:
            page = self._freed.pop()
            self._references[page] = 1
            return page
        if len(self._references) > (self.size if overdraw else self.affordable):
            return None
        self._account.used += self.group.page_bytes
        self._references.append(1)
        return len(self._references) - 1

    def is_shared(self, page: int) -> bool:
        return self._references[page] > 1

    def share(self, pages: Iterable[int]) -> None:
        for page in pages:
            if page != NULL_PAGE:
                self._references[page] += 1

    def release(self, pages: Iterable[int]) -> None:
        for page in pages:
            if page != NULL_PAGE:
                self._references[page] -= 1
                if not self._references[page]:
                    self._freed.append(page)


class Pages:
    """One page table for each group: all that a program needs to go on after `length` tokens."""

    __slots__ = ("draft_start", "features", "length", "pools", "tables")

    def __init__(self, pools: tuple[PagePool, ...]) -> None:
        self.pools = pools
        self.length = 0
        self.draft_start: int | None = None  # the tokens from this position on may be taken back
        self.features: Mapping[int, np.ndarray] = {}  # by position: the latest hidden states, for a model's own drafter
        self.tables: list[list[int]] = [[] for _ in pools]

    def fork(self) -> "Pages":
        """A second holder of the same pages."""
        twin = Pages(self.pools)
        twin.length = self.length
        twin.features = self.features
        twin.tables = [table.copy() for table in self.tables]
        for pool, table in zip(self.pools, self.tables, strict=True):
            pool.share(table)
        return twin

    def reusable_length(self, length: int) -> int:
        """The most tokens, up to `length`, that these pages can be cut to."""
        if length >= self.length:
            return self.length
        for pool, table in zip(self.pools, self.tables, strict=True):
            if pool.group.recurrent:
                if len(table) == 1 or self.draft_start is None or length < self.draft_start:
                    return 0
            elif table[_entries_behind(pool.group, length)] == NULL_PAGE:
                return 0
        return length

    def cut(self, length: int) -> None:
        """Keep `length` tokens, a value that `reusable_length` gave."""
        for pool, table in zip(self.pools, self.tables, strict=True):
            kept = -(-length // PAGE_TOKENS)
            if pool.group.recurrent and length:
                if len(table) > 1:
                    table.insert(0, table.pop(self._drafted_before(length)))
                kept = 1
            pool.release(reversed(table[kept:]))
            del table[kept:]
        self.features = {position: row for position, row in self.features.items() if position < length}
        self.length = length

    def make_writable(self, stop: int, next_position: int, copy: CopyPage, *, overdraw: bool = False) -> bool:
        """Own the pages from `length` to `stop`, and let go of those that `next_position` does not see.

        Returns False if a pool ran out. Nothing is lost then: free some pages and call again.
        """
        for index, (pool, table) in enumerate(zip(self.pools, self.tables, strict=True)):
            if behind := _entries_behind(pool.group, next_position):
                _release_first(pool, table, behind)
            first = max(behind, self.length // PAGE_TOKENS)
            entries = range(first, (stop - 1) // PAGE_TOKENS + 1)
            if pool.group.recurrent:
                entries = range(1 + self._drafted_before(stop) if pool.group.rolls_back else 1)
                pool.release(table[len(entries) :])
                del table[len(entries) :]
            for entry in entries:
                if entry < len(table) and not pool.is_shared(table[entry]):
                    continue
                if (page := pool.allocate(overdraw)) is None:
                    return False
                if entry == len(table):
                    table.append(page)
                else:
                    copy(index, table[entry], page)
                    pool.release([table[entry]])
                    table[entry] = page
        return True

    def _drafted_before(self, position: int) -> int:
        return 0 if self.draft_start is None else max(0, position - self.draft_start)


def _entries_behind(group: Group, position: int) -> int:
    """How many leading entries of a table lie behind the sliding window of the token at `position`."""
    return max(0, position - group.window + 1) // PAGE_TOKENS if group.window else 0


def _release_first(pool: PagePool, table: list[int], entries: int) -> None:
    """Put NULL_PAGE in a table's first `entries`. Those that have it already come first, so this stops early."""
    entry = min(entries, len(table)) - 1
    while entry >= 0 and table[entry] != NULL_PAGE:
        pool.release([table[entry]])
        table[entry] = NULL_PAGE
        entry -= 1
    table += [NULL_PAGE] * (entries - len(table))
