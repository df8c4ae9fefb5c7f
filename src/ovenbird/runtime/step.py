"""One step of the engine: schedule, batch, run, deliver. It knows nothing of threads."""

import operator
import time
from collections.abc import Callable
from typing import Any

from ovenbird.backends.batch import Batch
from ovenbird.backends.program import Arrays
from ovenbird.runtime.scheduler import Scheduler, Work

Forward = Callable[[Batch, Work], Arrays]

MAX_DRAFT = 15
MAX_SPECULATING = 4  # a larger batch is bound by arithmetic, which wrong drafts would only add to
_MAX_DRAFTED_STATES = 7  # each takes the memory of a whole recurrent state


def step(scheduler: Scheduler, forward: Forward, compute: Callable[..., Any] = operator.call) -> Work:
    """Advance the jobs by one pass through the model, and return what ran. Slow calls go through `compute`."""
    _add_drafts(scheduler, compute)

    work: Work = []
    try:
        if not (work := scheduler.schedule()):
            return work
        batch = Batch([span for _, span in work])
        started = time.perf_counter()
        results = compute(forward, batch, work)
        seconds = time.perf_counter() - started
    except BaseException as error:
        for job in [job for job, _ in work] or scheduler.admitted():
            job.sequence.truncate(0)  # its pages may be half written
            scheduler.finish(job, error)
        if not isinstance(error, Exception):
            raise
        return work

    scheduler.costs.observe(len(batch.tokens), seconds, decoding=all(job.decoding for job, _ in work))
    row = 0
    for job, span in work:
        job.sequence.advance(span.stop)
        rows = {name: results[name][row : row + span.outputs] for name in job.outputs}
        row += span.outputs
        try:
            if job.cancelled or job.receive(span, rows, seconds):
                scheduler.finish(job)
        except Exception as error:
            scheduler.finish(job, error)
    return work


def _add_drafts(scheduler: Scheduler, compute: Callable[..., Any]) -> None:
    """Let each job that is about to decode add a draft, no longer than the step and the pools have room for."""
    if len(scheduler.jobs) > MAX_SPECULATING or not any(job.speculates for job in scheduler.jobs):
        return
    jobs = scheduler.admitted()
    if not (drafting := [job for job in jobs if job.speculates and job.sequence.pending == 1 and not job.errand]):
        return
    together = min(len(jobs), scheduler.limits.sequences)
    most = min(MAX_DRAFT, scheduler.limits.tokens // together - 1)
    for pool in scheduler.cache.pools:
        if pool.group.rolls_back:  # half of the spare states stay for snapshots
            most = min(most, _MAX_DRAFTED_STATES, (pool.affordable - len(jobs)) // (2 * len(drafting)))
    if most < 1 or not (costs := scheduler.costs.shares(together, most)):
        return
    running = {job.sequence for job in jobs}
    for job in drafting:
        sequence = job.sequence
        start = sequence.computed
        stop = min(start + most, scheduler.limits.context)
        if job.drafts_in_cache and not scheduler.cache.allocate(sequence, stop, start, running):
            continue
        try:
            sequence.append_draft(compute(job.draft, costs))
        except Exception as error:
            scheduler.finish(job, error)
