"""A list of tokens and the cache that has been computed for it."""

from collections.abc import Iterable
from typing import NamedTuple

from ovenbird.backends.cache import PAGE_TOKENS
from ovenbird.base.tokens import common_prefix, indivisible
from ovenbird.runtime.pages import PagePool, Pages

MAX_SNAPSHOTS = 6
SNAPSHOT_INTERVAL = 128


class Namespace(NamedTuple):
    """A partition of the prefix cache: all that a cache depends on besides its tokens. No pages are shared across."""

    adapter: str = ""  # the digest of a LoRA adapter's weights
    adapter_scale: float = 0.0
    salt: str = ""  # with one, the sequences are those of clients that must not learn each other's tokens
    is_long: bool = False  # under LongRoPE, a long text has other keys from its first token on


COMMON = Namespace()


class Sequence:
    """A list of tokens and its cache.

    `pages` hold the cache of the first `computed` of `tokens`. The last `drafted` tokens are only proposals.

    Recurrent states and sliding windows forget, so their pages cannot be cut to just any length. Such a sequence
    keeps a few `snapshots`, which are earlier forks of its pages: at intervals, and at the `branch_points` where a
    later prompt is likely to part from this one.
    """

    def __init__(self, pools: tuple[PagePool, ...], namespace: Namespace = COMMON, tokens: Iterable[int] = ()) -> None:
        self.namespace = namespace
        self.tokens = list(tokens)
        self.drafted = 0
        self.pages = Pages(pools)
        self.needs_snapshots = any(pool.group.recurrent or pool.group.window for pool in pools)
        self.snapshots: list[Pages] = []
        self.branch_points: set[int] = set()
        self.prompt_ends: set[int] = set()  # the lengths at which a reply was asked for
        self.imported = False  # from a file, so not known to equal what this program would compute

    @property
    def computed(self) -> int:
        return self.pages.length

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.pages.length

    def advance(self, stop: int) -> None:
        """The pages have been written up to `stop`."""
        self.pages.length = stop

    def append(self, token: int) -> None:
        self.tokens.append(token)

    def append_draft(self, draft: list[int]) -> None:
        """Append tokens that may have to be taken back after the next step. A window can be cut that far anyway."""
        if not draft:
            return
        if any(pool.group.recurrent and not pool.group.rolls_back for pool in self.pages.pools):
            self.snapshot()
        self.pages.draft_start = len(self.tokens)
        self.tokens += draft
        self.drafted = len(draft)

    def keep_draft(self, accepted: int) -> None:
        """Take back all but the first `accepted` of the drafted tokens."""
        if not self.drafted:
            return
        del self.tokens[len(self.tokens) - self.drafted + accepted :]
        self.drafted = 0
        self.truncate(len(self.tokens))
        self.pages.draft_start = None

    def assign(self, tokens: list[int]) -> None:
        """Become `tokens`, with the cache of the common prefix. The last token is left to compute, for its logits."""
        kept = common_prefix(self.tokens, tokens)
        self.truncate(min(kept, max(0, len(tokens) - 1)))
        self.prompt_ends = {end for end in self.prompt_ends if end <= kept}
        self.tokens = tokens.copy()

    def clone_from(self, parent: "Sequence") -> None:
        self.namespace = parent.namespace
        self.tokens = parent.tokens.copy()
        self.branch_points = parent.branch_points.copy()
        self.share_prefix(parent, parent.computed)

    def share_prefix(self, donor: "Sequence", length: int) -> None:
        """Share the cache of `donor`, whose first `length` tokens are the same as these."""
        self.truncate(0)
        self.pages = donor.pages.fork()
        self.snapshots = [snapshot.fork() for snapshot in donor.snapshots]
        self.imported = donor.imported
        self.prompt_ends |= {end for end in donor.prompt_ends if end <= length}
        self.truncate(length)

    def reusable_length(self, length: int) -> int:
        """What `truncate(length)` would keep."""
        length = indivisible(self.tokens, length).start
        return max(pages.reusable_length(length) for pages in (self.pages, *self.snapshots))

    def truncate(self, length: int) -> int:
        """Keep the cache of at most `length` tokens, and return of how many. The rest will be computed again."""
        kept = self.reusable_length(length)
        if self.pages.reusable_length(kept) != kept:
            self.pages.cut(0)
            self.pages = next(pages for pages in self.snapshots if pages.reusable_length(kept) == kept).fork()
        self.pages.cut(kept)
        while self.snapshots and self.snapshots[-1].length > kept:
            self.snapshots.pop().cut(0)
        self.imported = self.imported and kept > 0
        return kept

    def set_branch_points(self, positions: Iterable[int]) -> None:
        self.branch_points = {indivisible(self.tokens, position).start for position in positions}

    def next_stop(self, stop: int) -> int:
        """Where a span that could run to `stop` must end. Takes the snapshot that is due before it."""
        if self.needs_snapshots:
            latest = self.snapshots[-1].length if self.snapshots else 0
            ahead = [position for position in self.branch_points if position > self.computed]
            is_due = self.computed >= latest + SNAPSHOT_INTERVAL
            can_wait = any(position < self.computed + PAGE_TOKENS for position in ahead)
            if self.computed in self.branch_points or (is_due and not can_wait):
                self.snapshot()
            stop = min([stop, *ahead])
        return indivisible(self.tokens, stop).start

    def snapshot(self) -> None:
        snapshots = self.snapshots
        if self.computed > (snapshots[-1].length if snapshots else 0):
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
        return length in self.branch_points, (length - before) / (self.computed - length + SNAPSHOT_INTERVAL)
