"""Weights as OpenVINO constants that stay compressed and keep their exact values.

A block type becomes (integers - zero point) * scale, a pattern that the plugins fold into their matrix kernels.
The CPU's integer kernels refuse a zero point with a fraction, which K types have, so there they become `Shifted`:
the minimums are applied by a second, small product, which costs about a tenth of a prompt's time.
FP8 is the exception: the CPU plugin would widen it to float32, so it is rounded to float16, by under 0.05%.

Unpacking is the slow part of a translation, so the result is an entry of the disk cache, mapped from there.
A plugin may read a constant at every step, so all that lies in a user's file is copied to that entry too.
"""

import logging
from collections.abc import Collection
from dataclasses import dataclass
from typing import BinaryIO, NamedTuple

import numpy as np

from ovenbird.backends.openvino.api import Value, opset, ov, reshape, shared_tensor
from ovenbird.base.disk_cache import DiskCache, cache_key
from ovenbird.formats.quants import FORMATS, FP8_TYPES, split_blocks
from ovenbird.formats.tensor import Tensor, TensorType, row_bytes
from ovenbird.graph import Graph, Node, ops
from ovenbird.graph.passes.requantize import Regrouped

log = logging.getLogger(__name__)

_KIND = "openvino-weights"
_LAYOUT_VERSION = 2
_ALIGNMENT = 64
_PIECE_VALUES = 1 << 20  # small enough to be unpacked within the processor's cache
_PLAIN_TYPES = {TensorType.F32: "f32", TensorType.F16: "f16", TensorType.BF16: "bf16", TensorType.I32: "i32"}
# The code of each 4-bit float, by twice its value. The negative ones count from the end.
_FP4_CODES = np.zeros(25, np.uint8)
_FP4_CODES[[1, 2, 3, 4, 6, 8, 12, -1, -2, -3, -4, -6, -8, -12]] = [*range(1, 8), *range(9, 16)]
# For steps of 7 to 80 tokens, the CPU plugin's float kernels make and keep a second copy of each matrix whose rows are
# a multiple of 32. A few rows of zeros prevent that, and are worth their cost from these sizes on.
_SPARE_ROWS = 8
_LARGE_QUANTISED_BYTES = 1 << 18
_LARGE_FLOAT_BYTES = 1 << 22  # above an adapter's, which would make a new entry of the cache


class Shifted(NamedTuple):
    """A matrix as `centred` values with no zero point, to which each group of columns adds its entry of `shifts`."""

    centred: Value
    shifts: Value
    group: int


@dataclass(frozen=True)
class _Packing:
    """How one tensor is stored: its values, then for a block type a float32 scale per group, and any zero points.

    If it is `shifted`, its shifts take the place of those.
    """

    tensor: Tensor
    spare_rows: int
    shifted: bool

    @property
    def group(self) -> int:
        return self.tensor.group if isinstance(self.tensor, Regrouped) else FORMATS[self.tensor.type].group

    @property
    def plain_type(self) -> TensorType:
        """For a tensor that has no blocks of integers."""
        return TensorType.F16 if self.tensor.type in FP8_TYPES else self.tensor.type

    @property
    def is_fp4(self) -> bool:
        """The plugin's kernels for experts take no 4-bit floats."""
        return self.tensor.type == TensorType.NVFP4 and len(self.tensor.shape) == 2

    @property
    def bits(self) -> int:
        block = FORMATS[self.tensor.type]
        return 4 if block.high - block.low < 16 or self.is_fp4 else 8

    @property
    def signed(self) -> bool:
        """Such a type has no zero points."""
        return FORMATS[self.tensor.type].low < 0

    @property
    def section_bytes(self) -> list[int]:
        rows = self.tensor.rows + self.spare_rows
        columns = self.tensor.shape[-1]
        if self.tensor.type not in FORMATS:
            return [rows * row_bytes(self.plain_type, columns)]
        return [rows * columns * self.bits // 8] + [rows * columns // self.group * 4] * (1 if self.signed else 2)

    def write(self, file: BinaryIO) -> None:
        if self.tensor.type not in FORMATS:
            is_fp8 = self.tensor.type in FP8_TYPES
            arrays = (piece.to_array().astype(np.float16) if is_fp8 else piece.data for piece in self.tensor.pieces())
            written = sum(file.write(array.data) for array in arrays)
            file.write(bytes(_aligned(*self.section_bytes) - written))
            return
        step = max(1, _PIECE_VALUES // self.tensor.shape[-1])
        pieces = [self._pack(self.tensor.slice_rows(row, row + step)) for row in range(0, self.tensor.rows, step)]
        for size, section in zip(self.section_bytes, zip(*pieces, strict=True), strict=True):
            file.writelines(piece.data for piece in section)
            file.write(bytes(_aligned(size) - sum(piece.nbytes for piece in section)))
        self.tensor.release()

    def _pack(self, piece: Tensor) -> list[np.ndarray]:
        integers, scales, minimums = split_blocks(piece)
        if self.is_fp4:
            integers = _FP4_CODES[integers]
            scales = 2 * scales
        per_group = [scales[:, :: self.group // integers.shape[-1]]]
        if minimums is not None and self.shifted:
            middle = (FORMATS[piece.type].high + 1) // 2  # around zero, rounded activations do the least harm
            integers = (integers - middle).astype(np.int8)
            per_group.append(middle * scales - minimums)
        elif minimums is not None:
            flat = scales == 0  # every value is -minimum, which no zero point can express
            integers[flat] = 1
            per_group = [np.where(flat, -minimums, scales), minimums / np.where(flat, np.inf, scales)]
        if self.bits == 4:
            pairs = integers.view("<u2")
            integers = (pairs & 0x0F | pairs >> 4 & 0xF0).astype(np.uint8)
        return [np.ascontiguousarray(section) for section in (integers, *per_group)]

    def value(self, sections: list[np.ndarray]) -> Value | Shifted:
        shape = (self.tensor.shape[0] + self.spare_rows, *self.tensor.shape[1:])
        if self.tensor.type not in FORMATS:
            return _plain(sections[0], shape, self.plain_type)
        groups = shape[:-1] if self.group == shape[-1] else (*shape[:-1], shape[-1] // self.group)
        kind = "f4e2m1" if self.is_fp4 else f"{'i' if self.signed or self.shifted else 'u'}{self.bits}"
        value = opset.convert(_constant(sections[0], (*groups, self.group), kind), "f32")
        if not (self.signed or self.shifted):
            value -= _constant(sections[2], (*groups, 1), "f32")
        value *= _constant(sections[1], (*groups, 1), "f32")
        value = value if self.group == shape[-1] else reshape(value, *shape)
        if self.shifted:
            return Shifted(value, _constant(sections[2], (shape[0], shape[1] // self.group), "f32"), self.group)
        return value


class Weights:
    """The memory behind one graph's constants. It must outlive every model that is made from them."""

    def __init__(
        self, graph: Graph, disk: DiskCache, *, keep: bool, repacked: Collection[TensorType] = (), shifts: bool = False
    ) -> None:
        """With `keep` it stays in the cache for the next start. Large matrices of `repacked` types get spare rows."""
        self._tensors = dict.fromkeys(_tensor(node) for node in graph.weights)
        matrices = _plain_matrices(graph)
        padded = {tensor for tensor in matrices if tensor.type in repacked and _is_large(tensor)}
        shifted = {tensor for tensor in matrices if shifts and tensor.type in FORMATS and not FORMATS[tensor.type].low}
        self._packings = {
            tensor: _Packing(tensor, _SPARE_ROWS * (tensor in padded), tensor in shifted)
            for tensor in self._tensors
            if tensor.type in FORMATS or tensor.type in FP8_TYPES or tensor in padded or tensor.file
        }
        if any(tensor.type in FP8_TYPES for tensor in self._tensors):
            log.info("OpenVINO has no kernels for FP8 weights, so they are rounded to float16, by under 0.05%")
        self._packed = self._load(disk, keep)
        self._sections: dict[Tensor, list[np.ndarray]] = {tensor: [] for tensor in self._packings}
        offset = 0
        for tensor, packing in self._packings.items():
            for size in packing.section_bytes:
                self._sections[tensor].append(self._packed[offset : offset + size])
                offset += _aligned(size)

    def value(self, tensor: Tensor) -> Value | Shifted:
        """A new chain of nodes at each call: a plugin folds a chain only into its sole reader."""
        if tensor in self._packings:
            return self._packings[tensor].value(self._sections[tensor])
        return _plain(tensor.data, tensor.shape, tensor.type)

    def release(self) -> None:
        """Hand back the mapped pages, once the plugin has made its own copy of what it reads at every step."""
        release_pages(self._packed)
        for tensor in self._tensors:
            tensor.release()

    def _load(self, disk: DiskCache, keep: bool) -> np.ndarray:
        if not self._packings:
            return np.empty(0, np.uint8)
        if not keep:
            return disk.scratch(self._write)
        layouts = [(tensor.digest, tensor.type, p.section_bytes, p.shifted) for tensor, p in self._packings.items()]
        return disk.obtain(_KIND, cache_key(_LAYOUT_VERSION, layouts), self._write)

    def _write(self, file: BinaryIO) -> None:
        for packing in self._packings.values():
            packing.write(file)


def release_pages(mapped: np.ndarray) -> None:
    Tensor("", TensorType.I8, mapped.shape, mapped).release()


def _tensor(node: Node) -> Tensor:
    assert isinstance(node.op, ops.Weight)
    return node.op.tensor


def _plain_matrices(graph: Graph) -> set[Tensor]:
    """Those that only products and look-ups read. No other op knows of spare rows or shifts."""
    products = set()
    others = set()
    for node in graph.weights:
        for reader in graph.readers[node]:
            if not isinstance(reader.op, ops.MulMat | ops.GetRows) or node in reader.inputs[1:]:
                others.add(_tensor(node))
            elif isinstance(reader.op, ops.MulMat) and len(node.shape) == 2:
                products.add(_tensor(node))
    return products - others - {_tensor(node) for node in graph.outputs.values() if node in graph.weights}


def _is_large(tensor: Tensor) -> bool:
    least = _LARGE_QUANTISED_BYTES if tensor.type in FORMATS else _LARGE_FLOAT_BYTES
    return tensor.rows % 32 == 0 and tensor.nbytes >= least


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT


def _plain(data: np.ndarray, shape: tuple[int, ...], kind: TensorType) -> Value:
    value = _constant(data, shape, _PLAIN_TYPES[kind])
    if kind in (TensorType.F16, TensorType.BF16):
        value = opset.convert(value, "f32")
        value.get_rt_info()["decompression_0"] = True  # or the plugin widens the whole matrix
    return value


def _constant(data: np.ndarray, shape: tuple[int, ...], kind: str) -> Value:
    return ov.op.Constant(shared_tensor(data, shape, getattr(ov.Type, kind)), shared_memory=True)
