"""One step of the engine: schedule, batch, run, deliver. It knows nothing of threads."""

import operator
import time
from collections.abc import Callable
from typing import Any

from ovenbird.backends.batch import Batch
from ovenbird.backends.program import Arrays
from ovenbird.runtime.scheduler import Scheduler, Work

Forward = Callable[[Batch, Work], Arrays]


def step(scheduler: Scheduler, forward: Forward, compute: Callable[..., Any] = operator.call) -> Work:
    """Advance the jobs by one pass through the model, and return what ran. Slow calls go through `compute`."""
    for job in scheduler.speculating():
        try:
            job.sequence.append_draft(compute(job.draft))
        except Exception as error:
            scheduler.finish(job, error)

    work: Work = []
    try:
        if not (work := scheduler.schedule()):
            return work
        started = time.perf_counter()
        results = compute(forward, Batch([span for _, span in work]), work)
        seconds = time.perf_counter() - started
    except BaseException as error:
        for job in [job for job, _ in work] or scheduler.admitted():
            job.sequence.truncate(0)  # its pages may be half written
            scheduler.finish(job, error)
        if not isinstance(error, Exception):
            raise
        return work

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
