"""Experts that a checkpoint keeps in MXFP4. GGUF has the same blocks with their nibbles in another order."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ovenbird.formats.tensor import Tensor, TensorType
from ovenbird.models.convert.conversion import Planned

BLOCK_VALUES = 32


@dataclass(frozen=True)
class Mxfp4Experts(Planned):
    """A planned stack of MXFP4 matrices.

    The sources are the values [experts, rows, blocks, 16 bytes] and their scales. `rows` picks from each expert.
    """

    rows: tuple[int, int] = (0, 1)  # the first, and the step

    @property
    def type(self) -> TensorType:
        return TensorType.MXFP4

    def pieces(self) -> Iterator[Tensor]:
        values, scales = self.sources
        first, step = self.rows
        for expert in range(self.shape[0]):
            pairs = values.take(np.array(expert)).data.reshape(values.shape[1:])[first::step]
            exponents = scales.take(np.array(expert)).data.reshape(scales.shape[1:])[first::step, :, None]
            # Here a byte has two neighbours. In GGUF it has values i and i + 16.
            nibbles = np.stack([pairs & 15, pairs >> 4], axis=-1).reshape(*pairs.shape[:2], 2, -1)
            blocks = np.concatenate([exponents, nibbles[:, :, 0] | nibbles[:, :, 1] << 4], axis=-1)
            yield Tensor(values.name, self.type, self.shape[1:], blocks.ravel())
