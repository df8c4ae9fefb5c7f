"""The matrices of a graph, packed once for the matmul routines."""

import logging
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import BinaryIO

import numpy as np

from ovenbird.backends.batch import Batch
from ovenbird.backends.cpu.compiler import Compiler, Routine
from ovenbird.backends.cpu.kernels.batch_words import encode_batch
from ovenbird.backends.cpu.kernels.bfloat16_matmul import Bfloat16Matmul
from ovenbird.backends.cpu.kernels.float_matmul import FloatMatmul
from ovenbird.backends.cpu.kernels.fp8_matmul import Fp8Matmul
from ovenbird.backends.cpu.kernels.kernel import Kernel
from ovenbird.backends.cpu.kernels.packing import Pack, ReadAndPack
from ovenbird.backends.cpu.kernels.quant_matmul import QuantMatmul
from ovenbird.backends.cpu.kernels.reading import source_of
from ovenbird.backends.cpu.kernels.strips import PLANES
from ovenbird.backends.cpu.packed import packed_size
from ovenbird.backends.cpu.plan import Plan, Step
from ovenbird.backends.shared.buffers import Buffer
from ovenbird.backends.shared.weights.blocks import (
    BFLOAT16,
    BFLOAT16_PAIRS,
    FLOAT8,
    FLOAT8_RUNS,
    RUN,
    Encoding,
    Fp8,
    Quant,
)
from ovenbird.backends.shared.weights.quants import encoding_of
from ovenbird.base.disk_cache import cache_key
from ovenbird.base.errors import DeviceError
from ovenbird.base.host import reserve
from ovenbird.base.memory import BUDGET
from ovenbird.base.progress import reporter
from ovenbird.formats.open_file import FileRange
from ovenbird.formats.tensor import Tensor

log = logging.getLogger(__name__)

_PIECE_BYTES = 8 << 20  # packed and released at a time, so that no large tensor is ever in memory twice
_WRITTEN_BYTES = 32 << 20  # to the cache at a time. Linux keeps what comes in large writes in huge pages
_SHARE_OF_MEMORY = 0.8  # that weights may take; the rest is for the KV cache and activations
_DENSE_SHARE = 0.5  # of that room, for a mixture's other weights; the rest caches the experts in use
_PLANE_SKEW = 320  # keeps a strip's panels out of the same sets of the cache


@dataclass(frozen=True)
class Packing:
    """The packed layout of one matrix, or of a stack of experts: see kernels/strips.py."""

    encoding: Encoding
    rows: int
    columns: int
    lanes: int
    experts: int = 1

    @property
    def routine(self) -> Routine:
        if isinstance(self.encoding, Quant):
            return QuantMatmul(self.encoding)
        if isinstance(self.encoding, Fp8):
            return Fp8Matmul(self.encoding)
        return Bfloat16Matmul() if self.encoding is BFLOAT16_PAIRS else FloatMatmul(self.encoding)

    @property
    def strip_rows(self) -> int:
        return PLANES * self.lanes

    @property
    def strips(self) -> int:
        return math.ceil(self.rows / self.strip_rows)

    @property
    def all_strips(self) -> range:
        """The strips, numbered through all the experts."""
        return range(self.experts * self.strips)

    @property
    def blocks(self) -> int:
        return self.columns // self.encoding.values

    @property
    def panel_bytes(self) -> int:
        return self.blocks * packed_size(self.encoding) * self.lanes

    @property
    def plane_stride(self) -> int:
        return math.ceil(self.experts * self.strips * self.panel_bytes / 64) * 64 + _PLANE_SKEW

    @property
    def size(self) -> int:
        return PLANES * self.plane_stride


PackedMatrix = tuple[Packing, Buffer]


class WeightStore:
    """A program's packed matrices: private memory in huge pages, which is fastest, or a mapped file in the disk cache.

    Processes share the file, and the system can drop its pages, so that a model larger than memory still runs. Such
    a mixture keeps what every token needs in private memory, and only the experts in use are read from the file.
    """

    def __init__(self, compiler: Compiler, threads: int, mapped: bool | None) -> None:
        self._compiler = compiler
        self._threads = threads
        self._mapped = mapped
        self.matrices: Mapping[Tensor, PackedMatrix] = {}

    def keep(self, tensors: Iterable[Tensor]) -> None:
        """Make `matrices` hold just these, packing those that are new."""
        wanted = dict.fromkeys(tensors)
        packings = {tensor: self._packing(tensor) for tensor in wanted if tensor not in self.matrices}
        kept = {tensor: matrix for tensor, matrix in self.matrices.items() if tensor in wanted}
        parts = self._place(packings)
        self.matrices = kept | {tensor: (packings[tensor], Buffer.over(parts[tensor])) for tensor in packings}

    def _place(self, packings: Mapping[Tensor, Packing]) -> dict[Tensor, np.ndarray]:
        room = _SHARE_OF_MEMORY * BUDGET.room()
        if self._mapped is False or not packings:
            return self._pack_privately(packings)
        if _size(packings) <= room:
            return self._map(packings) if self._mapped else self._pack_privately(packings)
        experts = {tensor: packing for tensor, packing in packings.items() if packing.experts > 1}
        dense = {tensor: packing for tensor, packing in packings.items() if packing.experts == 1}
        if self._mapped or _size(dense) > _DENSE_SHARE * room:
            return self._map_huge(packings)
        return self._map_huge(experts) | self._pack_privately(dense)

    def _packing(self, tensor: Tensor) -> Packing:
        *experts, rows, columns = tensor.shape
        isa = self._compiler.isa
        encoding = encoding_of(tensor)
        if isa.multiplies_bfloat16 and encoding is BFLOAT16 and columns % 2 == 0:
            encoding = BFLOAT16_PAIRS
        if encoding is FLOAT8 and columns % RUN == 0:
            encoding = FLOAT8_RUNS
        return Packing(encoding, rows, columns, isa.lanes, math.prod(experts))

    def _map(self, packings: Mapping[Tensor, Packing]) -> dict[Tensor, np.ndarray]:
        memory = self._compiler.disk.obtain("weights", self._key(packings), partial(self._write, packings))
        return _split(packings, memory)

    def _map_huge(self, packings: Mapping[Tensor, Packing]) -> dict[Tensor, np.ndarray]:
        disk = self._compiler.disk
        size = _size(packings)
        key = f"{self._key(packings)}-huge"
        try:
            return _split(packings, disk.obtain_huge("weights", key, size, partial(self._write, packings)))
        except OSError as error:
            raise DeviceError(
                f"the weights do not fit in memory, so they need {size / 1e9:.1f} GB in {disk.folder} "
                f"({error.strerror or error}); make room there, or set cache_dir to a folder on another disk"
            ) from error

    def _key(self, packings: Mapping[Tensor, Packing]) -> str:
        return cache_key(self._compiler.key, [(tensor.digest, packing) for tensor, packing in packings.items()])

    def _write(self, packings: Mapping[Tensor, Packing], file: BinaryIO) -> None:
        """Through the file, not a map of it, so that a full disk is an error and not a signal."""
        report = reporter("Packing weights into the cache")
        size = _size(packings)
        done = 0
        report(done, size)
        packer = _Packer(self._compiler, self._threads)
        for tensor, packing in packings.items():
            packer.write(tensor, packing, file)
            done += packing.size
            report(done, size)
        log.info("packed %.0f MB of weights", size / 1e6)

    def _pack_privately(self, packings: Mapping[Tensor, Packing]) -> dict[Tensor, np.ndarray]:
        parts = _split(packings, reserve(_size(packings), huge_pages=True))
        packer = _Packer(self._compiler, self._threads)
        for tensor, packing in packings.items():
            packer.pack(tensor, packing, packing.all_strips, parts[tensor])
        return parts


class _Packer:
    """Packs matrices so that none is ever in memory twice: straight from a user's file, or a piece at a time."""

    def __init__(self, compiler: Compiler, threads: int) -> None:
        self._compiler = compiler
        self._threads = threads
        self._no_batch = encode_batch(Batch(), 0, threads)

    def pack(self, tensor: Tensor, packing: Packing, strips: range, memory: np.ndarray) -> None:
        """Pack these strips into `memory`, of which each plane has an equal part."""
        plane_stride = len(memory) // PLANES
        if isinstance(tensor.stored, FileRange):
            self._run(
                ReadAndPack(packing.encoding, tensor.row_bytes),
                source=source_of(tensor.stored),
                rows=packing.rows,
                blocks=packing.blocks,
                first=strips.start,
                strips=len(strips),
                planes=(memory.ctypes.data, plane_stride),
            )
            tensor.stored.file.check_unchanged()
            return
        for strip, piece in _pieces(tensor, packing, strips):
            target = memory[(strip - strips.start) * packing.panel_bytes :]
            self._run(
                Pack(packing.encoding),
                source=(Buffer.over(piece.data), piece.row_bytes),
                rows=piece.rows,
                blocks=packing.blocks,
                planes=(target.ctypes.data, plane_stride),
            )
            piece.release()

    def write(self, tensor: Tensor, packing: Packing, file: BinaryIO) -> None:
        """Append the packed matrix to a file. A large one is never in memory whole."""
        if packing.size <= _WRITTEN_BYTES:
            memory = reserve(packing.size)
            self.pack(tensor, packing, packing.all_strips, memory)
            file.write(memory.data)
            return
        start = file.tell()
        count = max(1, _WRITTEN_BYTES // (PLANES * packing.panel_bytes))
        memory = reserve(PLANES * count * packing.panel_bytes)
        for first in packing.all_strips[::count]:
            strips = packing.all_strips[first : first + count]
            self.pack(tensor, packing, strips, memory)
            for plane, panels in enumerate(memory.reshape(PLANES, -1)):
                file.seek(start + plane * packing.plane_stride + first * packing.panel_bytes)
                file.write(panels[: len(strips) * packing.panel_bytes].data)
        file.write(bytes(start + packing.size - file.tell()))

    def _run(self, kernel: Kernel, **arguments: object) -> None:
        Plan([Step("pack", kernel, **arguments)], self._compiler, self._threads).run(self._no_batch.buffer_info()[0])


def _pieces(tensor: Tensor, packing: Packing, strips: range) -> Iterator[tuple[int, Tensor]]:
    """The rows of these strips, in pieces of one expert each, with the number of each piece's first strip."""
    most = max(1, _PIECE_BYTES // (packing.strip_rows * tensor.row_bytes))
    strip = strips.start
    while strip < strips.stop:
        expert, first = divmod(strip, packing.strips)
        count = min(most, packing.strips - first, strips.stop - strip)
        origin = expert * packing.rows
        end = min((first + count) * packing.strip_rows, packing.rows)
        yield strip, tensor.slice_rows(origin + first * packing.strip_rows, origin + end)
        strip += count


def _size(packings: Mapping[Tensor, Packing]) -> int:
    return sum(packing.size for packing in packings.values())


def _split(packings: Mapping[Tensor, Packing], memory: np.ndarray) -> dict[Tensor, np.ndarray]:
    ends = list(accumulate(packing.size for packing in packings.values()))
    return dict(zip(packings, np.split(memory, ends), strict=False))
