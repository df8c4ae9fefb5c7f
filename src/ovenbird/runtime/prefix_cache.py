"""Prefix caching: a prompt that starts like an earlier one shares its pages instead of computing them again.

Every sequence that holds pages is known here. A closed one stays until its pages are needed, so the cache is bounded by
bytes alone. Closed sequences are sorted by their tokens, which puts those with the longest common prefix next to a
prompt's own place in the order, as in a radix tree. Eviction takes the least recently used.
"""

from bisect import bisect_left, insort
from collections.abc import Container, Iterable
from itertools import chain, islice

from ovenbird.backends.cache import NULL_PAGE, PAGE_TOKENS, Cache
from ovenbird.base.memory import Account
from ovenbird.base.tokens import common_prefix
from ovenbird.runtime.pages import PagePool
from ovenbird.runtime.sequence import COMMON, Namespace, Sequence

MAX_OPEN_DONORS = 320  # open sequences keep changing, so the latest are searched one by one
_NEIGHBOURS = 8  # on each side: the nearest may have no snapshot where the prompt parts from it


class PrefixCache:
    """The page pools, and every sequence that holds pages of them.

    `short_length` is for a model that computes a text of more tokens than that in another way.
    """

    def __init__(self, cache: Cache, account: Account, short_length: int | None = None) -> None:
        self.short_length = short_length
        layout = cache.layout
        self.pools = tuple(PagePool(*each, account) for each in zip(layout.groups, layout.capacities, strict=True))
        self.pinned: set[Sequence] = set()  # being saved or loaded, so they cannot be evicted
        self._copy = cache.copy
        self._open: dict[Sequence, None] = {}  # both in order of last use
        self._closed: dict[Sequence, None] = {}
        self._sorted: list[Sequence] = []  # the closed ones

    def new_sequence(self, namespace: Namespace = COMMON, tokens: Iterable[int] = ()) -> Sequence:
        sequence = Sequence(self.pools, namespace, tokens)
        self.classify(sequence)
        return sequence

    def classify(self, sequence: Sequence) -> None:
        """Move a sequence that has become long, or short again, to that namespace. Its cache is then of no use."""
        if self.short_length is None:
            return
        is_long = len(sequence.tokens) - sequence.drafted > self.short_length
        if is_long != sequence.namespace.is_long:
            sequence.truncate(0)
            sequence.namespace = sequence.namespace._replace(is_long=is_long)

    def touch(self, sequence: Sequence) -> None:
        """From now on the sequence shares its prefixes, and may lose its pages to others."""
        self._open.pop(sequence, None)
        self._open[sequence] = None

    def evict(self, sequence: Sequence) -> None:
        if sequence in self._closed:
            del self._closed[sequence]
            del self._sorted[self._sorted.index(sequence, self._place(sequence))]
        self._open.pop(sequence, None)
        self.pinned.discard(sequence)
        sequence.truncate(0)

    def close(self, sequence: Sequence) -> None:
        """Keep a finished sequence for its prefixes, in place of any that it continues."""
        if sequence.imported or not sequence.computed or sequence in self.pinned:
            self.evict(sequence)
            return
        self._open.pop(sequence, None)
        for other in self._neighbours(sequence):
            if _shared(other, sequence) == other.computed <= sequence.computed:
                self.evict(other)
        self._closed[sequence] = None
        insort(self._sorted, sequence, key=_order)

    def reuse_prefix(self, sequence: Sequence, most: int) -> None:
        """Let `sequence` share the longest prefix, of up to `most` tokens, that another has computed."""
        best = sequence.computed
        best_donor = None
        longest = 0
        for donor in chain(islice(reversed(self._open), MAX_OPEN_DONORS), self._neighbours(sequence)):
            if best < min(most, donor.computed) and donor.tokens[best] == sequence.tokens[best] and not donor.imported:
                shared = min(_shareable(donor, sequence), most)
                longest = max(longest, shared)
                if (reusable := donor.reusable_length(shared)) > best:
                    best = reusable
                    best_donor = donor
        if best_donor is not None:
            sequence.share_prefix(best_donor, best)
            self.touch(sequence)
        if longest >= best + PAGE_TOKENS:  # no snapshot was near; leave one for the next prompt with this prefix
            sequence.set_branch_points([*sequence.branch_points, longest])

    def allocate(self, sequence: Sequence, stop: int, next_position: int, running: Container[Sequence]) -> bool:
        """`Pages.make_writable`, evicting as needed. It can fail only while pages are pinned."""
        self.touch(sequence)
        while not sequence.pages.make_writable(stop, next_position, self._copy):
            unpinned = [each for each in self._open if each not in self.pinned] if not self._closed else []
            if victim := next((each for each in chain(self._closed, unpinned) if each not in running), None):
                self.evict(victim)
            elif victim := next((each for each in (*unpinned, sequence) if each.snapshots), None):
                victim.drop_snapshots()
            else:
                return sequence.pages.make_writable(stop, next_position, self._copy, overdraw=True)
        return True

    def pages_in_use(self) -> int:
        """How many pages open sequences hold. The others in the pools are only cached."""
        held = [pages.tables for sequence in self._open for pages in (sequence.pages, *sequence.snapshots)]
        return sum(len(set(chain(*tables)) - {NULL_PAGE}) for tables in zip(*held, strict=True))

    def _place(self, sequence: Sequence) -> int:
        return bisect_left(self._sorted, _order(sequence), key=_order)

    def _neighbours(self, sequence: Sequence) -> list[Sequence]:
        place = self._place(sequence)
        return self._sorted[max(0, place - _NEIGHBOURS) : place + _NEIGHBOURS]


def _order(sequence: Sequence) -> tuple[Namespace, list[int]]:
    return sequence.namespace, sequence.tokens


def _shared(donor: Sequence, sequence: Sequence) -> int:
    """How many of the tokens that `donor` has computed also begin `sequence`."""
    if donor.namespace != sequence.namespace:
        return 0
    return min(common_prefix(donor.tokens, sequence.tokens), donor.computed)


def _shareable(donor: Sequence, sequence: Sequence) -> int:
    """How many of those it may take. A client sees how much was cached, and could guess a secret token by token.

    So clients share whole pages, whole prompts, and a whole prompt with all of its reply.
    """
    shared = _shared(donor, sequence)
    if not sequence.namespace.salt or not shared:
        return shared
    common = common_prefix(donor.tokens, sequence.tokens)
    ends = [end for end in donor.prompt_ends if end <= common]
    if shared == donor.computed and len(ends) == len(donor.prompt_ends):
        return shared
    return min(shared, max([common - common % PAGE_TOKENS, *ends]))
