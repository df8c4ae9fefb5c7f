"""Weights as OpenVINO constants that stay compressed and keep their exact values.

A block type becomes (integers - zero point) * scale, a pattern that the plugins fold into their matrix kernels.
Unpacking to it is the slow part of a translation, so the result is an entry of the disk cache, mapped from there.
"""

import io
from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np

from ovenbird.backends.openvino.api import Value, opset, ov, reshape, shared_tensor
from ovenbird.base.disk_cache import DiskCache, cache_key
from ovenbird.formats.quants import FORMATS, split_blocks
from ovenbird.formats.tensor import Tensor, TensorType
from ovenbird.graph import Graph, ops
from ovenbird.graph.passes.requantize import Regrouped

_KIND = "openvino-weights"
_LAYOUT_VERSION = 1
_ALIGNMENT = 64
_PIECE_VALUES = 1 << 20  # small enough to be unpacked within the processor's cache
_PLAIN_TYPES = {TensorType.F32: "f32", TensorType.F16: "f16", TensorType.BF16: "bf16", TensorType.I32: "i32"}


@dataclass(frozen=True)
class _Packing:
    """How one tensor is stored: all its integers, then a float32 scale per group, then any zero points likewise."""

    tensor: Tensor
    bits: int
    group: int
    signed: bool  # and so without zero points

    @classmethod
    def of(cls, tensor: Tensor) -> "_Packing":
        block = FORMATS[tensor.type]
        group = tensor.group if isinstance(tensor, Regrouped) else block.group
        return cls(tensor, 4 if block.high - block.low < 16 else 8, group, block.low < 0)

    @property
    def section_bytes(self) -> list[int]:
        values = self.tensor.rows * self.tensor.shape[-1]
        return [values * self.bits // 8] + [4 * values // self.group] * (1 if self.signed else 2)

    def sections(self) -> Iterator[list[np.ndarray]]:
        step = max(1, _PIECE_VALUES // self.tensor.shape[-1])
        pieces = [self._pack(self.tensor.slice_rows(row, row + step)) for row in range(0, self.tensor.rows, step)]
        self.tensor.release()
        return map(list, zip(*pieces, strict=True))

    def _pack(self, piece: Tensor) -> list[np.ndarray]:
        integers, scales, minimums = split_blocks(piece)
        per_group = [scales[:, :: self.group // integers.shape[-1]]]
        if minimums is not None:
            flat = scales == 0  # every value is -minimum, which no zero point can express
            integers[flat] = 1
            per_group = [np.where(flat, -minimums, scales), minimums / np.where(flat, np.inf, scales)]
        if self.bits == 4:
            pairs = integers.view("<u2")
            integers = (pairs & 0x0F | pairs >> 4 & 0xF0).astype(np.uint8)
        return [np.ascontiguousarray(section) for section in (integers, *per_group)]

    def value(self, sections: list[np.ndarray]) -> Value:
        shape = self.tensor.shape
        groups = shape[:-1] if self.group == shape[-1] else (*shape[:-1], shape[-1] // self.group)
        kind = f"{'i' if self.signed else 'u'}{self.bits}"
        value = opset.convert(_constant(sections[0], (*groups, self.group), kind), "f32")
        scales, *zero_points = (_constant(section, (*groups, 1), "f32") for section in sections[1:])
        value = (value - zero_points[0] if zero_points else value) * scales
        return value if self.group == shape[-1] else reshape(value, *shape)


class Weights:
    """The memory behind one graph's constants. It must outlive every model that is made from them."""

    def __init__(self, graph: Graph, disk: DiskCache | None) -> None:
        self._tensors = list(dict.fromkeys(node.op.tensor for node in graph.nodes if isinstance(node.op, ops.Weight)))
        self._packings = {tensor: _Packing.of(tensor) for tensor in self._tensors if tensor.type in FORMATS}
        self._packed = self._load(disk if self._packings else None)
        self._sections: dict[Tensor, list[np.ndarray]] = {tensor: [] for tensor in self._packings}
        offset = 0
        for tensor, packing in self._packings.items():
            for size in packing.section_bytes:
                self._sections[tensor].append(self._packed[offset : offset + size])
                offset += size + -size % _ALIGNMENT

    def value(self, tensor: Tensor) -> Value:
        """A new chain of nodes at each call: a plugin folds a chain only into its sole reader."""
        if tensor in self._packings:
            return self._packings[tensor].value(self._sections[tensor])
        value = _constant(tensor.data, tensor.shape, _PLAIN_TYPES[tensor.type])
        return opset.convert(value, "f32") if tensor.type in (TensorType.F16, TensorType.BF16) else value

    def release(self) -> None:
        """Hand back the mapped pages, once the plugin has made its own copy of what it reads at every step."""
        release_pages(self._packed)
        for tensor in self._tensors:
            tensor.release()

    def _load(self, disk: DiskCache | None) -> np.ndarray:
        if disk:
            key = cache_key(_LAYOUT_VERSION, [(t.digest, t.type, t.shape, p.group) for t, p in self._packings.items()])
            packed = disk.load(_KIND, key)
            if packed is None and disk.store(_KIND, key, self._write):
                packed = disk.load(_KIND, key)
            if packed is not None:
                return packed
        memory = io.BytesIO()
        self._write(memory)
        return np.frombuffer(memory.getbuffer(), np.uint8)

    def _write(self, file: BinaryIO) -> None:
        for packing in self._packings.values():
            for pieces in packing.sections():
                file.writelines(piece.data for piece in pieces)
                file.write(bytes(-file.tell() % _ALIGNMENT))


def release_pages(mapped: np.ndarray) -> None:
    Tensor("", TensorType.I8, mapped.shape, mapped).release()


def _constant(data: np.ndarray, shape: tuple[int, ...], kind: str) -> Value:
    return ov.op.Constant(shared_tensor(data, shape, getattr(ov.Type, kind)), shared_memory=True)
