"""Tensors as strided windows on memory that may not have been allocated yet."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ovenbird.graph import Axis
from ovenbird.graph.node import Shape

ITEM = 4  # float32 and int32 alike


@dataclass(eq=False)
class Storage:
    """A block of memory, which may get its place only when the plan's arena is laid out."""

    size: int
    memory: np.ndarray | None = None

    @cached_property
    def address(self) -> int:
        assert self.memory is not None
        return self.memory.ctypes.data


@dataclass(frozen=True, eq=False)
class Buffer:
    """A tensor as a strided view of a storage. Strides and offset count items."""

    storage: Storage
    shape: Shape
    strides: tuple[int, ...]
    offset: int = 0

    @classmethod
    def over(cls, array: np.ndarray) -> "Buffer":
        """An existing contiguous array."""
        return cls(Storage(array.nbytes, array.reshape(-1).view(np.uint8)), array.shape, dense_strides(array.shape))

    @property
    def address(self) -> int:
        return self.storage.address + ITEM * self.offset

    def array(self, dtype: str, dynamic_length: int) -> np.ndarray:
        shape = [dynamic_length if isinstance(length, Axis) else length for length in self.shape]
        strides = [ITEM * stride for stride in self.strides]
        return np.ndarray(shape, dtype, self.storage.memory, ITEM * self.offset, strides)

    def window(self, shape: Shape, strides: tuple[int, ...], offset: int = 0) -> "Buffer":
        return replace(self, shape=shape, strides=strides, offset=self.offset + offset)

    def broadcast(self, shape: Shape) -> tuple[int, ...]:
        """The strides with which to read this buffer as if it had `shape`."""
        own = tuple(0 if length == 1 else stride for length, stride in zip(self.shape, self.strides, strict=True))
        return (0,) * (len(shape) - len(own)) + own

    def row_stride(self, inner_axes: int) -> int | None:
        """The distance between rows of the last `inner_axes` axes, if each is dense and they are evenly spaced."""
        split = len(self.shape) - inner_axes
        if self._common_stride(split, len(self.shape), 1) != 1:
            return None
        return self._common_stride(0, split, 0)

    def reshaped(self, shape: Shape) -> "Buffer | None":
        """The same values in another shape, if that needs no copy."""
        for kept in range(len(self.shape) + 1):
            if self.shape[:kept] != shape[:kept]:
                break
            if (stride := self._common_stride(kept, len(self.shape), 1)) is not None:
                return self.window(shape, self.strides[:kept] + tuple(stride * n for n in dense_strides(shape[kept:])))
        return None

    def _common_stride(self, first: int, end: int, default: int) -> int | None:
        """The stride of the given axes taken as one, if they can be."""
        axes = [axis for axis in range(first, end) if self.shape[axis] != 1]
        for outer, inner in pairwise(axes):
            if self.strides[outer] != self.strides[inner] * math.prod(fixed_lengths(self.shape[inner : inner + 1])):
                return None
        return self.strides[axes[-1]] if axes else default


def fixed_lengths(shape: Shape) -> tuple[int, ...]:
    return tuple(length for length in shape if not isinstance(length, Axis))


def dense_strides(shape: Shape) -> tuple[int, ...]:
    return tuple(math.prod(fixed_lengths(shape[axis + 1 :])) for axis in range(len(shape)))


class Extent(NamedTuple):
    """A number of rows: `rows`, for each index of `axis` if there is one."""

    axis: Axis | None
    rows: int = 1


def extent_of(shape: Shape) -> Extent:
    """The number of rows that the given leading axes span."""
    return Extent(shape[0] if shape and isinstance(shape[0], Axis) else None, math.prod(fixed_lengths(shape)))
