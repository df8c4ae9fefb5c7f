"""A GPU's own limits, against which `ovenbird bench` sets its results."""

from dataclasses import dataclass

from ovenbird.backends.gpu.adapters import find_adapter
from ovenbird.backends.gpu.batch_words import BatchWords
from ovenbird.backends.gpu.device import open_device
from ovenbird.backends.gpu.kernels.indexing import EachOutput
from ovenbird.backends.gpu.timing import seconds_of
from ovenbird.backends.gpu.wgsl.arrays import Array, Indices
from ovenbird.backends.gpu.wgsl.control import Variable, loop
from ovenbird.backends.gpu.wgsl.maths import dot
from ovenbird.backends.gpu.wgsl.values import as_value, vector
from ovenbird.backends.shared.buffers import ITEM, Buffer, dense_strides, fixed_lengths
from ovenbird.backends.shared.language import F32
from ovenbird.base.options import Options

_MAX_BYTES = 512 << 20  # more than a GPU's caches
_THREADS = 1 << 17
_CHAINS = 4
_LINKS = 256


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
    device = open_device(find_adapter(options.device))
    out = Buffer(device.resident(ITEM * _THREADS), (_THREADS,), (1,))
    shape = (min(_MAX_BYTES, device.binding_bytes) // (4 * ITEM * _THREADS), _THREADS, 4)
    x = Buffer(device.resident(shape[0] * 4 * ITEM * _THREADS), shape, dense_strides(shape))
    bandwidth = x.storage.size / seconds_of(device, _Read(out, x))
    return bandwidth, _THREADS * _CHAINS * _LINKS * 4 * 2 / seconds_of(device, _Multiply(out))
