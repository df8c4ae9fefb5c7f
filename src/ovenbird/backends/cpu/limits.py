"""The machine's own limits, against which `ovenbird bench` sets its results."""

import time
from dataclasses import dataclass
from functools import partial

from ovenbird.backends.batch import Batch
from ovenbird.backends.cpu.codegen.control import Variable, loop
from ovenbird.backends.cpu.codegen.values import Pointer, Value, constant
from ovenbird.backends.cpu.compiler import Compiler
from ovenbird.backends.cpu.isa.choice import candidates
from ovenbird.backends.cpu.kernels.arguments import ByteRows
from ovenbird.backends.cpu.kernels.batch_words import encode_batch
from ovenbird.backends.cpu.kernels.kernel import Call, Kernel
from ovenbird.backends.cpu.kernels.strips import LINE, PLANES
from ovenbird.backends.cpu.plan import Plan, Step
from ovenbird.backends.cpu.threads.pool import POOL
from ovenbird.backends.shared.language import I8, I32, isa
from ovenbird.base.disk_cache import DiskCache
from ovenbird.base.host import free_memory, reserve
from ovenbird.base.options import Options

_MAX_BYTES = 1 << 30  # far more than any processor's caches
_CHUNK_BYTES = 1 << 16
_TILES = 1000
_QUADS = 16
_ROUNDS = 7


@dataclass(frozen=True)
class _Read(Kernel):
    """Reads memory in as many streams as a matmul does."""

    scratch_bytes = LINE

    def run(self, call: Call, planes: ByteRows) -> None:
        start = call.chunk_of(planes.stride // _CHUNK_BYTES) * _CHUNK_BYTES
        total = Variable(constant(0, I8, LINE))
        with loop(start, start + _CHUNK_BYTES, LINE) as offset:
            for plane in range(PLANES):
                (planes.at(plane) + offset + isa().read_ahead(1)).prefetch()
                total.value += (planes.at(plane) + offset).load(LINE)
        call.scratch.view(I8).store(total.value)


@dataclass(frozen=True)
class _Multiply(Kernel):
    """Dot products of 4-bit weights in the first-level cache, with no scales to apply."""

    scratch_bytes = 1 << 14

    def run(self, call: Call, chunks: Value) -> None:
        call.chunk_of(chunks)
        lanes = isa().lanes
        words = call.scratch.view(I32)
        tokens = [words + 512 + token * _QUADS for token in range(isa().token_tiles[0])]
        panels = [partial(_quad, words + panel * _QUADS * lanes) for panel in range(2)]
        with loop(0, _TILES) as tile:
            sums = isa().dots(panels, tokens, range(_QUADS), 15)
            for cell, total in enumerate(total for row in sums for total in row):
                (words + tile % 2 * 1024 + cell * lanes).store(total)  # feeds the next tile, so none can be skipped


def _quad(panel: Pointer, index: int) -> Value:
    return (panel + index * isa().lanes).load(isa().lanes)


def measure_machine(threads: int, options: Options | None = None) -> tuple[float, float]:
    """The best of several rounds: bytes read per second, and 8-bit multiplies and adds per second."""
    compiler = Compiler(candidates()[0], DiskCache((options or Options()).cache_folder))
    plane = min(_MAX_BYTES, free_memory() // 4) // PLANES // _CHUNK_BYTES * _CHUNK_BYTES
    memory = reserve(PLANES * plane, huge_pages=True)
    memory[:] = 1
    chunks = 128 * threads
    operations = chunks * _TILES * 2 * compiler.isa.token_tiles[0] * _QUADS * 4 * compiler.isa.lanes * 2
    no_batch = encode_batch(Batch(), 0, threads)

    def fastest(kernel: Kernel, **arguments: object) -> float:
        plan = Plan([Step("", kernel, **arguments)], compiler, threads)
        times = []
        for _ in range(_ROUNDS):
            started = time.perf_counter()
            plan.run(no_batch.buffer_info()[0])
            times.append(time.perf_counter() - started)
        return min(times)

    POOL.join(compiler)
    try:
        bandwidth = memory.nbytes / fastest(_Read(), planes=(memory.ctypes.data, plane))
        return bandwidth, operations / fastest(_Multiply(), chunks=chunks)
    finally:
        POOL.leave()
