"""What the formats share: from a matrix's codes and scales to a tensor of the block type that holds them."""

import math
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from ovenbird.formats.checkpoint import Entries, Entry
from ovenbird.formats.derived import Derived, ReadRows, derived, widened
from ovenbird.formats.fields import Fields
from ovenbird.formats.grouped import BITS, GROUPED, Family
from ovenbird.formats.tensor import BLOCK_SIZES, Tensor, TensorType

# Takes the entries that make up quantised matrices, and any that only serve to round activations. Returns the matrices.
Scheme = Callable[[Entries], dict[str, Tensor]]

ADVICE = "docs/formats.md lists what is; otherwise use the original checkpoint, or a GGUF"
INTEGER_GROUP = 16  # of which a group's size must be a multiple
FP8_GROUP = 32


class Codes(NamedTuple):
    """Some rows of a matrix: a uint8 code for each weight, and a word for each group, as `formats.grouped` has it."""

    codes: ndarray
    words: ndarray


ReadCodes = Callable[[slice], Codes]


def grouped_matrix(
    source: Entry,
    shape: tuple[int, ...],
    family: Family,
    bits: int,
    group: int,
    open: Callable[[], ReadCodes],
    order: ndarray | None = None,
) -> Derived:
    """A matrix in which `group` adjacent columns share a word, once they are put in `order`.

    It takes the type with the widest groups that fits. Rows that no whole number of blocks would hold become floats.
    """
    columns = shape[-1]
    kinds = [kind for kind in GROUPED.values() if (kind.family, kind.bits) == (family, bits)]
    kinds = [kind for kind in kinds if group % kind.group == 0 or group >= columns]
    if not kinds:
        raise source.unsupported(f"has {bits}-bit weights in groups of {group}")
    kind = next((kind for kind in kinds if columns % kind.values == 0), kinds[0])
    padding = -columns % kind.values
    sources = np.arange(0, columns + padding, kind.group).clip(max=columns - 1) // group

    def open_blocks() -> ReadRows:
        read = open()

        def blocks(rows: slice) -> ndarray:
            codes, words = read(rows)
            codes = codes if order is None else codes.take(order, axis=1)
            return kind.join(np.pad(codes, ((0, 0), (0, padding))) if padding else codes, words.take(sources, axis=1))

        return blocks

    orders = None if order is None else np.append(order, range(columns, columns + padding)).astype(np.int32)[None]
    matrix = derived(source.name, TensorType[kind.name], (*shape[:-1], columns + padding), open_blocks, orders=orders)
    return widened(matrix, columns) if padding else matrix


def fp4_matrix(pairs: Entry, scales: Entry, factor: float = 1) -> Tensor:
    """Two 4-bit floats to a byte, the first below. With an 8-bit float for each 16 it is NVFP4, else MXFP4."""
    rows = pairs.matrix_shape[0]
    columns = 2 * pairs.row_bytes
    group = 16 if scales.shape == (rows, columns // 16) else 32
    scales.expect(("F8_E4M3", "U8") if group == 16 else ("U8", "F8_E8M0"), rows, columns / group)
    kind = TensorType.NVFP4 if group == 16 else TensorType.MXFP4
    values = BLOCK_SIZES[kind][0]
    padding = -columns % values

    def blocks(chosen: slice) -> ndarray:
        codes = np.pad(unpack(pairs.read(chosen), 4), ((0, 0), (0, padding)))
        eights = codes.view("<u8").reshape(-1, 2, group // 16)
        nibbles = eights[:, 0] | eights[:, 1] << 4  # ggml pairs each weight with the one half a group further on
        heads = np.pad(scales.read(chosen).view(np.uint8), ((0, 0), (0, padding // group)))
        return np.hstack([heads.reshape(-1, values // group), nibbles.view(np.uint8).reshape(-1, values // 2)])

    factors = None if factor == 1 else np.array([factor], np.float32)
    matrix = derived(pairs.name, kind, (rows, columns + padding), lambda: blocks, factors)
    return widened(matrix, columns) if padding else matrix


def unpack(words: ndarray, bits: int) -> ndarray:
    """Each row of words is a stream of numbers with so many `bits`, lowest bit first. Returns them as uint8."""
    stream = np.ascontiguousarray(words).view(np.uint8)
    if bits == 8:
        return stream
    # Eight numbers fill `bits` bytes. They are read as one integer, whose halves are moved apart three times.
    rows, size = stream.shape
    count = -(-size // bits)
    padded = np.pad(stream, ((0, 0), (0, count * bits + 8 - size)))
    spread = np.ndarray((rows, count), "<u8", padded, strides=(padded.shape[1], bits))
    for numbers, each_part in ((4, 1), (2, 1 << 32 | 1), (1, 0x0001000100010001)):
        mask = ((1 << numbers * bits) - 1) * each_part
        spread = spread & mask | (spread >> numbers * bits & mask) << 8 * numbers
    return spread.view(np.uint8)[:, : 8 * size // bits]


def group_size(scales: Entry, length: int, groups: int, stated: Iterable[int]) -> int:
    """Of the `groups` into which a `length` is cut. The last one may be short, if the settings have `stated` a size."""
    for size in (*stated, length // groups if length % groups == 0 else 0):
        if size > 0 and math.ceil(length / size) == groups:
            return size
    raise scales.damaged(f"has {groups} scales for {length} weights")


def read_bits(settings: Fields, key: str, known: Collection[int] = BITS) -> int:
    if (bits := settings.count(key)) not in known:
        raise settings.unsupported(f"{settings.prefix}{key} = {bits}", f"use one of {', '.join(map(str, known))} bits")
    return bits


def read_group(settings: Fields, key: str, multiple: int) -> int:
    """The size of a group, or -1 for a whole row."""
    size = settings.count(key, -1, least=-1)
    if size > 0 and size % multiple:
        raise settings.unsupported(f"{settings.prefix}{key} = {size}", f"a group must be a multiple of {multiple}")
    return size
