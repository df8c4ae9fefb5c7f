"""Timing a kernel on the user's GPU."""

import time

from ovenbird.backends.cache import CacheLayout
from ovenbird.backends.gpu.batch_words import BatchWords, Sizes
from ovenbird.backends.gpu.device import Device, Dispatch, Submission, handle_of
from ovenbird.backends.gpu.kernels.kernel import Kernel, compile_kernel
from ovenbird.backends.program import Limits

_LEAST_SECONDS = 0.02  # against which the wait for a submission is small
_ROUNDS = 3


def seconds_of(device: Device, kernel: Kernel) -> float:
    """The best time for one dispatch of a kernel whose buffers are resident, and of fixed size."""
    batch = BatchWords.allocate(device, CacheLayout((), ()), Limits(1, 1, 1))
    pipeline, storages = compile_kernel(device, kernel, batch)
    bound = device.bind(pipeline, list(map(handle_of, storages)))
    dispatch = Dispatch(bound, kernel.workgroups(Sizes(0, 0, 0, 0, 1)))

    def timed(count: int) -> float:
        dispatches = device.sequence([dispatch] * count)
        started = time.perf_counter()
        device.run(Submission(dispatches=dispatches))
        return time.perf_counter() - started

    timed(1)  # the driver may compile on first use
    count = 1
    while timed(count) < _LEAST_SECONDS:
        count *= 2
    return min(timed(count) for _ in range(_ROUNDS)) / count
