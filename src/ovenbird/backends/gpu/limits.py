"""A GPU's own limits, against which `ovenbird bench` sets its results."""

import time
from dataclasses import dataclass

from ovenbird.backends.cache import CacheLayout
from ovenbird.backends.cpu.buffers import ITEM, Buffer, dense_strides, fixed_lengths
from ovenbird.backends.cpu.codegen.values import F32
from ovenbird.backends.gpu.batch_words import BatchWords
from ovenbird.backends.gpu.device import Device, find_adapter, handle_of, open_device
from ovenbird.backends.gpu.kernels.indexing import EachOutput
from ovenbird.backends.gpu.kernels.kernel import Kernel, compile_kernel
from ovenbird.backends.gpu.wgsl.arrays import Array, Indices
from ovenbird.backends.gpu.wgsl.control import Variable, loop
from ovenbird.backends.gpu.wgsl.maths import dot
from ovenbird.backends.gpu.wgsl.values import as_value, vector
from ovenbird.backends.program import Limits
from ovenbird.base.options import Options

_MAX_BYTES = 512 << 20  # more than a GPU's caches
_THREADS = 1 << 17
_CHAINS = 4
_LINKS = 256
_LEAST_SECONDS = 0.05  # against which the wait for a submission is small
_ROUNDS = 3


@dataclass(frozen=True)
class _Read(EachOutput):
    """Sums `x` [rows, threads, 4] over its rows, so that neighbouring threads read neighbouring vectors."""

    x: Buffer

    def compute(self, batch: BatchWords, index: Indices) -> None:
        total = Variable(vector([0.0] * 4))
        with loop(0, fixed_lengths(self.x.shape)[0]) as row:
            total.value += Array(self.x, F32, 4)[row, *index, 0]
        Array(self.out)[index] = dot(total.value, total.value)


@dataclass(frozen=True)
class _Multiply(EachOutput):
    """Independent chains of multiplications and additions, in registers."""

    def compute(self, batch: BatchWords, index: Indices) -> None:
        seed = as_value(index[0]).to(F32) / _THREADS
        chains = [Variable(seed * vector([0.1, 0.2, 0.3, 0.4]) / (1 + chain)) for chain in range(_CHAINS)]
        with loop(0, _LINKS // 8):
            for chain in chains * 8:
                chain.value = chain.value * chain.value - 0.5
        Array(self.out)[index] = sum(dot(chain.value, chain.value) for chain in chains)


def measure_device(options: Options) -> tuple[float, float]:
    """The best of several rounds: bytes read per second, and float32 multiplies and adds per second."""
    device = open_device(find_adapter(options.device), subgroups=False)
    with device.errors():
        out = Buffer(device.resident(ITEM * _THREADS), (_THREADS,), (1,))
        shape = (min(_MAX_BYTES, device.binding_bytes) // (4 * ITEM * _THREADS), _THREADS, 4)
        x = Buffer(device.resident(shape[0] * 4 * ITEM * _THREADS), shape, dense_strides(shape))
        bandwidth = x.storage.size / _seconds(device, _Read(out, x))
        return bandwidth, _THREADS * _CHAINS * _LINKS * 4 * 2 / _seconds(device, _Multiply(out))


def _seconds(device: Device, kernel: Kernel) -> float:
    """Those of one dispatch."""
    batch = BatchWords.allocate(device, CacheLayout((), ()), Limits(1, 1, 1))
    pipeline, storages = compile_kernel(device, kernel, batch)
    buffers = [handle_of(storage) for storage in storages]
    bindings = device.bind(pipeline, buffers)

    def timed(dispatches: int) -> float:
        started = time.perf_counter()
        commands = device.commands()
        computing = commands.begin_compute_pass()
        computing.set_pipeline(pipeline.handle)
        computing.set_bind_group(0, bindings)
        for _ in range(dispatches):
            computing.dispatch_workgroups(_THREADS // kernel.threads)
        computing.end()
        device.submit(commands)
        device.wait(buffers[-1])
        return time.perf_counter() - started

    timed(1)  # the driver may compile on first use
    dispatches = 1
    while timed(dispatches) < _LEAST_SECONDS:
        dispatches *= 2
    return min(timed(dispatches) for _ in range(_ROUNDS)) / dispatches
