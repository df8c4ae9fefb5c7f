"""A weight as a file stores it.

The `gguf` package is imported only to convert values. Where `mistral_common` is installed, as it is beside vLLM, that
import takes longer than opening a small model.
"""

import hashlib
import math
import mmap
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import cached_property
from typing import Self

import numpy as np

from ovenbird.formats.grouped import E4M3, GROUPED
from ovenbird.formats.open_file import PIECE_BYTES, FileRange, OpenFile

__all__ = ["BLOCK_SIZES", "Tensor", "TensorType", "identity_within", "row_bytes"]


class TensorType(IntEnum):
    """A type of stored value: one of ggml's, under its number there, or one of `GROUPED`, under a number far beyond."""

    F32 = 0
    F16 = 1
    Q4_0 = 2
    Q4_1 = 3
    Q5_0 = 6
    Q5_1 = 7
    Q8_0 = 8
    Q8_1 = 9
    Q2_K = 10
    Q3_K = 11
    Q4_K = 12
    Q5_K = 13
    Q6_K = 14
    Q8_K = 15
    IQ2_XXS = 16
    IQ2_XS = 17
    IQ3_XXS = 18
    IQ1_S = 19
    IQ4_NL = 20
    IQ3_S = 21
    IQ2_S = 22
    IQ4_XS = 23
    I8 = 24
    I16 = 25
    I32 = 26
    I64 = 27
    F64 = 28
    IQ1_M = 29
    BF16 = 30
    TQ1_0 = 34
    TQ2_0 = 35
    MXFP4 = 39
    NVFP4 = 40
    Q1_0 = 41
    Q2_0 = 42
    F8_E4M3 = 43

    vars().update({name: number for number, name in enumerate(GROUPED, 1 << 20)})


_BYTES_BY_BLOCK_VALUES = {
    1: {"F64": 8, "F32": 4, "F16": 2, "BF16": 2, "F8_E4M3": 1, "I64": 8, "I32": 4, "I16": 2, "I8": 1},
    32: {"Q4_0": 18, "Q4_1": 20, "Q5_0": 22, "Q5_1": 24, "Q8_0": 34, "Q8_1": 40, "IQ4_NL": 18, "MXFP4": 17},
    64: {"Q2_0": 18, "NVFP4": 36},
    128: {"Q1_0": 18},
    256: {
        "Q2_K": 84, "Q3_K": 110, "Q4_K": 144, "Q5_K": 176, "Q6_K": 210, "Q8_K": 292, "TQ1_0": 54, "TQ2_0": 66,
        "IQ1_S": 50, "IQ1_M": 56, "IQ2_XXS": 66, "IQ2_XS": 74, "IQ2_S": 82, "IQ3_XXS": 98, "IQ3_S": 110, "IQ4_XS": 136,
    },
}  # fmt: skip
# The values and the bytes in a block of each type.
BLOCK_SIZES = {
    TensorType[name]: (values, size) for values, sizes in _BYTES_BY_BLOCK_VALUES.items() for name, size in sizes.items()
}
BLOCK_SIZES |= {TensorType[name]: (each.values, each.size) for name, each in GROUPED.items()}
_NUMBERS = {TensorType.F32: np.float32, TensorType.F16: np.float16, TensorType.I32: np.int32}


def row_bytes(kind: TensorType, columns: int) -> int:
    block_values, block_bytes = BLOCK_SIZES[kind]
    return columns // block_values * block_bytes


def identity_within(file_digest: Callable[[], str], name: str) -> Callable[[], str]:
    """The `identity` of a file's tensor."""
    return lambda: f"{file_digest()}/{name}"


@dataclass(frozen=True, eq=False)
class Tensor:
    """A weight in its stored type. `shape` is in NumPy's order, so a matrix is [out, in].

    `stored` is its flat bytes, or the part of a file that has them. `identity` returns a text that changes whenever
    the bytes may have. A file's reader supplies one so that they need not be hashed.
    """

    name: str
    type: TensorType
    shape: tuple[int, ...]
    stored: np.ndarray | FileRange = field(repr=False)
    identity: Callable[[], str] | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        # Native code trusts these sizes.
        stored = self.stored
        is_flat = isinstance(stored, FileRange) or (stored.dtype == np.uint8 and stored.ndim == 1)
        if not is_flat or len(stored) != self.nbytes:
            raise ValueError(f"{self.name}: {len(stored)} bytes do not hold {self.type.name} {self.shape}")

    @classmethod
    def from_array(cls, name: str, values: np.ndarray, kind: TensorType = TensorType.F32) -> "Tensor":
        """Plainly rounded. A type that cannot be made so, or whose blocks do not fit the rows, is a ValueError."""
        encoded = np.ascontiguousarray(values, _NUMBERS[kind]) if kind in _NUMBERS else _quantize(values, kind)
        return cls(name, kind, values.shape or (1,), encoded.reshape(-1).view(np.uint8))

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def row_bytes(self) -> int:
        return row_bytes(self.type, self.shape[-1])

    @property
    def nbytes(self) -> int:
        return self.rows * self.row_bytes

    @property
    def file(self) -> OpenFile | None:
        """The file that the bytes must be read from, unless they are in memory."""
        return self.stored.file if isinstance(self.stored, FileRange) else None

    @property
    def data(self) -> np.ndarray:
        """The flat bytes. A file's are read anew each time, so take a large tensor in `pieces`."""
        return self.stored.read_array() if isinstance(self.stored, FileRange) else self.stored

    @cached_property
    def digest(self) -> str:
        return self.identity() if self.identity else hashlib.sha256(self.data.data).hexdigest()

    def slice_rows(self, start: int, stop: int) -> Self:
        """Rows `start` to `stop` as a matrix, without a copy."""
        stop = min(stop, self.rows)
        return replace(
            self,
            name=f"{self.name}[{start}:{stop}]",
            shape=(stop - start, self.shape[-1]),
            stored=self.stored[start * self.row_bytes : stop * self.row_bytes],
            identity=lambda: f"{self.digest}[{start}:{stop}]",
        )

    def pieces(self, rows: int | None = None) -> Iterator["Tensor"]:
        """So many `rows` at a time, or a few megabytes. The memory of one piece is given back before the next comes."""
        step = rows or max(1, PIECE_BYTES // self.row_bytes)
        for start in range(0, self.rows, step):
            piece = self.slice_rows(start, start + step)
            yield piece
            piece.release()

    def take(self, ids: np.ndarray) -> "Tensor":
        """The entries of the first axis that `ids` name. No others are read."""
        size = self.nbytes // self.shape[0]
        if isinstance(self.stored, FileRange):
            entries = np.empty((ids.size, size), np.uint8)
            for entry, index in zip(entries, ids.ravel().tolist(), strict=True):
                self.stored.file.read_into(entry.data, self.stored.start + range(self.shape[0])[index] * size)
        else:
            entries = self.stored.reshape(-1, size)[ids]
        return Tensor(self.name, self.type, (*ids.shape, *self.shape[1:]), entries.ravel())

    def to_array(self) -> np.ndarray:
        """The exact values, as float32 (int32 for an integer tensor)."""
        if self.type in _NUMBERS:
            values = self.data.view(_NUMBERS[self.type]).reshape(self.shape)
            return values.astype(np.float32) if self.type == TensorType.F16 else values
        if self.type in (TensorType.Q1_0, TensorType.Q2_0):  # which `gguf` cannot read
            return _dequantize_plain(self.data, self.type).reshape(self.shape)
        if self.type == TensorType.F8_E4M3:
            return E4M3[self.data].reshape(self.shape)
        if grouped := GROUPED.get(self.type.name):
            return grouped.dequantise(self.data).reshape(self.shape)
        return _dequantize(self.data.reshape(self.rows, -1), self.type).reshape(self.shape)

    def release(self) -> None:
        """Hand mapped pages of the disk cache back to the system, once they are copied. They can still be read."""
        owner: object = self.stored
        while isinstance(owner, np.ndarray | memoryview):
            owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
        if isinstance(owner, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
            whole = np.frombuffer(owner, np.uint8)
            if not whole.flags.writeable:  # a writable map may hold the only copy
                offset = self.data.ctypes.data - whole.ctypes.data
                lead = offset % mmap.PAGESIZE
                owner.madvise(mmap.MADV_DONTNEED, offset - lead, lead + self.nbytes)


def _quantize(values: np.ndarray, kind: TensorType) -> np.ndarray:
    import gguf

    try:
        return gguf.quants.quantize(np.ascontiguousarray(values, np.float32), gguf.GGMLQuantizationType(kind))
    except (NotImplementedError, gguf.QuantError) as error:
        raise ValueError(str(error)) from error


def _dequantize(rows: np.ndarray, kind: TensorType) -> np.ndarray:
    import gguf

    return gguf.quants.dequantize(rows, gguf.GGMLQuantizationType(kind))


def _dequantize_plain(data: np.ndarray, kind: TensorType) -> np.ndarray:
    """A block is a float16 scale, then a code of one or two bits for each value, lowest bits first."""
    levels, width = ((-1, 1), 1) if kind == TensorType.Q1_0 else ((-1, 0, 1, 2), 2)
    blocks = data.reshape(-1, BLOCK_SIZES[kind][1])
    codes = blocks[:, 2:, None] >> np.arange(0, 8, width, dtype=np.uint8) & (1 << width) - 1
    return blocks[:, :2].copy().view(np.float16)[..., None] * np.array(levels, np.float32)[codes]
