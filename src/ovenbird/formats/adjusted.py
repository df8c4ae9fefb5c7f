"""Weights whose blocks do not say everything: a matrix may have a factor, and its columns may be stored shuffled.

NVFP4 and FP8 have the factor. GPTQ's `desc_act` forms groups of columns that are not adjacent, so those are stored
sorted by group. In a GGUF file, NAME.weight has them beside it as NAME.scale and NAME.order.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np

from ovenbird.base.errors import ModelError
from ovenbird.formats.grouped import GROUPED
from ovenbird.formats.tensor import Tensor, TensorType

_ADJUSTABLE = {"NVFP4", "MXFP4", "F8_E4M3", *GROUPED}
# With which other engines round activations and the KV cache. Ovenbird rounds neither that coarsely.
_UNUSED = (".input_scale", ".k_scale", ".v_scale")


@dataclass(frozen=True, eq=False)
class Adjusted(Tensor):
    """A matrix, or a stack of them, with its true values. `graph.passes.adjustments` lets kernels read its blocks.

    Matrix `m` is its blocks times `factors[m]`, and its stored column `c` is the true column `orders[m, c]`.
    """

    factors: np.ndarray | None = field(default=None, repr=False)
    orders: np.ndarray | None = field(default=None, repr=False)

    @cached_property
    def plain(self) -> Tensor:
        """The blocks alone."""
        return Tensor(self.name, self.type, self.shape, self.stored, lambda: f"{self.digest} as stored")

    def slice_rows(self, start: int, stop: int) -> Self:
        part = super().slice_rows(start, stop)

        def of_part(adjustments: np.ndarray | None) -> np.ndarray | None:
            if adjustments is None:
                return None
            matrices = np.arange(start, start + part.rows) // (self.rows // len(adjustments))
            return adjustments[matrices[:1] if len(set(matrices)) == 1 else matrices]

        return replace(part, factors=of_part(self.factors), orders=of_part(self.orders))

    def take(self, ids: np.ndarray) -> "Adjusted":
        taken = super().take(ids)
        factors, orders = (
            each if each is None or len(each) == 1 else each[ids.ravel()] for each in (self.factors, self.orders)
        )
        return Adjusted(taken.name, taken.type, taken.shape, taken.stored, factors=factors, orders=orders)

    def to_array(self) -> np.ndarray:
        values = super().to_array()
        if self.factors is not None:
            values = values.reshape(len(self.factors), -1) * self.factors[:, None]
        if self.orders is not None:
            values = values.reshape(len(self.orders), -1, self.shape[-1])
            values = np.take_along_axis(values, self.orders.argsort()[:, None], -1)
        return values.reshape(self.shape)


def with_adjustments(tensors: dict[str, Tensor], path: Path) -> dict[str, Tensor]:
    """A GGUF file's tensors, with each matrix's factors and orders made part of it."""
    joined = {name: tensor for name, tensor in tensors.items() if not name.endswith(_UNUSED)}
    for name, tensor in tensors.items():
        stem = name.removesuffix(".weight")
        if stem == name or tensor.type.name not in _ADJUSTABLE:
            continue
        scale = joined.pop(f"{stem}.scale", None)
        order = joined.pop(f"{stem}.order", None)
        if scale or order:
            count = tensor.rows // tensor.shape[-2] if len(tensor.shape) > 2 else 1
            factors = _values(scale, count, path) if scale else None
            orders = _orders(order, count, tensor.shape[-1], path) if order else None
            joined[name] = Adjusted(name, tensor.type, tensor.shape, tensor.stored, tensor.identity, factors, orders)
    return joined


def _values(tensor: Tensor, count: int, path: Path) -> np.ndarray:
    if tensor.type != TensorType.F32 or tensor.nbytes != 4 * count:
        raise ModelError(f"{path}: tensor {tensor.name!r} must have {count:,} float32 values: the file is damaged")
    return tensor.to_array().ravel()


def _orders(tensor: Tensor, count: int, columns: int, path: Path) -> np.ndarray:
    orders = _values(tensor, count * columns, path).reshape(count, columns)
    if not (np.sort(orders) == np.arange(columns)).all():
        raise ModelError(f"{path}: tensor {tensor.name!r} must name each column once: the file is damaged")
    return orders.astype(np.int32)
