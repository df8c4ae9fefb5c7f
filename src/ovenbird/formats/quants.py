"""Every block type as small integers, scales and minimums: value = scale * integer - minimum, exactly.

A type is one function here. Its parameters are the block's fields, in the order and with the NumPy types that its
decorator lists, each as an array [blocks, items]. Integer results may wrap around: they are read as int8.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from ovenbird.formats.grouped import GROUPED, Grouped
from ovenbird.formats.tensor import BLOCK_SIZES, Tensor, TensorType


class Parts(NamedTuple):
    """A quantised matrix, taken apart.

    `integers` is [rows, groups, group size]: int8, or uint8 where they reach 255. `scales` and `minimums` are float32
    [rows, groups].
    """

    integers: ndarray
    scales: ndarray
    minimums: ndarray | None = None


@dataclass(frozen=True)
class BlockFormat:
    """A block-quantised type. `group` values share a scale, and their integers run from `low` to `high`."""

    group: int
    low: int
    high: int
    layout: np.dtype
    unpack: Callable[..., Parts]


FORMATS: dict[TensorType, BlockFormat] = {}
FP8_TYPES = (TensorType.F8_E4M3, *(TensorType[name] for name, each in GROUPED.items() if each.family == "FP8"))
FLOAT_TYPES = (TensorType.F32, TensorType.F16, TensorType.BF16)
# The bytes of a block on the cpu backend, for the types that it recodes into more than their file has.
_PACKED_BLOCK_BYTES = {"IQ1_S": 54, "IQ1_M": 58, "IQ2_XXS": 70, "IQ2_XS": 78, "IQ3_XXS": 102, "TQ1_0": 66}


def split_blocks(tensor: Tensor, group: int | None = None) -> Parts:
    """The parts of a tensor of any type in `FORMATS`. `group=16` repeats the scales of a type with groups of 32.

    It needs a few bytes for each weight, so give it a large tensor in pieces (`Tensor.slice_rows`).
    """
    block_format = FORMATS[tensor.type]
    blocks = tensor.data.view(block_format.layout)
    group = group or block_format.group
    fields = (blocks[name] for name in block_format.layout.names or ())
    integers, scales, minimums = block_format.unpack(
        *(f.astype(np.float32) if f.dtype.kind == "f" else f for f in fields)
    )

    def per_group(values: ndarray) -> ndarray:
        values = values.reshape(tensor.rows, -1)
        return values.repeat(tensor.shape[-1] // group // values.shape[1], axis=1)

    element = np.uint8 if block_format.high > 127 else np.int8
    integers = np.array(integers.view(element), copy=None, order="C").reshape(tensor.rows, -1, group)
    return Parts(integers, per_group(scales), None if minimums is None else per_group(minimums))


def loaded_bytes(tensor: Tensor) -> int:
    """The memory that a weight takes on the cpu backend."""
    values, size = BLOCK_SIZES[tensor.type]
    return math.prod(tensor.shape) // values * _PACKED_BLOCK_BYTES.get(tensor.type.name, size)


def _block(name: str, fields: str, group: int, low: int, high: int) -> Callable[[Callable[..., Parts]], None]:
    def register(unpack: Callable[..., Parts]) -> None:
        layout = np.dtype([("", f"<{field[-2:]}", (int(field[:-2] or 1),)) for field in fields.split()])
        FORMATS[TensorType[name]] = BlockFormat(group, low, high, layout, unpack)

    return register


def _bits(words: ndarray, width: int, run: int = 1, count: int | None = None) -> ndarray:
    """The `width`-bit fields of the words: the lowest field of each of `run` words, then the next, and so on."""
    count = count or 8 * words.itemsize // width
    if (width, run, words.itemsize) == (1, 1, 1):
        return np.unpackbits(words, axis=1, bitorder="little")
    runs = np.ascontiguousarray(words).reshape(len(words), -1, run)
    fields = [runs >> width * index & (1 << width) - 1 for index in range(count)]
    return np.stack(fields, axis=2).reshape(len(words), -1)


def _times(d: ndarray, factors: ndarray) -> ndarray:
    return d * factors.astype(np.float32)


@cache
def codebook_values(name: str) -> ndarray:
    """An IQ type's codebook, as int8 [entries, values]."""
    import gguf  # slow to import: see tensor.py

    codec = getattr(gguf.quants, name)
    codec.init_grid()
    return codec.grid.reshape(codec.grid_shape).astype(np.int8)


def _signed(grid: str, entries: ndarray, signs: ndarray) -> ndarray:
    """Codebook entries, negated where a bit of the bytes `signs` is set."""
    magnitudes = codebook_values(grid).take(entries, axis=0).reshape(len(entries), -1)
    return magnitudes * (1 - 2 * _bits(signs, 1).view(np.int8))


def _with_parity(sevens: ndarray) -> ndarray:
    """Seven sign bits imply the eighth: the number of negative values is even."""
    sevens = sevens.astype(np.uint8)
    return sevens | np.bitwise_count(sevens) << 7


def _shifted(entries: ndarray, down: ndarray) -> ndarray:
    """IQ1's entries of -1, 0 and 1, each group moved up or down by an eighth, in eighths."""
    eighths = 8 * codebook_values("IQ1_S").take(entries, axis=0).reshape(*down.shape, -1)
    return eighths + (1 - 2 * down.astype(np.int8))[..., None]


def _k_parts(integers: ndarray, d: ndarray, dmin: ndarray, packed: ndarray) -> Parts:
    """Twelve bytes hold eight scales and eight minimums of six bits."""
    first = (packed[:, :8] & 63).reshape(-1, 2, 4)
    second = (_bits(packed[:, 8:], 4, 4) | packed[:, :8] >> 6 << 4).reshape(-1, 2, 4)
    factors = np.concatenate([first, second], axis=2)
    return Parts(integers, _times(d, factors[:, 0]), _times(dmin, factors[:, 1]))


def _trits(packed: ndarray, count: int) -> ndarray:
    """Base-3 digits of bytes that are fractions of 256, the most significant of each byte first."""
    return np.hstack([(packed * 3**digit).astype(np.uint16) * 3 >> 8 for digit in range(count)]).astype(np.uint8)


IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
FP4_LEVELS = tuple(sign * doubled for sign in (1, -1) for doubled in (0, 1, 2, 3, 4, 6, 8, 12))
_IQ4_VALUES = np.array(IQ4_LEVELS, np.int8)
_FP4_VALUES = np.array(FP4_LEVELS, np.int8)


@_block("Q8_0", "f2 32i1", 32, -128, 127)
def _(d: ndarray, values: ndarray) -> Parts:
    return Parts(values, d)


@_block("Q4_0", "f2 16u1", 32, -8, 7)
def _(d: ndarray, low: ndarray) -> Parts:
    return Parts(_bits(low, 4, 16) - 8, d)


@_block("Q4_1", "f2 f2 16u1", 32, 0, 15)
def _(d: ndarray, offset: ndarray, low: ndarray) -> Parts:
    return Parts(_bits(low, 4, 16), d, -offset)


@_block("Q5_0", "f2 4u1 16u1", 32, -16, 15)
def _(d: ndarray, high: ndarray, low: ndarray) -> Parts:
    return Parts(_bits(low, 4, 16) + 16 * _bits(high, 1) - 16, d)


@_block("Q5_1", "f2 f2 4u1 16u1", 32, 0, 31)
def _(d: ndarray, offset: ndarray, high: ndarray, low: ndarray) -> Parts:
    return Parts(_bits(low, 4, 16) + 16 * _bits(high, 1), d, -offset)


@_block("Q2_K", "16u1 64u1 f2 f2", 16, 0, 3)
def _(factors: ndarray, low: ndarray, d: ndarray, dmin: ndarray) -> Parts:
    return Parts(_bits(low, 2, 32), _times(d, factors & 15), _times(dmin, factors >> 4))


@_block("Q3_K", "32u1 64u1 8u1 4u1 f2", 16, -4, 3)
def _(high: ndarray, low: ndarray, factor_low: ndarray, factor_high: ndarray, d: ndarray) -> Parts:
    factors = _bits(factor_low, 4, 8) + 16 * _bits(factor_high, 2, 4) - 32
    return Parts(_bits(low, 2, 32) + 4 * _bits(high, 1, 32) - 4, _times(d, factors.view(np.int8)))


@_block("Q4_K", "f2 f2 12u1 128u1", 32, 0, 15)
def _(d: ndarray, dmin: ndarray, factors: ndarray, low: ndarray) -> Parts:
    return _k_parts(_bits(low, 4, 32), d, dmin, factors)


@_block("Q5_K", "f2 f2 12u1 32u1 128u1", 32, 0, 31)
def _(d: ndarray, dmin: ndarray, factors: ndarray, high: ndarray, low: ndarray) -> Parts:
    return _k_parts(_bits(low, 4, 32) + 16 * _bits(high, 1, 32), d, dmin, factors)


@_block("Q6_K", "128u1 64u1 16i1 f2", 16, -32, 31)
def _(low: ndarray, high: ndarray, factors: ndarray, d: ndarray) -> Parts:
    return Parts(_bits(low, 4, 64) + 16 * _bits(high, 2, 32) - 32, _times(d, factors))


@_block("IQ4_NL", "f2 16u1", 32, -127, 113)
def _(d: ndarray, codes: ndarray) -> Parts:
    return Parts(_IQ4_VALUES[_bits(codes, 4, 16)], d)


@_block("IQ4_XS", "f2 2u1 4u1 128u1", 32, -127, 113)
def _(d: ndarray, factor_high: ndarray, factor_low: ndarray, codes: ndarray) -> Parts:
    factors = _bits(factor_low, 4) + 16 * _bits(factor_high, 2) - 32
    return Parts(_IQ4_VALUES[_bits(codes, 4, 16)], _times(d, factors.view(np.int8)))


@_block("MXFP4", "u1 16u1", 32, -12, 12)
def _(exponent: ndarray, codes: ndarray) -> Parts:
    return Parts(_FP4_VALUES[_bits(codes, 4, 16)], np.ldexp(np.float32(1), exponent.astype(np.int32) - 128))


@_block("NVFP4", "4u1 32u1", 16, -12, 12)
def _(scales: ndarray, codes: ndarray) -> Parts:
    """A scale is an 8-bit float with no sign. ggml reads its NaN as 0."""
    from gguf.quants import NVFP4  # slow to import: see tensor.py

    return Parts(_FP4_VALUES[_bits(codes, 4, 8)], NVFP4.ue4m3_to_fp32(scales).astype(np.float32))


@_block("Q1_0", "f2 16u1", 32, -1, 1)
def _(d: ndarray, signs: ndarray) -> Parts:
    return Parts(2 * _bits(signs, 1) - 1, d)


@_block("Q2_0", "f2 16u1", 32, -1, 2)
def _(d: ndarray, low: ndarray) -> Parts:
    return Parts(_bits(low, 2) - 1, d)


@_block("TQ1_0", "32u1 16u1 4u1 f2", 32, -1, 1)
def _(first: ndarray, second: ndarray, third: ndarray, d: ndarray) -> Parts:
    return Parts(np.hstack([_trits(first, 5), _trits(second, 5), _trits(third, 4)]) - 1, d)


@_block("TQ2_0", "64u1 f2", 32, -1, 2)
def _(low: ndarray, d: ndarray) -> Parts:
    return Parts(_bits(low, 2, 32) - 1, d)


@_block("IQ1_S", "f2 32u1 8u2", 32, -9, 9)
def _(d: ndarray, low: ndarray, words: ndarray) -> Parts:
    entries = low | _bits(words, 3, count=4) << 8
    return Parts(_shifted(entries, words >> 15), _times(d / 8, 2 * (words >> 12 & 7) + 1))


@_block("IQ1_M", "32u1 16u1 4u2", 16, -9, 9)
def _(low: ndarray, high: ndarray, words: ndarray) -> Parts:
    nibbles = _bits(high, 4).astype(np.uint16)
    d_bits = sum(words[:, index, None] >> 12 << 4 * index for index in range(4))  # spread over the words' top nibbles
    d = np.asarray(d_bits).view(np.float16).astype(np.float32)
    return Parts(_shifted(low | (nibbles & 7) << 8, nibbles >> 3), _times(d / 8, 2 * _bits(words, 3, count=4) + 1))


@_block("IQ2_XXS", "f2 16u4", 32, -43, 43)
def _(d: ndarray, words: ndarray) -> Parts:
    entries = _bits(words[:, ::2], 8)
    tails = words[:, 1::2]
    signs = _with_parity(_bits(tails, 7))
    return Parts(_signed("IQ2_XXS", entries, signs), _times(d / 8, 2 * (tails >> 28) + 1))


@_block("IQ2_XS", "f2 32u2 8u1", 16, -43, 43)
def _(d: ndarray, words: ndarray, factors: ndarray) -> Parts:
    return Parts(_signed("IQ2_XS", words & 511, _with_parity(words >> 9)), _times(d / 8, 2 * _bits(factors, 4) + 1))


@_block("IQ2_S", "f2 32u1 32u1 8u1 8u1", 16, -43, 43)
def _(d: ndarray, low: ndarray, signs: ndarray, high: ndarray, factors: ndarray) -> Parts:
    entries = low | _bits(high, 2).astype(np.uint16) << 8
    return Parts(_signed("IQ2_S", entries, signs), _times(d / 8, 2 * _bits(factors, 4) + 1))


@_block("IQ3_XXS", "f2 64u1 8u4", 32, -62, 62)
def _(d: ndarray, entries: ndarray, tails: ndarray) -> Parts:
    return Parts(_signed("IQ3_XXS", entries, _with_parity(_bits(tails, 7))), _times(d / 4, 2 * (tails >> 28) + 1))


@_block("IQ3_S", "f2 64u1 8u1 32u1 4u1", 32, -15, 15)
def _(d: ndarray, low: ndarray, high: ndarray, signs: ndarray, factors: ndarray) -> Parts:
    entries = low | _bits(high, 1).astype(np.uint16) << 8
    return Parts(_signed("IQ3_S", entries, signs), _times(d, 2 * _bits(factors, 4) + 1))


def _register(grouped: Grouped) -> None:
    @_block(grouped.name, f"{grouped.size}u1", grouped.group, 0, (1 << grouped.bits) - 1)
    def _(blocks: ndarray) -> Parts:
        return Parts(*grouped.split(blocks))


for _grouped in GROUPED.values():
    if _grouped.family != "FP8":
        _register(_grouped)

WEIGHT_TYPES = frozenset({*FLOAT_TYPES, *FP8_TYPES, *FORMATS})  # those that backends run
