"""A lowered graph with its memory, and the running of its steps."""

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field, replace

import numpy as np

from ovenbird.backends.gpu.batch_words import BatchWords, Sizes
from ovenbird.backends.gpu.device import Device, Dispatch, Region, Resident, Submission, Write
from ovenbird.backends.gpu.kernels.kernel import Kernel, compile_kernel, storages_of
from ovenbird.backends.gpu.lowering import lower
from ovenbird.backends.gpu.lowering.context import LookUp, Lowering, Step
from ovenbird.backends.gpu.lowering.merging import merge_steps
from ovenbird.backends.gpu.process import Handle
from ovenbird.backends.shared.buffers import ITEM, Extent, Storage, extent_of, fixed_lengths
from ovenbird.graph.node import DType

# Windows resets a GPU that is busy for two seconds. A slow one does this many multiplications in half a second.
_MAX_WORK = 5 * 10**10
_MAX_SCHEDULES = 64


@dataclass
class _Stage:
    """One submission of a run: rows for the host to look up, and then dispatches. `work` is their multiplications."""

    label: str
    look_ups: list[LookUp] = field(default_factory=list)
    dispatches: list[Dispatch] = field(default_factory=list)
    work: int = 0
    sequence: Handle | None = None


class Plan:
    """The steps that compute some of a graph's outputs. `scratch` has the buffers that a program's plans share."""

    def __init__(
        self, device: Device, lowering: Lowering, keys: Sequence[str], batch: BatchWords, scratch: list[Handle]
    ) -> None:
        results = lower(lowering)
        self.output_rows = lowering.output_rows
        self.is_set_up = False
        self._device = device
        self._batch = batch
        self._setup = lowering.setup
        self._steps = merge_steps(lowering.steps)
        self._outputs = {key: (results[key], lowering.graph.outputs[key].dtype) for key in keys}
        buffers = [buffer for buffer, _ in self._outputs.values()]
        self._handles = _share_memory(device, [*(step.action for step in self._steps), tuple(buffers)], scratch)
        for storage in storages_of((*(step.action for step in self._setup + self._steps), *buffers)):
            self._handle(storage)
        self._bound: dict[int, tuple[Handle, list[Storage]]] = {}  # by the `id` of a kernel
        self._schedules: dict[Sizes, list[_Stage]] = {}

    def forget_bindings(self, replaced: Set[Storage]) -> None:
        """Those to storages that are about to get new buffers."""
        self._bound = {key: entry for key, entry in self._bound.items() if replaced.isdisjoint(entry[1])}
        self._schedules.clear()

    def run(self, sizes: Sizes, writes: list[Write], seconds: defaultdict[str, float] | None) -> dict[str, np.ndarray]:
        """`writes` come first. With `seconds`, each step is waited for, and its time is added to that of its label."""
        *earlier, last = self._stages(sizes, timed=seconds is not None)
        for stage in earlier:
            started = time.perf_counter()
            submission = self._submission(stage, sizes, writes)
            writes = []
            if seconds is None:
                self._device.start(submission)
            else:
                self._device.run(submission)
                seconds[stage.label] += time.perf_counter() - started
        outputs = self._read_outputs(self._submission(last, sizes, writes), sizes)
        self.is_set_up = True
        return outputs

    def _stages(self, sizes: Sizes, *, timed: bool) -> list[_Stage]:
        steps = self._steps if self.is_set_up else self._setup + self._steps
        if timed:
            active = [step for step in steps if isinstance(step.action, LookUp) or step.action.workgroups(sizes)]
            return [*(stage for step in active for stage in self._schedule([step], sizes)), _Stage("")]
        if not self.is_set_up:
            return self._schedule(steps, sizes)
        if sizes not in self._schedules:
            if len(self._schedules) == _MAX_SCHEDULES:
                self._schedules.clear()
            self._schedules[sizes] = self._schedule(steps, sizes)
        return self._schedules[sizes]

    def _schedule(self, steps: Sequence[Step], sizes: Sizes) -> list[_Stage]:
        """There is just one stage, unless there is much work or the host needs ids that the device computes."""
        stages = [_Stage(steps[0].label if steps else "")]
        for label, action in steps:
            if isinstance(action, LookUp):
                if action.ids.storage.memory is None and stages[-1].dispatches:
                    stages.append(_Stage(label))
                stages[-1].look_ups.append(action)
            elif workgroups := action.workgroups(sizes):
                work = action.work(sizes)
                if stages[-1].dispatches and stages[-1].work + work > _MAX_WORK:
                    stages.append(_Stage(label))
                stages[-1].dispatches.append(Dispatch(self._bind(action), workgroups))
                stages[-1].work += work
        for stage in stages:
            stage.sequence = self._device.sequence(stage.dispatches)
        return stages

    def _bind(self, kernel: Kernel) -> Handle:
        """A kernel is compiled when a batch first needs it."""
        if id(kernel) not in self._bound:
            pipeline, storages = compile_kernel(self._device, kernel, self._batch)
            self._bound[id(kernel)] = self._device.bind(pipeline, list(map(self._handle, storages))), storages
        return self._bound[id(kernel)][0]

    def _handle(self, storage: Storage) -> Handle:
        if isinstance(storage, Resident):
            storage.handle = storage.handle or self._device.allocate(storage.size)
            return storage.handle
        if storage not in self._handles:
            assert storage.memory is not None
            constant = self._device.allocate(storage.size)
            self._device.write(storage.memory, constant)
            self._handles[storage] = constant
        return self._handles[storage]

    def _submission(self, stage: _Stage, sizes: Sizes, writes: list[Write]) -> Submission:
        submission = Submission(list(writes), stage.sequence)
        for look_up in stage.look_ups:
            ids = look_up.ids
            if ids.storage.memory is None:  # an earlier stage has computed them
                computed = self._device.run(Submission(reads=[Region(self._handle(ids.storage), 0, ids.storage.size)]))
                ids = replace(ids, storage=Storage(len(computed), computed))
            chosen = ids.array(DType.I32, sizes.length(Extent(extent_of(ids.shape).axis)))
            if chosen.size:
                submission.writes.append(Write(look_up.read(chosen), self._handle(look_up.out.storage)))
        return submission

    def _read_outputs(self, submission: Submission, sizes: Sizes) -> dict[str, np.ndarray]:
        """Only the rows that this batch has are read."""
        submission.reads = [
            Region(self._handle(buffer.storage), ITEM * buffer.offset, ITEM * sizes.length(extent_of(buffer.shape)))
            for buffer, _ in self._outputs.values()
        ]
        content = self._device.run(submission)
        outputs = {}
        for (key, (buffer, dtype)), region in zip(self._outputs.items(), submission.reads, strict=True):
            outputs[key] = content[: region.size].view(dtype).reshape(-1, *fixed_lengths(buffer.shape[1:]))
            content = content[region.size :]
        return outputs


def _share_memory(device: Device, actions: Sequence[object], scratch: list[Handle]) -> dict[Storage, Handle]:
    """A buffer for each storage that lacks memory. Those whose lives do not overlap may get the same one.

    They cannot be parts of one arena, as a dispatch may not both read and write one buffer.
    """
    lives: dict[Storage, range] = {}
    for index, action in enumerate(actions):
        for storage in storages_of(action):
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
