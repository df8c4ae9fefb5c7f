"""Which tokens of which jobs make up the next step."""

from ovenbird.backends.batch import Span
from ovenbird.backends.cache import PAGE_TOKENS
from ovenbird.runtime.job import Job
from ovenbird.runtime.prefix_cache import Store
from ovenbird.runtime.sequence import common_prefix

Work = list[tuple[Job, Span]]

SHORT_SPAN = 16  # a job with no more than this to compute is decoding, or about to
PREFILL_BESIDE_DECODE = 128  # tokens a step: the longest that a prompt keeps a stream waiting
TURN_TOKENS = 64  # how long jobs keep their place when the program cannot take them all at once
MAX_TAKING_TURNS = 64


class Scheduler:
    def __init__(self, store: Store) -> None:
        self.jobs: list[Job] = []  # in order of arrival
        self._store = store
        self._turn = 0
        self._turn_tokens = 0

    def admitted(self) -> list[Job]:
        """The earliest jobs that fit in the pools together. The others wait, and may lose their pages meanwhile."""
        if len(self.jobs) == 1:
            return self.jobs
        limits, pools = self._store.limits, self._store.pools
        room = [pool.size for pool in pools]
        for count, job in enumerate(self.jobs):
            for index, pool in enumerate(pools):
                room[index] -= pool.group.pages_needed(len(job.sequence.tokens), limits.tokens)
            if min(room, default=0) < 0 or count == max(limits.sequences, MAX_TAKING_TURNS):
                return self.jobs[:count]
        return self.jobs

    def plan(self) -> Work:
        """The next step's spans, with their pages ready to be written."""
        store, admitted = self._store, self.admitted()
        jobs = self._whose_turn(admitted) if len(admitted) > store.limits.sequences else admitted
        for job in jobs:  # before any page is made writable, since this shares them
            if job.divisible and job.sequence.pages.length < job.wanted:
                store.reuse_prefix(job.sequence, job.wanted)

        budget = store.limits.tokens
        if len(jobs) > 1:
            jobs = sorted(jobs, key=_pending)
            if _pending(jobs[0]) <= SHORT_SPAN and jobs[0].divisible:
                budget = min(budget, len(jobs) + PREFILL_BESIDE_DECODE)
        running = {job.sequence for job in admitted}
        work: Work = []
        for job in jobs:
            sequence = job.sequence
            start, end = sequence.pages.length, len(sequence.tokens)
            stop = min(end, start + budget)
            if stop == start or (_can_borrow_soon(job, work) if job.divisible else stop < end):
                continue
            if sequence.forgets and job.divisible:
                stop = sequence.next_stop(stop)
            store.touch(sequence)
            if store.prepare(sequence, stop, start, running):
                outputs = max(0, stop - max(start, job.wanted))
                work.append((job, Span(sequence.tokens[start:stop], start, sequence.pages.tables, outputs)))
                budget -= stop - start
                self._turn_tokens += stop - start
        return work

    def _whose_turn(self, jobs: list[Job]) -> list[Job]:
        if self._turn_tokens >= TURN_TOKENS:
            self._turn, self._turn_tokens = self._turn + 1, 0
        self._turn %= len(jobs)
        return (jobs[self._turn :] + jobs[: self._turn])[: self._store.limits.sequences]


def _pending(job: Job) -> int:
    return len(job.sequence.tokens) - job.sequence.pages.length


def _can_borrow_soon(job: Job, work: Work) -> bool:
    """Whether this step already computes the job's next page of tokens for another, to be shared afterwards."""
    sequence = job.sequence
    goal = sequence.pages.length + PAGE_TOKENS
    return goal <= job.wanted and any(
        span.start < goal <= span.stop
        and other.sequence.adaptation == sequence.adaptation
        and common_prefix(other.sequence.tokens, sequence.tokens) >= goal
        for other, span in work
    )
