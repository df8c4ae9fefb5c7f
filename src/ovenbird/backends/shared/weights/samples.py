"""Random weights of any type, with which kernels are checked."""

import math

import numpy as np

from ovenbird.formats.tensor import BLOCK_SIZES, Tensor, TensorType


def random_tensor(kind: TensorType, shape: tuple[int, ...], random: np.random.Generator, largest: float = 10) -> Tensor:
    """Random bytes, kept to the blocks whose values are of an ordinary size."""
    values, size = BLOCK_SIZES[kind]
    blocks = random.integers(0, 256, (4096, size), np.uint8)
    if kind == TensorType.NVFP4:  # four scales of about one size, and none of them NaN
        blocks[:, :4] = (blocks[:, :1] & 0x78 | blocks[:, :4] & 7) % 0x7F
    with np.errstate(all="ignore"):
        peaks = np.abs(Tensor("", kind, (len(blocks), values), blocks.ravel()).to_array()).max(axis=1)
    chosen = random.choice(blocks[(peaks > largest / 100) & (peaks < largest)], math.prod(shape) // values)
    return Tensor("random", kind, shape, chosen.ravel())
