"""A flat list of kernel calls over one arena, and its form for native code."""

import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import accumulate

import numpy as np

from ovenbird.backends.cpu.compiler import Compiler, Routine
from ovenbird.backends.cpu.kernels.arguments import Word, write_arguments
from ovenbird.backends.cpu.kernels.kernel import Kernel
from ovenbird.backends.cpu.threads import shared
from ovenbird.backends.cpu.threads.pool import POOL
from ovenbird.backends.cpu.threads.turns import NEVER_RAN
from ovenbird.backends.shared.buffers import Buffer, Storage
from ovenbird.base.host import reserve
from ovenbird.base.options import MAX_THREADS

_ALIGNMENT = 128


class Step:
    """A kernel and its arguments. A profile shows its time under `label`."""

    def __init__(self, label: str, kernel: Kernel, /, **arguments: object) -> None:
        self.label = label
        self.kernel = kernel
        self.arguments = write_arguments(type(kernel).run, arguments)


class Plan:
    """A list of steps with their code loaded and their addresses fixed. Every storage must have its memory by now."""

    def __init__(self, steps: Sequence[Step], compiler: Compiler, threads: int) -> None:
        self._steps = steps
        self._threads = threads

        def word(argument: Word) -> int:
            if isinstance(argument, Buffer):
                return argument.address
            return compiler.address(argument) if isinstance(argument, Routine) else argument

        self._arguments = np.array([word(each) for step in steps for each in step.arguments], np.int64)
        scratch_bytes = _aligned(max((step.kernel.scratch_bytes for step in steps), default=0))
        self._scratch = reserve(scratch_bytes * MAX_THREADS)  # a worker that is late from a wider plan may join in
        words = [0] * shared.PLAN_HEADER_WORDS
        words[shared.PLAN_STEPS] = len(steps)
        words[shared.PLAN_THREADS] = threads
        words[shared.PLAN_SCRATCH] = self._scratch.ctypes.data
        words[shared.PLAN_SCRATCH_BYTES] = scratch_bytes
        words[shared.PLAN_USED] = NEVER_RAN
        starts = accumulate((8 * len(step.arguments) for step in steps), initial=self._arguments.ctypes.data)
        for step, start in zip(steps, starts, strict=False):
            words += (compiler.address(step.kernel), start, 0)
        self._words = np.array(words, np.int64)
        self._address = self._words.ctypes.data

    def run(self, batch_address: int) -> None:
        POOL.run(self._address, batch_address, self._threads)

    def run_timed(self, batch_address: int, seconds: defaultdict[str, float]) -> None:
        """Run, and add each step's time to that of its label."""
        ticks = self._words[shared.PLAN_HEADER_WORDS + shared.STEP_TICKS :: shared.STEP_WORDS]
        ticks[:] = 0
        self._words[shared.PLAN_TIMED] = 1
        started = time.perf_counter()
        self.run(batch_address)
        tick = (time.perf_counter() - started) / max(ticks.sum(), 1)
        self._words[shared.PLAN_TIMED] = 0
        for step, count in zip(self._steps, ticks.tolist(), strict=True):
            seconds[step.label] += count * float(tick)


def allocate(steps: Sequence[Step], results: Iterable[Buffer]) -> None:
    """Give every storage that lacks memory a place in one arena. Those whose lives do not overlap may share it."""
    first_use: dict[Storage, int] = {}
    last_use: dict[Storage, int] = {}
    for index, arguments in enumerate([*(step.arguments for step in steps), results]):
        for argument in arguments:
            if isinstance(argument, Buffer) and argument.storage.memory is None:
                first_use.setdefault(argument.storage, index)
                last_use[argument.storage] = index

    offsets: dict[Storage, int] = {}
    alive: list[Storage] = []
    for storage, born in first_use.items():
        alive = sorted((other for other in alive if last_use[other] >= born), key=offsets.__getitem__)
        offset = 0
        for other in alive:
            if offset + storage.size <= offsets[other]:
                break
            offset = _aligned(offsets[other] + other.size)
        offsets[storage] = offset
        alive.append(storage)

    arena = reserve(max((offset + storage.size for storage, offset in offsets.items()), default=0), huge_pages=True)
    for storage, offset in offsets.items():
        storage.memory = arena[offset : offset + storage.size]


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT
