"""Continuous batching with chunked prefill: which tokens of which jobs make up the next step.

A step costs about the same for one token as for several, since either way all the weights are read. So every step
serves every job that it can, and jobs join and leave between steps. A prompt is cut into chunks that ride along:

    step 1   [a][b][c c c c c c]      a and b are decoding, and c is a prompt
    step 2   [a][b][d d][c c c c]     the shorter prompt d goes first,
    step 3   [a][d][c c c c c c]      but on every other step the oldest does, so none starves

Jobs are admitted in order of arrival while their pages fit. The rest are preempted: they wait, may lose their pages,
and compute them again later.
"""

from collections.abc import Iterable
from typing import Protocol

from ovenbird.backends.batch import Span
from ovenbird.backends.cache import PAGE_TOKENS
from ovenbird.backends.program import Limits
from ovenbird.base.tokens import common_prefix
from ovenbird.runtime.costs import StepCosts
from ovenbird.runtime.job import Errand, Job
from ovenbird.runtime.pages import PagePool
from ovenbird.runtime.prefix_cache import PrefixCache

Work = list[tuple[Job, Span]]

PREFILL_BESIDE_DECODE = 128  # tokens a step: the longest that a prompt keeps a stream waiting
TURN_TOKENS = 64  # how long jobs keep their place when the program cannot take them all at once
MAX_TAKING_TURNS = 64


class PrefixStore(Protocol):
    """A slower and larger tier below the prefix cache. It is called between steps, and returns errands for the rest."""

    def fetch(self, job: Job) -> Errand | None:
        """What brings the job's prefix into the prefix cache, unless that was tried already."""

    def next_stop(self, job: Job, stop: int) -> int:
        """Where a span that could run to `stop` must end, so that its state can be stored."""

    def keep(self, work: Work, seconds: float) -> Errand | None:
        """What stores the pages that a step has completed."""


class Scheduler:
    """Chooses the spans of each step.

    `limits` are the program's, tightened so that any one sequence fits in the pools. `max_outputs` bounds the rows of
    results that prompts may ask of one step, as a row of logits can take a megabyte.
    """

    def __init__(self, cache: PrefixCache, limits: Limits, max_outputs: int) -> None:
        self.cache = cache
        self.limits = _fitted(limits, cache.pools)
        self._max_outputs = max_outputs
        self.costs = StepCosts()
        self.store: PrefixStore | None = None
        self.jobs: list[Job] = []  # in order of arrival
        self._newcomers: set[Job] = set()  # not yet looked up in the prefix cache
        self._oldest_goes_first = False
        self._turn = 0
        self._turn_tokens = 0

    def add(self, job: Job) -> None:
        job.begin()
        self.jobs.append(job)
        self._newcomers.add(job)

    def finish(self, job: Job, error: BaseException | None = None) -> None:
        self.jobs.remove(job)
        self._newcomers.discard(job)
        job.error = error
        try:
            job.conclude()
        except Exception as failure:  # it belongs to the job's caller, not to whoever runs this step
            job.error = error or failure
        job.done = True
        if job.listener:
            job.listener()
            job.listener = None

    def admitted(self) -> list[Job]:
        """The earliest jobs that fit in the pools together. The first always does."""
        jobs = [job for job in self.jobs if not job.paused][: max(self.limits.sequences, MAX_TAKING_TURNS)]
        if len(jobs) <= 1:
            return jobs
        room = [pool.affordable for pool in self.cache.pools]
        for count, job in enumerate(jobs):
            for index, pool in enumerate(self.cache.pools):
                room[index] -= pool.group.pages_needed(len(job.sequence.tokens), self.limits.tokens)
            if min(room, default=0) < 0:
                return jobs[: max(1, count)]
        return jobs

    def schedule(self) -> Work:
        """The next step's spans, with their pages ready to be written."""
        admitted = self.admitted()
        running = {job.sequence for job in admitted}
        jobs = self._whose_turn([job for job in admitted if not job.errand and job.is_ready()])
        room = self.limits.tokens
        budget = room
        if len(jobs) > 1 and any(job.decoding for job in jobs):
            budget = min(room, len(jobs) + PREFILL_BESIDE_DECODE)

        jobs = self._next_in_line(jobs)
        if any(job.errand for job in jobs):  # most look-ups on disk end within a moment, in time for this step
            return []

        work: Work = []
        outputs_left = self._max_outputs
        for job in jobs:
            sequence = job.sequence
            start = sequence.computed
            stop = self._stop(job, min(room, max(budget, job.least_span)), outputs_left, work) if budget > 0 else start
            if stop == start:
                continue
            job.errand = job.prepare(range(start, stop))
            if not job.errand and self.cache.allocate(sequence, stop, start, running):
                outputs = max(0, stop - max(start, job.first_output))
                work.append((job, Span(sequence.tokens[start:stop], start, sequence.pages.tables, outputs)))
                outputs_left -= outputs
                room -= stop - start
                budget -= stop - start
                self._turn_tokens += stop - start
        return work

    def _next_in_line(self, jobs: list[Job]) -> list[Job]:
        """Enough jobs to fill a step, each with the longest prefix that it can share.

        Sharing must come before any page is made writable. It is not tried for all at every step, since with many
        prompts that would take longer than the step.
        """
        for job in jobs if self._newcomers else ():
            if job in self._newcomers:  # a long prompt may turn out to be a short one
                self._find_prefix(job)
        chosen = []
        room = self.limits.tokens
        for job in self._by_priority(jobs) if len(jobs) > 1 else jobs:
            if room <= 0:
                break
            self._find_prefix(job)
            chosen.append(job)
            room -= job.sequence.pending if job.chunkable else 0
        return chosen

    def _find_prefix(self, job: Job) -> None:
        self._newcomers.discard(job)
        self.cache.classify(job.sequence)
        if job.chunkable and job.sequence.computed < job.first_output:
            self.cache.reuse_prefix(job.sequence, job.first_output)
        if self.store and not job.errand:
            job.errand = self.store.fetch(job)

    def _stop(self, job: Job, budget: int, outputs_left: int, work: Work) -> int:
        """The end of the job's span in this step, which is its start if it has to sit the step out."""
        sequence = job.sequence
        start = sequence.computed
        if not job.chunkable:
            return len(sequence.tokens) if sequence.pending <= budget else start
        if _can_share_soon(job, work):
            return start
        stop = start + min(sequence.pending, budget)
        if not job.decoding:
            stop = min(stop, max(start, job.first_output) + max(outputs_left, job.least_span))
        if self.cache.short_length and not sequence.namespace.is_long:
            stop = min(stop, self.cache.short_length)  # a draft does not make a text long
        return sequence.next_stop(self.store.next_stop(job, stop) if self.store else stop)

    def _by_priority(self, jobs: list[Job]) -> list[Job]:
        """Decoding first, then prompts from the shortest up, but on every other step the oldest prompt leads them."""
        decoding = [job for job in jobs if job.decoding]
        prompts = [job for job in jobs if not job.decoding]
        self._oldest_goes_first = not self._oldest_goes_first
        if not (prompts and self._oldest_goes_first):
            return decoding + _shortest_first(prompts)
        oldest, *others = prompts
        if oldest.least_span > self.limits.tokens - len(decoding):  # or it might never fit
            return [oldest, *decoding, *_shortest_first(others)]
        return [*decoding, oldest, *_shortest_first(others)]

    def _whose_turn(self, jobs: list[Job]) -> list[Job]:
        """Round robin, for a program that holds fewer sequences than there are jobs."""
        if len(jobs) <= self.limits.sequences:
            return jobs
        if self._turn_tokens >= TURN_TOKENS:
            self._turn += 1
            self._turn_tokens = 0
        self._turn %= len(jobs)
        return (jobs[self._turn :] + jobs[: self._turn])[: self.limits.sequences]


def _shortest_first(jobs: list[Job]) -> list[Job]:
    return sorted(jobs, key=lambda job: job.sequence.pending)


def _can_share_soon(job: Job, work: Work) -> bool:
    """Whether this step already computes the job's next page of tokens for another, to be shared afterwards."""
    sequence = job.sequence
    goal = sequence.computed + PAGE_TOKENS
    return goal <= job.first_output and any(
        span.start < goal <= span.stop
        and other.sequence.namespace == sequence.namespace
        and common_prefix(other.sequence.tokens, sequence.tokens) >= goal
        for other, span in work
    )


def _fitted(limits: Limits, pools: Iterable[PagePool]) -> Limits:
    chunk = limits.tokens
    context = limits.context
    for pool in pools:
        if pool.group.pages_needed(context, chunk) > pool.size:
            beside_window = (pool.size - 1) * PAGE_TOKENS - (pool.group.window or context)
            if beside_window > 0:
                chunk = beside_window
            else:
                context = pool.size * PAGE_TOKENS
    return Limits(chunk, limits.sequences, context)
