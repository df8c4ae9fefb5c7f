"""A list of tokens and the cache that has been computed for it."""

from typing import NamedTuple

from ovenbird.runtime.pages import PagePool, Pages

MAX_SNAPSHOTS = 6
SNAPSHOT_INTERVAL = 128
_COMPARED_AT_ONCE = 256


class Adaptation(NamedTuple):
    """Which adapter, by the digest of its weights, acts on a sequence, and how strongly."""

    digest: str
    scale: float


def common_prefix(first: list[int], second: list[int]) -> int:
    length, shorter = 0, min(len(first), len(second))
    for stride in (_COMPARED_AT_ONCE, 16, 1):
        while length + stride <= shorter and first[length : length + stride] == second[length : length + stride]:
            length += stride
    return length


class Sequence:
    """`pages` holds the first `pages.length` of `tokens`.

    Recurrent states and sliding windows forget, so their pages cannot be cut to just any length. Such a sequence
    keeps a few `snapshots`, which are earlier forks of its pages: at intervals, and at the `marks` where a later
    prompt is likely to part from this one.
    """

    def __init__(self, pools: tuple[PagePool, ...], adaptation: Adaptation | None) -> None:
        self.adaptation = adaptation
        self.tokens: list[int] = []
        self.pages = Pages(pools)
        self.forgets = any(pool.group.recurrent or pool.group.window for pool in pools)
        self.snapshots: list[Pages] = []
        self.marks: set[int] = set()
        self.imported = False  # from a file, so not known to equal what this program would compute

    def fork(self) -> "Sequence":
        twin = Sequence(self.pages.pools, self.adaptation)
        twin.tokens, twin.marks = self.tokens.copy(), self.marks.copy()
        twin.adopt(self, self.pages.length)
        return twin

    def adopt(self, donor: "Sequence", length: int) -> None:
        """Share the cache of `donor`, whose first `length` tokens are the same as these."""
        self.truncate(0)
        self.pages, self.snapshots = donor.pages.fork(), [snapshot.fork() for snapshot in donor.snapshots]
        self.imported = donor.imported
        self.truncate(length)

    def reach(self, length: int) -> int:
        """What `truncate(length)` would keep."""
        return max(pages.reach(length) for pages in (self.pages, *self.snapshots))

    def truncate(self, length: int) -> int:
        """Keep the cache of at most `length` tokens, and return of how many. The rest will be computed again."""
        kept = self.reach(length)
        if self.pages.reach(kept) != kept:
            self.pages.cut(0)
            self.pages = next(snapshot for snapshot in self.snapshots if snapshot.reach(kept) == kept).fork()
        self.pages.cut(kept)
        while self.snapshots and self.snapshots[-1].length > kept:
            self.snapshots.pop().cut(0)
        self.imported = self.imported and kept > 0
        return kept

    def assign(self, tokens: list[int]) -> None:
        """Become `tokens`, with the cache of the common prefix. The last token is left to compute, for its logits."""
        self.truncate(min(common_prefix(self.tokens, tokens), max(0, len(tokens) - 1)))
        self.tokens = tokens.copy()

    def suppose(self, guess: list[int]) -> None:
        """Append tokens that may have to be taken back after the next step. A window can be cut that far anyway."""
        if guess and any(pool.group.recurrent for pool in self.pages.pools):
            self.snapshot()
        self.tokens += guess

    def next_stop(self, stop: int) -> int:
        """Where a span that could run to `stop` must end. Takes the snapshot that is due before it."""
        length = self.pages.length
        latest = self.snapshots[-1].length if self.snapshots else 0
        if length in self.marks or length >= latest + SNAPSHOT_INTERVAL:
            self.snapshot()
        return min([stop, *(mark for mark in self.marks if mark > length)])

    def snapshot(self) -> None:
        length, snapshots = self.pages.length, self.snapshots
        if length > (snapshots[-1].length if snapshots else 0):
            snapshots.append(self.pages.fork())
        if len(snapshots) > MAX_SNAPSHOTS:
            snapshots.pop(min(range(len(snapshots) - 1), key=self._worth)).cut(0)

    def drop_snapshots(self) -> None:
        while self.snapshots:
            self.snapshots.pop().cut(0)

    def _worth(self, index: int) -> tuple[bool, float]:
        """The replay that a snapshot saves, against its age: survivors are dense near the end and sparse before."""
        length = self.snapshots[index].length
        before = self.snapshots[index - 1].length if index else 0
        return length in self.marks, (length - before) / (self.pages.length - length + SNAPSHOT_INTERVAL)
