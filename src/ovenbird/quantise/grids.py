"""The block types that can be made: the values that each can hold, and its bytes. `formats/quants.py` reads them."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from ovenbird.backends.cpu.kernels.rounding import PANEL_ROWS, Grid
from ovenbird.formats.quants import FORMATS, IQ4_LEVELS
from ovenbird.formats.tensor import TensorType


class Blocks(NamedTuple):
    """Rounded blocks, taken apart. Each array is [blocks, items, rows of a panel].

    `levels` are bytes, which wrap around. `scales` and `minimums` are a K type's factors, as such bytes too, and else
    the floats themselves. `d` and `dmin` are their units.
    """

    levels: ndarray
    scales: ndarray
    minimums: ndarray
    d: ndarray
    dmin: ndarray


Fields = tuple[ndarray, ...]
GRIDS: dict[TensorType, Grid] = {}
_PACKERS: dict[TensorType, Callable[[Blocks], Fields]] = {}
_IQ4_CODES = np.zeros(256, np.uint8)
_IQ4_CODES[list(IQ4_LEVELS)] = range(16)


def pack(kind: TensorType, levels: ndarray, factors: ndarray, units: ndarray) -> ndarray:
    """The bytes [rows, row's bytes] of the results of `RoundPanels`, whose first axis is the panel."""
    grid = GRIDS[kind]
    panels = len(levels)
    factors = factors.reshape(-1, grid.groups, 2, PANEL_ROWS)
    if grid.factors:
        factors = factors.astype(np.int8).view(np.uint8)
    units = units.reshape(-1, 2, PANEL_ROWS)
    levels = levels.view(np.uint8).reshape(len(units), -1, PANEL_ROWS)
    fields = _PACKERS[kind](Blocks(levels, factors[:, :, 0], factors[:, :, 1], units[:, :1], units[:, 1:]))
    layout = FORMATS[kind].layout
    packed = np.empty((panels, PANEL_ROWS, len(units) // panels), layout)
    for name, field in zip(layout.names or (), fields, strict=True):
        packed[name] = field.reshape(panels, -1, *field.shape[1:]).transpose(0, 3, 1, 2)
    return packed.view(np.uint8).reshape(panels * PANEL_ROWS, -1)


def _type(name: str, grid: Grid) -> Callable[[Callable[[Blocks], Fields]], None]:
    """Register a function that gives a block's fields in the order of its layout."""

    def register(packer: Callable[[Blocks], Fields]) -> None:
        GRIDS[TensorType[name]] = grid
        _PACKERS[TensorType[name]] = packer

    return register


def _bytes(codes: ndarray, width: int, run: int = 1) -> ndarray:
    """The low `width` bits of each code. They fill the lowest field of each of `run` bytes, then the next."""
    fields = codes.reshape(len(codes), -1, 8 // width, run * PANEL_ROWS) & (1 << width) - 1
    packed = fields[:, :, 0]
    for index in range(1, 8 // width):
        packed = packed | fields[:, :, index] * (1 << width * index)
    return packed.reshape(len(codes), -1, PANEL_ROWS)


def _six_bit_factors(blocks: Blocks) -> ndarray:
    """Eight scales and eight minimums in twelve bytes."""
    first = np.hstack([blocks.scales[:, :4], blocks.minimums[:, :4]])
    second = np.hstack([blocks.scales[:, 4:], blocks.minimums[:, 4:]])
    return np.hstack([first | second >> 4 << 6, _bytes(second, 4, 4)])


@_type("Q8_0", Grid(range(-127, 128)))  # some processors' products cannot take -128
def _(blocks: Blocks) -> Fields:
    return blocks.scales, blocks.levels.view(np.int8)


@_type("Q4_0", Grid(range(-8, 8)))
def _(blocks: Blocks) -> Fields:
    return blocks.scales, _bytes(blocks.levels + 8, 4, 16)


@_type("Q4_1", Grid(range(16), has_minimum=True))
def _(blocks: Blocks) -> Fields:
    return blocks.scales, -blocks.minimums, _bytes(blocks.levels, 4, 16)


@_type("Q5_0", Grid(range(-16, 16)))
def _(blocks: Blocks) -> Fields:
    codes = blocks.levels + 16
    return blocks.scales, _bytes(codes >> 4, 1), _bytes(codes, 4, 16)


@_type("Q5_1", Grid(range(32), has_minimum=True))
def _(blocks: Blocks) -> Fields:
    return blocks.scales, -blocks.minimums, _bytes(blocks.levels >> 4, 1), _bytes(blocks.levels, 4, 16)


@_type("Q2_K", Grid(range(4), group=16, factors=range(16), has_minimum=True))
def _(blocks: Blocks) -> Fields:
    return blocks.scales | blocks.minimums << 4, _bytes(blocks.levels, 2, 32), blocks.d, blocks.dmin


@_type("Q3_K", Grid(range(-4, 4), group=16, factors=range(-32, 32)))
def _(blocks: Blocks) -> Fields:
    codes = blocks.levels + 4
    factors = blocks.scales + 32
    return _bytes(codes >> 2, 1, 32), _bytes(codes, 2, 32), _bytes(factors, 4, 8), _bytes(factors >> 4, 2, 4), blocks.d


@_type("Q4_K", Grid(range(16), factors=range(64), has_minimum=True))
def _(blocks: Blocks) -> Fields:
    return blocks.d, blocks.dmin, _six_bit_factors(blocks), _bytes(blocks.levels, 4, 32)


@_type("Q5_K", Grid(range(32), factors=range(64), has_minimum=True))
def _(blocks: Blocks) -> Fields:
    codes = blocks.levels
    return blocks.d, blocks.dmin, _six_bit_factors(blocks), _bytes(codes >> 4, 1, 32), _bytes(codes, 4, 32)


@_type("Q6_K", Grid(range(-32, 32), group=16, factors=range(-128, 128)))
def _(blocks: Blocks) -> Fields:
    codes = blocks.levels + 32
    return _bytes(codes, 4, 64), _bytes(codes >> 4, 2, 32), blocks.scales.view(np.int8), blocks.d


@_type("IQ4_NL", Grid(IQ4_LEVELS))
def _(blocks: Blocks) -> Fields:
    return blocks.scales, _bytes(_IQ4_CODES.take(blocks.levels), 4, 16)


@_type("IQ4_XS", Grid(IQ4_LEVELS, factors=range(-32, 32)))
def _(blocks: Blocks) -> Fields:
    factors = blocks.scales + 32
    return blocks.d, _bytes(factors >> 4, 2), _bytes(factors, 4), _bytes(_IQ4_CODES.take(blocks.levels), 4, 16)
