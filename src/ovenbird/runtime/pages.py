"""Reference-counted page numbers, and the tables of them that hold one sequence."""

from collections.abc import Callable, Iterable

from ovenbird.backends.cache import NULL_PAGE, PAGE_TOKENS, Group

CopyPage = Callable[[int, int, int], None]  # Cache.copy


class PagePool:
    """The pages of one cache group. A freed page is used again before a new one, which would take new memory."""

    def __init__(self, group: Group, capacity: int) -> None:
        self.group = group
        self.size = capacity - 1
        self._holders = [0]  # by page number, from NULL_PAGE to the highest ever used
        self._freed: list[int] = []

    @property
    def used(self) -> int:
        return len(self._holders) - 1 - len(self._freed)

    def take(self) -> int | None:
        if self._freed:
            page = self._freed.pop()
            self._holders[page] = 1
            return page
        if len(self._holders) > self.size:
            return None
        self._holders.append(1)
        return len(self._holders) - 1

    def is_shared(self, page: int) -> bool:
        return self._holders[page] > 1

    def share(self, pages: Iterable[int]) -> None:
        for page in pages:
            if page != NULL_PAGE:
                self._holders[page] += 1

    def release(self, pages: Iterable[int]) -> None:
        for page in pages:
            if page != NULL_PAGE:
                self._holders[page] -= 1
                if not self._holders[page]:
                    self._freed.append(page)


def entries_behind(group: Group, position: int) -> int:
    """How many leading entries of a table the token at `position` does not see."""
    return max(0, position - group.window + 1) // PAGE_TOKENS if group.window else 0


class Pages:
    """One page table for each group: all that a program needs to go on after `length` tokens."""

    __slots__ = ("length", "pools", "tables")

    def __init__(self, pools: tuple[PagePool, ...]) -> None:
        self.pools = pools
        self.length = 0
        self.tables: list[list[int]] = [[] for _ in pools]

    def fork(self) -> "Pages":
        """A second holder of the same pages. Whichever of the two next writes to a page copies it first."""
        twin = Pages(self.pools)
        twin.length, twin.tables = self.length, [table.copy() for table in self.tables]
        for pool, table in zip(self.pools, self.tables, strict=True):
            pool.share(table)
        return twin

    def reach(self, length: int) -> int:
        """The most tokens, up to `length`, that these pages can be cut to."""
        if length >= self.length:
            return self.length
        for pool, table in zip(self.pools, self.tables, strict=True):
            if pool.group.recurrent or table[entries_behind(pool.group, length)] == NULL_PAGE:
                return 0
        return length

    def cut(self, length: int) -> None:
        """Keep `length` tokens, a value that `reach` gave."""
        for pool, table in zip(self.pools, self.tables, strict=True):
            kept = -(-length // PAGE_TOKENS)
            pool.release(reversed(table[kept:]))
            del table[kept:]
        self.length = length

    def prepare(self, stop: int, copy: CopyPage, next_position: int) -> bool:
        """Make the positions from `length` to `stop` writable, and let go of what `next_position` does not see.

        Returns False if a pool ran out. Nothing is lost then: free some pages and call again.
        """
        for index, pool in enumerate(self.pools):
            group, table = pool.group, self.tables[index]
            first, last = (0, 0) if group.recurrent else (self.length // PAGE_TOKENS, (stop - 1) // PAGE_TOKENS)
            if behind := entries_behind(group, next_position):
                _forget(pool, table, behind)
            for entry in range(max(first, behind), last + 1):
                if entry < len(table) and not pool.is_shared(table[entry]):
                    continue
                if (page := pool.take()) is None:
                    return False
                if entry == len(table):
                    table.append(page)
                else:
                    shared, table[entry] = table[entry], page
                    pool.release([shared])
                    copy(index, shared, page)
        return True


def _forget(pool: PagePool, table: list[int], entries: int) -> None:
    """Put NULL_PAGE in a table's first `entries`. Those that have it already come first, so this stops early."""
    entry = min(entries, len(table)) - 1
    while entry >= 0 and table[entry] != NULL_PAGE:
        pool.release([table[entry]])
        table[entry] = NULL_PAGE
        entry -= 1
    table += [NULL_PAGE] * (entries - len(table))
