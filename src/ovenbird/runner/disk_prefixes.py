"""The prefix cache's second tier: computed pages are written to disk behind the steps, for any later process.

Each page of 32 tokens has a secret, which is a hash of its tokens and of the secret before it. As in vLLM, such a
chain stands for a whole prefix, so common beginnings are stored once. A cache group has one entry for each page:

    tokens             0..31   32..63   64..95   96..127
    full attention     [ x ]   [ x ]    [ x ]    [ x ]      to resume at 128, it takes all of these,
    sliding window     [   ]   [   ]    [ x ]    [ x ]      the ones that are still seen,
    recurrent state                              [ x ]      and the state there, which only a few pages have
"""

import hashlib
import math
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

from ovenbird.backends.cache import NULL_PAGE, PAGE_TOKENS, Cache, Group
from ovenbird.backends.program import Arrays
from ovenbird.base.errors import ModelError
from ovenbird.base.tokens import Placeholder, indivisible
from ovenbird.runner.fingerprint import Fingerprint
from ovenbird.runner.prefix_files import PrefixFiles
from ovenbird.runner.transfer import Block, import_cache
from ovenbird.runtime.driver import Driver
from ovenbird.runtime.job import Errand, Job
from ovenbird.runtime.scheduler import Work

STATE_INTERVAL = 512  # tokens between the recurrent states that are stored of a prompt
READ_BYTES_PER_SECOND = 500e6  # a slow SSD
_MAX_BACKLOG_BYTES = 128 << 20


class _Entry(NamedTuple):
    group: int
    page: int


class _Chain:
    """One job's tokens, the secrets of their pages, and what is known to be on disk."""

    def __init__(self, job: Job, fingerprint: Fingerprint) -> None:
        sequence = job.sequence
        self.namespace = sequence.namespace
        self.tokens = sequence.tokens[: len(sequence.tokens) - sequence.drafted]
        self.stored: set[_Entry] = set()
        self.state_stops = set(sequence.branch_points) or {len(self.tokens) - 1}
        self.computed = 0  # after its latest step
        self.saved_pages = 0
        self._started = time.time_ns()
        self._fingerprint = fingerprint
        self._secrets: list[bytes] = []

    def secret(self, entry: _Entry) -> bytes:
        while len(self._secrets) <= entry.page:
            start = len(self._secrets) * PAGE_TOKENS
            spelled = [self._spelling(token) for token in self.tokens[start : start + PAGE_TOKENS]]
            before = self._secrets[-1] if self._secrets else _hash((self._fingerprint.of_text, self.namespace))
            self._secrets.append(_hash(spelled, before))
        return _hash(entry.group, self._secrets[entry.page])

    def last_use(self, entry: _Entry) -> int:
        """A later page counts as a little older, since it is of no use without the earlier ones."""
        return self._started - 1000 * entry.page

    def _spelling(self, token: int) -> object:
        return (self._fingerprint.of_media, token.span, token.index) if isinstance(token, Placeholder) else int(token)


class _InterruptedError(Exception):
    """An entry could not be read, or the job was cancelled."""


class DiskPrefixes:
    """The scheduler's `PrefixStore`. Every hash, read and write is an errand, so no step waits for the disk."""

    def __init__(self, files: PrefixFiles, driver: Driver, fingerprint: Fingerprint) -> None:
        self._files = files
        self._driver: Driver = weakref.proxy(driver)  # which owns this
        self._cache: Cache = driver.program.cache
        self._groups = self._cache.layout.groups
        self._fingerprint = fingerprint
        self._chains: weakref.WeakKeyDictionary[Job, _Chain] = weakref.WeakKeyDictionary()
        self._seconds_per_token = math.inf
        self._restoring = threading.Lock()
        self._backlog: deque[tuple[_Chain, _Entry, Arrays]] = deque()
        self._backlog_lock = threading.Lock()
        self._backlog_bytes = 0

    def fetch(self, job: Job) -> Errand | None:
        sequence = job.sequence
        chain = self._chains.get(job)
        has_its_cache = chain and chain.namespace == sequence.namespace and chain.computed <= sequence.computed
        if has_its_cache or sequence.imported or not job.persistent:
            return None
        self._chains[job] = chain = _Chain(job, self._fingerprint)
        computed = sequence.computed
        if len(chain.tokens) >= PAGE_TOKENS:
            return lambda: self._look_up(job, chain, computed)
        return None

    def next_stop(self, job: Job, stop: int) -> int:
        chain = self._chains.get(job)
        wanted = chain.state_stops if chain and len(chain.tokens) >= PAGE_TOKENS else ()
        return min([stop, *(position for position in wanted if position > job.sequence.computed)])

    def keep(self, work: Work, seconds: float) -> Errand | None:
        tokens = sum(len(span.tokens) for _, span in work)
        if tokens >= PAGE_TOKENS:
            self._seconds_per_token = seconds / tokens
        if self._backlog_bytes > _MAX_BACKLOG_BYTES:  # the disk is slow. What is still in memory later is kept then
            return None
        copies = [copy for job, _ in work if job in self._chains for copy in self._copy_new_pages(job)]
        with self._backlog_lock:
            is_writing = self._backlog_bytes > 0
            self._backlog += copies
            self._backlog_bytes += sum(self._groups[entry.group].page_bytes for _, entry, _ in copies)
        return self._write_backlog if copies and not is_writing else None

    def _look_up(self, job: Job, chain: _Chain, computed: int) -> None:
        if not self._files.is_empty():  # the fingerprint of a new model reads all of its weights
            for page in range(len(chain.tokens) // PAGE_TOKENS):
                for index, group in enumerate(self._groups):
                    if self._files.has(chain.secret(_Entry(index, page)), group.page_bytes):
                        chain.stored.add(_Entry(index, page))
            for entry in self._entries(0, self._furthest_stop(chain, 0, len(chain.tokens))):
                self._files.mark_used(chain.secret(entry), chain.last_use(entry))
        while not job.cancelled and self._furthest_stop(chain, computed, job.first_output) > computed:
            with suppress(_InterruptedError):
                self._restore(job, chain)
                break
        chain.state_stops = self._choose_state_stops(chain)

    def _restore(self, job: Job, chain: _Chain) -> None:
        """Read the job's prefix into a closed sequence, where the cache in memory will find it."""
        with self._restoring:  # so that of several prompts that start alike, only the first is read
            sequence = self._driver.new_sequence(chain.namespace, chain.tokens)
            try:
                self._driver.reuse_prefix(sequence, job.first_output)
                start = sequence.computed
                stop = self._furthest_stop(chain, start, job.first_output)
                blocks = (self._read(job, chain, entry) for entry in self._entries(start, stop))
                if stop > start and import_cache(self._driver, sequence, stop, blocks):
                    self._driver.unpin(sequence, keep=True)
            finally:
                self._driver.retire(sequence)

    def _read(self, job: Job, chain: _Chain, entry: _Entry) -> tuple[Block, Arrays]:
        group = self._groups[entry.group]
        content = None if job.cancelled else self._files.read(chain.secret(entry))
        if content is None or len(content) != group.page_bytes:
            chain.stored.discard(entry)
            raise _InterruptedError
        positions = range(entry.page * PAGE_TOKENS, (entry.page + 1) * PAGE_TOKENS)
        return Block(entry.group, positions), group.unpack(content, PAGE_TOKENS)

    def _furthest_stop(self, chain: _Chain, start: int, most: int) -> int:
        """The longest prefix, of up to `most` tokens, that a cache of `start` tokens can be extended to with profit."""
        most = min(most, self._stored_keys(chain, start))
        for stop in range(most - most % PAGE_TOKENS, start, -PAGE_TOKENS):
            forgetful = self._entries(start, stop, _forgets)
            if indivisible(chain.tokens, stop).start == stop and all(entry in chain.stored for entry in forgetful):
                size = sum(self._groups[entry.group].page_bytes for entry in self._entries(start, stop))
                return stop if self._is_worth_reading(size, stop - start) else start
        return start

    def _stored_keys(self, chain: _Chain, start: int) -> int:
        """How far from `start` the pages of full attention are stored without a gap."""
        entries = self._entries(start, len(chain.tokens), lambda group: not _forgets(group))
        return next((entry.page * PAGE_TOKENS for entry in entries if entry not in chain.stored), len(chain.tokens))

    def _entries(self, start: int, stop: int, among: Callable[[Group], bool] = lambda _: True) -> Iterator[_Entry]:
        """Those that take a cache from `start` to `stop`."""
        for index, group in enumerate(self._groups):
            first = max(start, stop - group.window + 1) if group.window else start
            if group.recurrent:
                first = max(start, stop - 1)
            if among(group):
                yield from (_Entry(index, page) for page in range(first // PAGE_TOKENS, stop // PAGE_TOKENS))

    def _choose_state_stops(self, chain: _Chain) -> set[int]:
        """At intervals, near the prompt's end, and where it parts from a stored one."""
        if not any(group.recurrent for group in self._groups):
            return set()
        length = len(chain.tokens)
        wanted = {*chain.state_stops, *range(0, length, STATE_INTERVAL), min(self._stored_keys(chain, 0), length - 1)}
        size = sum(group.page_bytes for group in self._groups if group.recurrent)
        chosen = [0]
        for stop in sorted({position - position % PAGE_TOKENS for position in wanted}):
            is_whole = indivisible(chain.tokens, stop).start == stop
            if is_whole and stop > chosen[-1] and self._is_worth_reading(size, stop - chosen[-1]):
                chosen.append(stop)
        return set(chosen[1:])

    def _is_worth_reading(self, size: int, tokens: int) -> bool:
        return size / READ_BYTES_PER_SECOND < tokens * self._seconds_per_token

    def _copy_new_pages(self, job: Job) -> Iterator[tuple[_Chain, _Entry, Arrays]]:
        sequence = job.sequence
        chain = self._chains[job]
        chain.computed = min(sequence.computed, len(sequence.tokens) - sequence.drafted)
        pages = range(chain.saved_pages, chain.computed // PAGE_TOKENS)
        if not pages or sequence.imported or chain.namespace != sequence.namespace:
            return
        chain.saved_pages = pages.stop
        chain.tokens += sequence.tokens[len(chain.tokens) : chain.computed]
        if not self._is_worth_reading(sum(g.page_bytes for g in self._groups if not g.recurrent), PAGE_TOKENS):
            return
        for page in pages:
            start = page * PAGE_TOKENS
            stop = start + PAGE_TOKENS
            for index, (group, table) in enumerate(zip(self._groups, sequence.pages.tables, strict=True)):
                if group.recurrent:
                    is_at_hand = stop == sequence.computed and stop in chain.state_stops
                else:
                    is_at_hand = table[page] != NULL_PAGE
                if is_at_hand and _Entry(index, page) not in chain.stored:
                    yield chain, _Entry(index, page), self._cache.read(index, table, start, stop)

    def _write_backlog(self) -> None:
        while True:
            chain, entry, arrays = self._backlog.popleft()
            group = self._groups[entry.group]
            with suppress(ModelError):  # the model's file has changed, which its next step reports
                self._files.write(chain.secret(entry), group.pack(arrays), chain.last_use(entry))
            with self._backlog_lock:
                self._backlog_bytes -= group.page_bytes
                if not self._backlog_bytes:
                    return


def _forgets(group: Group) -> bool:
    return group.recurrent or group.window is not None


def _hash(value: object, key: bytes = b"") -> bytes:
    return hashlib.blake2b(repr(value).encode(), key=key, digest_size=32).digest()
