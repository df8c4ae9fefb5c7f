"""Block types of Ovenbird's own, which hold exactly what quantised checkpoints have. They occur only in the cache.

A block has a word of 32 bits for each of its groups, and then its codes. The family says what they mean:

    INT            scale * (code - zero point)    a float32, whose lowest byte gives way to the zero point
    AFFINE_F16     scale * code + bias            two float16s
    AFFINE_BF16    scale * code + bias            two bfloat16s
    FP8            scale * e4m3(code)             a float32

Codes are cut into planes of 8, 4, 2 or 1 bits, lowest bits first. A word of a plane has four adjacent columns in its
four bytes, and the next fours in the higher bits of the same bytes.
"""

from functools import reduce
from operator import or_
from typing import Literal, NamedTuple

import numpy as np
from numpy import ndarray

Family = Literal["INT", "AFFINE_F16", "AFFINE_BF16", "FP8"]

BITS = (2, 3, 4, 5, 6, 8)
_LEAST_BLOCK = 32  # the columns that kernels take at a time
_EACH_BYTE = 0x01010101


class Plane(NamedTuple):
    """`width` bits of each code, from its bit `low`."""

    low: int
    width: int


class Grouped(NamedTuple):
    """A type whose codes have so many `bits`, and in which `group` adjacent weights share a word."""

    family: Family
    bits: int
    group: int

    @property
    def name(self) -> str:
        family, _, floats = self.family.partition("_")
        return "_".join(filter(None, [f"{family.removesuffix('8')}{self.bits}", f"G{self.group}", floats]))

    @property
    def values(self) -> int:
        """Those in a block."""
        return max(self.group, _LEAST_BLOCK)

    @property
    def size(self) -> int:
        """The bytes of a block."""
        return 4 * self.values // self.group + self.values * self.bits // 8

    @property
    def planes(self) -> list[Plane]:
        widths = [width for width in (8, 4, 2, 1) if self.bits & width]
        return [Plane(sum(widths[:index]), width) for index, width in enumerate(widths)]

    def join(self, codes: ndarray, words: ndarray) -> ndarray:
        """The flat blocks of uint8 `codes`, and of a uint32 word for each of their groups."""
        quads = np.ascontiguousarray(codes).reshape(-1).view("<u4")
        fields = [words]
        for low, width in self.planes:
            bits = quads >> low & ((1 << width) - 1) * _EACH_BYTE
            count = 8 // width
            fields.append(reduce(or_, (bits[index::count] << index * width for index in range(count))))
        blocks = codes.size // self.values
        return np.hstack([field.reshape(blocks, -1) for field in fields]).reshape(-1).view(np.uint8)

    def split(self, data: ndarray) -> tuple[ndarray, ndarray, ndarray]:
        """The codes [groups, group], scales and minimums [groups, 1] of blocks: value = scale * code - minimum."""
        blocks = np.ascontiguousarray(data).reshape(-1, self.size).view("<u4")
        first = self.values // self.group
        quads = np.zeros(len(blocks) * self.values // 4, np.uint32)
        for low, width in self.planes:
            start = first + self.values * low // 32
            words = blocks[:, start : start + self.values * width // 32].ravel()
            count = 8 // width
            for index in range(count):
                quads[index::count] |= (words >> index * width & ((1 << width) - 1) * _EACH_BYTE) << low
        return quads.view(np.uint8).reshape(-1, self.group), *self._scaling(blocks[:, :first].reshape(-1, 1).copy())

    def dequantise(self, data: ndarray) -> ndarray:
        codes, scales, minimums = self.split(data)
        return scales * (E4M3[codes] if self.family == "FP8" else codes) - minimums

    def _scaling(self, words: ndarray) -> tuple[ndarray, ndarray]:
        if self.family == "FP8":
            return words.view(np.float32), np.zeros(words.shape, np.float32)
        if self.family == "INT":
            scales = (words & 0xFFFFFF00).view(np.float32)
            return scales, scales * (words & 255).astype(np.float32)
        pairs = words.view(np.float16).astype(np.float32) if self.family == "AFFINE_F16" else from_bfloat16(words)
        return pairs[:, :1], -pairs[:, 1:]


def integer_words(scales: ndarray, zero_points: ndarray | int) -> ndarray:
    """The words of an INT type. They hold a float16 or bfloat16 scale exactly, and a float32 one within 0.002%."""
    return np.ascontiguousarray(scales, np.float32).view(np.uint32) + 0x80 & 0xFFFFFF00 | zero_points


def from_bfloat16(data: ndarray) -> ndarray:
    return (data.view("<u2").astype(np.uint32) << 16).view(np.float32)


def _e4m3_values() -> ndarray:
    exponents, fractions = np.divmod(np.arange(128), 8)
    magnitudes = np.ldexp(np.where(exponents, 8 + fractions, 2 * fractions), exponents - 10)
    magnitudes[-1] = np.nan
    return np.concatenate([magnitudes, -magnitudes]).astype(np.float32)


E4M3 = _e4m3_values()  # of each byte: a sign, four bits of exponent and three of fraction
_AFFINE: tuple[Family, ...] = ("AFFINE_F16", "AFFINE_BF16")
_ALL = (
    *(Grouped("INT", bits, group) for bits in BITS for group in (128, 64, 32, 16)),
    *(Grouped(family, bits, group) for family in _AFFINE for bits in BITS for group in (128, 64, 32)),
    *(Grouped("FP8", 8, group) for group in (128, 64, 32)),
)
GROUPED = {each.name: each for each in _ALL}  # the widest group of each kind comes first
