"""A lowered graph with its memory, and the running of its steps."""

import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from ovenbird.backends.gpu.batch_words import BatchWords, Sizes
from ovenbird.backends.gpu.device import Device, Dispatch, Handle, Resident, grid_of
from ovenbird.backends.gpu.kernels.kernel import Kernel, compile_kernel, signature
from ovenbird.backends.gpu.lowering import lower
from ovenbird.backends.gpu.lowering.context import LookUp, Lowering, Step
from ovenbird.backends.shared.buffers import ITEM, Buffer, Extent, Storage, extent_of, fixed_lengths
from ovenbird.graph.node import DType

# Windows resets a GPU that is busy for two seconds. A slow one does this many multiplications in half a second.
_MAX_WORK = 5 * 10**10
_MAX_SCHEDULES = 64


Schedule = list[tuple[str, Dispatch | LookUp]]


class Plan:
    """The steps that compute some of a graph's outputs. `scratch` has the buffers that a program's plans share.

    Commands cannot be replayed in WebGPU, so each run records them anew, from a schedule that is kept for its sizes.
    """

    def __init__(
        self, device: Device, lowering: Lowering, keys: Sequence[str], batch: BatchWords, scratch: list[Handle]
    ) -> None:
        results = lower(lowering)
        self.output_rows = lowering.output_rows
        self.is_set_up = False
        self._device = device
        self._batch = batch
        self._setup = lowering.setup
        self._steps = lowering.steps
        self._outputs = {key: (results[key], lowering.graph.outputs[key].dtype) for key in keys}
        buffers = [buffer for buffer, _ in self._outputs.values()]
        self._handles = _share_memory(device, [*(step.action for step in self._steps), tuple(buffers)], scratch)
        for storage in _storages((*(step.action for step in self._setup + self._steps), *buffers)):
            self._handle(storage)
        self._readable_bytes = ITEM * (1 + sum(lowering.capacity(extent_of(buffer.shape)) for buffer in buffers))
        self._readable = device.allocate_readable(self._readable_bytes)
        self._bound: dict[int, tuple[Handle, Handle]] = {}
        self._schedules: dict[Sizes, Schedule] = {}

    def forget_bindings(self) -> None:
        self._bound.clear()
        self._schedules.clear()

    def run(self, sizes: Sizes, seconds: defaultdict[str, float] | None) -> dict[str, np.ndarray]:
        """With `seconds`, each dispatch is waited for, and its time is added to that of its label."""
        if sizes not in self._schedules:
            if len(self._schedules) == _MAX_SCHEDULES:
                self._schedules.clear()
            self._schedules[sizes] = self._schedule(self._steps, sizes)
        schedule = self._schedules[sizes]
        if not self.is_set_up:
            schedule = self._schedule(self._setup, sizes) + schedule
        if seconds is not None:
            self._run_timed(schedule, sizes, seconds)
            schedule = []
        outputs = self._read_outputs(self._record(schedule, sizes), sizes)
        self.is_set_up = True
        return outputs

    def _schedule(self, steps: Sequence[Step], sizes: Sizes) -> Schedule:
        schedule: Schedule = []
        for label, action in steps:
            if isinstance(action, LookUp):
                schedule.append((label, action))
            elif count := action.workgroups(sizes):
                schedule.append((label, Dispatch(*self._bind(action), grid_of(count), action.work(sizes))))
        return schedule

    def _bind(self, kernel: Kernel) -> tuple[Handle, Handle]:
        """A kernel is compiled when a batch first needs it."""
        if id(kernel) not in self._bound:
            pipeline, storages = compile_kernel(self._device, kernel, self._batch)
            self._bound[id(kernel)] = pipeline.handle, self._device.bind(pipeline, list(map(self._handle, storages)))
        return self._bound[id(kernel)]

    def _handle(self, storage: Storage) -> Handle:
        if isinstance(storage, Resident):
            storage.handle = storage.handle or self._device.allocate(storage.size)
            return storage.handle
        if storage not in self._handles:
            assert storage.memory is not None
            self._handles[storage] = self._device.allocate(storage.size)
            self._device.write(self._handles[storage], storage.memory)
        return self._handles[storage]

    def _record(self, schedule: Schedule, sizes: Sizes) -> Handle:
        """The commands, not yet submitted. Earlier ones are, if there is much work or the host needs their results."""
        pending: list[Dispatch] = []
        work = 0
        for _, action in schedule:
            if isinstance(action, LookUp):
                must_submit = action.ids.storage.memory is None
            else:
                must_submit = work + action.work > _MAX_WORK
            if must_submit and pending:
                self._device.submit(self._device.commands(pending))
                pending = []
                work = 0
            if isinstance(action, LookUp):
                self._look_up(action, sizes)
            else:
                pending.append(action)
                work += action.work
        return self._device.commands(pending)

    def _run_timed(self, schedule: Schedule, sizes: Sizes, seconds: defaultdict[str, float]) -> None:
        for entry in schedule:
            started = time.perf_counter()
            self._finish(self._record([entry], sizes), [])
            seconds[entry[0]] += time.perf_counter() - started

    def _look_up(self, step: LookUp, sizes: Sizes) -> None:
        ids = step.ids
        if ids.storage.memory is None:  # the device has computed them
            memory = self._device.download([(self._handle(ids.storage), 0, ids.storage.size)])
            ids = Buffer(Storage(len(memory), memory), ids.shape, ids.strides, ids.offset)
        chosen = ids.array(DType.I32, sizes.length(Extent(extent_of(ids.shape).axis)))
        if chosen.size:
            rows = step.table.take(chosen.clip(0, step.table.shape[0] - 1)).to_array()
            self._device.write(self._handle(step.out.storage), rows)

    def _read_outputs(self, commands: Handle, sizes: Sizes) -> dict[str, np.ndarray]:
        """Only the rows that this batch has are read."""
        parts = [
            (self._handle(buffer.storage), ITEM * buffer.offset, ITEM * sizes.length(extent_of(buffer.shape)))
            for buffer, _ in self._outputs.values()
        ]
        content = self._finish(commands, [part for part in parts if part[2]])
        outputs = {}
        for (key, (buffer, dtype)), (_, _, size) in zip(self._outputs.items(), parts, strict=True):
            outputs[key] = content[:size].view(dtype).reshape(-1, *fixed_lengths(buffer.shape[1:]))
            content = content[size:]
        return outputs

    def _finish(self, commands: Handle, parts: list[tuple[Handle, int, int]]) -> np.ndarray:
        # A wait that is interrupted leaves its buffer unusable, so it is kept only after one that is not.
        readable = self._readable or self._device.allocate_readable(self._readable_bytes)
        self._readable = None
        # A step with no results is waited for too, so that a failure is its own.
        content = self._device.finish(
            commands, parts or [(self._handle(self._batch.buffer.storage), 0, ITEM)], readable
        )
        self._readable = readable
        return content


def _storages(value: object) -> Iterable[Storage]:
    found: dict[Storage, int] = {}
    signature(value, found)
    return found


def _share_memory(device: Device, actions: Sequence[object], scratch: list[Handle]) -> dict[Storage, Handle]:
    """A buffer for each storage that lacks memory. Those whose lives do not overlap may get the same one.

    They cannot be parts of one arena, as a dispatch may not both read and write one buffer.
    """
    lives: dict[Storage, range] = {}
    for index, action in enumerate(actions):
        for storage in _storages(action):
            if not isinstance(storage, Resident) and storage.memory is None:
                lives[storage] = range(lives[storage].start if storage in lives else index, index + 1)
    handles = {}
    busy: Mapping[int, set[int]] = defaultdict(set)  # for each buffer, the steps at which it is in use
    for storage in sorted(lives, key=lambda storage: -storage.size):
        free = [n for n, each in enumerate(scratch) if each.size >= storage.size and busy[n].isdisjoint(lives[storage])]
        if not free:
            free.append(len(scratch))
            scratch.append(device.allocate(storage.size))
        smallest = min(free, key=lambda number: scratch[number].size)
        busy[smallest].update(lives[storage])
        handles[storage] = scratch[smallest]
    return handles
