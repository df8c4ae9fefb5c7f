"""Tensors whose bytes are computed from others' when they are read. They serve conversions, never a backend."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from ovenbird.formats.adjusted import Adjusted
from ovenbird.formats.tensor import BLOCK_SIZES, Tensor, TensorType, row_bytes

ReadRows = Callable[[slice], np.ndarray]  # to the stored values or blocks of those rows
PIECE_VALUES = 1 << 20  # few enough to be recoded within the processor's cache


@dataclass(frozen=True, eq=False, kw_only=True)
class Derived(Adjusted):
    """A tensor that has rows from `first_row` of what `open` computes. `stored` only has the right length.

    `open` reads whatever must be held while the rows are computed, and that is let go with its result. A stack whose
    scales suit its columns as well as its rows has `transpose`, which gives its transposed matrices.
    """

    open: Callable[[], ReadRows] = field(repr=False)
    first_row: int = 0
    transpose: Callable[[], list[Tensor]] | None = field(default=None, repr=False)

    @property
    def data(self) -> np.ndarray:
        return np.concatenate([piece.data for piece in self.pieces()])

    def slice_rows(self, start: int, stop: int) -> Self:
        return replace(super().slice_rows(start, stop), first_row=self.first_row + start, transpose=None)

    def pieces(self, rows: int | None = None) -> Iterator[Tensor]:
        read = self.open()
        step = rows or max(1, PIECE_VALUES // self.shape[-1])
        for start in range(0, self.rows, step):
            part = self.slice_rows(start, start + step)
            data = np.ascontiguousarray(read(slice(part.first_row, part.first_row + part.rows)))
            yield Adjusted(part.name, part.type, part.shape, data.ravel().view(np.uint8), None, *adjustments(part))

    def take(self, ids: np.ndarray) -> Adjusted:
        return Adjusted(self.name, self.type, self.shape, self.data, None, *adjustments(self)).take(ids)


def derived(
    name: str,
    kind: TensorType,
    shape: tuple[int, ...],
    open: Callable[[], ReadRows],
    factors: np.ndarray | None = None,
    orders: np.ndarray | None = None,
) -> Derived:
    nothing = np.broadcast_to(np.uint8(0), math.prod(shape[:-1]) * row_bytes(kind, shape[-1]))
    return Derived(name, kind, shape, nothing, None, factors, orders, open=open)


def adjustments(tensor: Tensor) -> tuple[np.ndarray | None, np.ndarray | None]:
    """Any tensor's factors and orders."""
    return (tensor.factors, tensor.orders) if isinstance(tensor, Adjusted) else (None, None)


def has_blocks(tensor: Tensor) -> bool:
    return BLOCK_SIZES[tensor.type][0] > 1


def widened(tensor: Tensor, columns: int | None = None) -> Derived:
    """The same values as float32: all of each row, or its first `columns`."""

    def open() -> ReadRows:
        whole = Adjusted(tensor.name, tensor.type, tensor.shape, tensor.data, None, *adjustments(tensor))
        return lambda rows: whole.slice_rows(rows.start, rows.stop).to_array()[:, :columns]

    return derived(tensor.name, TensorType.F32, (*tensor.shape[:-1], columns or tensor.shape[-1]), open)


def with_rows(matrix: Tensor, chosen: np.ndarray) -> Derived:
    """A matrix of these rows of another, in the same type."""

    def open() -> ReadRows:
        stored = matrix.data.reshape(matrix.rows, -1)
        return lambda rows: stored[chosen[rows]]

    return derived(matrix.name, matrix.type, (len(chosen), matrix.shape[-1]), open, *adjustments(matrix))


def with_columns(matrix: Tensor, order: np.ndarray) -> Tensor:
    """A matrix whose column `c` is this one's `order[c]`. Blocks move whole, or stay and are known to be shuffled."""
    factors, orders = adjustments(matrix)
    values, size = BLOCK_SIZES[matrix.type]
    blocks = order[::values] // values
    if orders is None and np.array_equal(order, (blocks[:, None] * values + np.arange(values)).ravel()):

        def open() -> ReadRows:
            stored = matrix.data.reshape(matrix.rows, -1, size)
            return lambda rows: stored[rows][:, blocks]

        return derived(matrix.name, matrix.type, matrix.shape, open, factors)
    places = order.argsort().astype(np.int32)
    assert isinstance(matrix, Adjusted)
    return replace(matrix, orders=places[None] if orders is None else places[orders])


def with_factor(matrix: Derived, factor: float) -> Derived:
    """The matrix times a number, with the same blocks."""
    factors = np.ones(1, np.float32) if matrix.factors is None else matrix.factors
    return replace(matrix, factors=factors * np.float32(factor))
