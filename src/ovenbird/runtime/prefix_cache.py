"""Every sequence that holds pages. Together they are the prefix cache, and the order in which pages are given up."""

from collections.abc import Container, Iterable
from itertools import chain, islice

from ovenbird.backends.cache import NULL_PAGE, PAGE_TOKENS, Cache
from ovenbird.backends.program import Limits
from ovenbird.runtime.pages import PagePool
from ovenbird.runtime.sequence import Adaptation, Sequence, common_prefix

MAX_LENDING = 320  # open sequences, latest first: a full batch and as many idle ones as closed ones
MAX_CLOSED = 64  # memory is taken as pages are first written, so this keeps a busy server's from creeping up


class Store:
    """`limits` are the program's, tightened so that any one sequence fits in the pools."""

    def __init__(self, cache: Cache, limits: Limits) -> None:
        self.pools = tuple(map(PagePool, cache.layout.groups, cache.layout.capacities))
        self.limits = _fitted(limits, self.pools)
        self._copy = cache.copy
        self._open: dict[Sequence, None] = {}  # both in order of last use
        self._closed: dict[Sequence, None] = {}

    def new(self, adaptation: Adaptation | None = None) -> Sequence:
        return Sequence(self.pools, adaptation)

    def touch(self, sequence: Sequence) -> None:
        """From now on the sequence lends its prefixes, and may lose its pages to others."""
        self._open.pop(sequence, None)
        self._open[sequence] = None

    def discard(self, sequence: Sequence) -> None:
        self._open.pop(sequence, None)
        self._closed.pop(sequence, None)
        sequence.truncate(0)

    def close(self, sequence: Sequence) -> None:
        """Keep a finished sequence for its prefixes, in place of any that it continues."""
        if sequence.imported or not sequence.pages.length:
            self.discard(sequence)
            return
        self._open.pop(sequence, None)
        for other in [other for other in self._closed if _continues(sequence, other)]:
            self.discard(other)
        self._closed[sequence] = None
        if len(self._closed) > MAX_CLOSED:
            self.discard(next(iter(self._closed)))

    def reuse_prefix(self, sequence: Sequence, most: int) -> None:
        """Let `sequence` share the longest prefix, of up to `most` tokens, that another has computed."""
        tokens, best, best_donor, longest = sequence.tokens, sequence.pages.length, None, 0
        for donor in chain(islice(reversed(self._open), MAX_LENDING), reversed(self._closed)):
            can_be_longer = best < min(most, donor.pages.length) and donor.tokens[best] == tokens[best]
            if can_be_longer and donor.adaptation == sequence.adaptation and not donor.imported:
                common = min(common_prefix(donor.tokens, tokens), donor.pages.length, most)
                longest = max(longest, common)
                if (reached := donor.reach(common)) > best:
                    best, best_donor = reached, donor
        if best_donor is not None:
            sequence.adopt(best_donor, best)
            self.touch(sequence)
        if longest >= best + PAGE_TOKENS:  # no snapshot was near; leave one for the next prompt with this prefix
            sequence.marks.add(longest)

    def prepare(self, sequence: Sequence, stop: int, next_position: int, running: Container[Sequence]) -> bool:
        """`Pages.prepare`, evicting as needed. It can fail only while a save or a load holds pages."""
        while not sequence.pages.prepare(stop, self._copy, next_position):
            if victim := next((s for s in chain(self._closed, self._open) if s not in running), None):
                self.discard(victim)
            elif victim := next((s for s in (*self._open, sequence) if s.snapshots), None):
                victim.drop_snapshots()
            else:
                return False
        return True

    def cached_pages(self) -> int:
        """How many pages only closed sequences hold."""
        groups = range(len(self.pools))
        return sum(len(_pages_of(self._closed, group) - _pages_of(self._open, group)) for group in groups)


def _pages_of(sequences: Iterable[Sequence], group: int) -> set[int]:
    tables = (pages.tables[group] for sequence in sequences for pages in (sequence.pages, *sequence.snapshots))
    return set(chain.from_iterable(tables)) - {NULL_PAGE}


def _continues(sequence: Sequence, other: Sequence) -> bool:
    length = other.pages.length
    if length > sequence.pages.length or other.tokens[length - 1] != sequence.tokens[length - 1]:
        return False
    return other.adaptation == sequence.adaptation and other.tokens[:length] == sequence.tokens[:length]


def _fitted(limits: Limits, pools: tuple[PagePool, ...]) -> Limits:
    chunk, context = limits.tokens, limits.context
    for pool in pools:
        if pool.group.pages_needed(context, chunk) > pool.size:
            beside_window = (pool.size - 1) * PAGE_TOKENS - (pool.group.window or context)
            if beside_window > 0:
                chunk = beside_window
            else:
                context = pool.size * PAGE_TOKENS
    return Limits(chunk, limits.sequences, context)
