"""A weight as a file stores it."""

import hashlib
import math
import mmap
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property

import gguf
import numpy as np
from gguf import GGMLQuantizationType as TensorType

__all__ = ["Tensor", "TensorType", "identity_within", "row_bytes"]


def row_bytes(kind: TensorType, columns: int) -> int:
    block_values, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    return columns // block_values * block_bytes


def identity_within(file_digest: Callable[[], str], name: str) -> Callable[[], str]:
    """The `identity` of a file's tensor."""
    return lambda: f"{file_digest()}/{name}"


@dataclass(frozen=True, eq=False)
class Tensor:
    """`shape` is in NumPy's order, so a matrix is [out, in]. `data` is flat bytes, usually mapped from a file.

    `identity` returns a text that changes whenever the bytes may have. A file's reader supplies one so that they
    need not be hashed.
    """

    name: str
    type: TensorType
    shape: tuple[int, ...]
    data: np.ndarray = field(repr=False)
    identity: Callable[[], str] | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        # Native code trusts these sizes.
        if self.data.dtype != np.uint8 or self.data.shape != (self.rows * self.row_bytes,):
            raise ValueError(f"{self.name}: {self.data.nbytes} bytes do not hold {self.type.name} {self.shape}")

    @classmethod
    def from_array(cls, name: str, values: np.ndarray, kind: TensorType = TensorType.F32) -> "Tensor":
        values = np.ascontiguousarray(values, np.int32 if kind == TensorType.I32 else np.float32)
        encoded = values if kind == TensorType.I32 else gguf.quants.quantize(values, kind)
        return cls(name, kind, values.shape, encoded.reshape(-1).view(np.uint8))

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def row_bytes(self) -> int:
        return row_bytes(self.type, self.shape[-1])

    @cached_property
    def digest(self) -> str:
        return self.identity() if self.identity else hashlib.sha256(self.data.data).hexdigest()

    def slice_rows(self, start: int, stop: int) -> "Tensor":
        """Rows `start` to `stop` as a matrix, without a copy."""
        stop = min(stop, self.rows)
        return replace(
            self,
            name=f"{self.name}[{start}:{stop}]",
            shape=(stop - start, self.shape[-1]),
            data=self.data[start * self.row_bytes : stop * self.row_bytes],
            identity=lambda: f"{self.digest}[{start}:{stop}]",
        )

    def to_array(self) -> np.ndarray:
        """The exact values, as float32 (int32 for an integer tensor)."""
        if self.type == TensorType.I32:
            return self.data.view(np.int32).reshape(self.shape)
        return gguf.quants.dequantize(self.data.reshape(self.rows, -1), self.type).reshape(self.shape)

    def release(self) -> None:
        """Hand the file's pages back to the system, once a backend has its own copy. They can still be read."""
        owner: object = self.data
        while isinstance(owner, np.ndarray | memoryview):
            owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
        if isinstance(owner, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
            whole = np.frombuffer(owner, np.uint8)
            if not whole.flags.writeable:  # a writable map may hold the only copy
                offset = self.data.ctypes.data - whole.ctypes.data
                lead = offset % mmap.PAGESIZE
                owner.madvise(mmap.MADV_DONTNEED, offset - lead, lead + self.data.nbytes)
