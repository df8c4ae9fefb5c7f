"""FP8, compressed-tensors and ModelOpt. They spell their settings differently, and their tensors nearly alike.

weight           FP8 or int8 [out, in]; in ModelOpt also pairs of 4-bit floats
weight_packed    in compressed-tensors: a stream of integers for each row, or pairs of 4-bit floats
weight_scale     one for the matrix, or for each row, each group in a row, or each block of rows and columns
"""

import math
import re
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from ovenbird.formats.checkpoint import FLOAT_KINDS, Entries, Entry
from ovenbird.formats.fields import Fields
from ovenbird.formats.grouped import BITS, integer_words
from ovenbird.formats.quantised.gptq import sorted_groups
from ovenbird.formats.quantised.matrices import (
    ADVICE,
    FP8_GROUP,
    INTEGER_GROUP,
    Codes,
    ReadCodes,
    Scheme,
    fp4_matrix,
    group_size,
    grouped_matrix,
    read_bits,
    read_group,
    unpack,
)
from ovenbird.formats.tensor import Tensor

_FORMATS = (
    *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized"),
)
_STRATEGIES = ("tensor", "channel", "group", "tensor_group", "block")
_ALGORITHMS = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "MXFP8", "NVFP4", "W4A16_NVFP4", "W8A16")
_SCALE_ENDINGS = ("_scale_inv", "_scale", "_weight_scale")  # despite its name, the first multiplies too
_FOR_ACTIVATIONS = re.compile(
    r""".+(\.|_proj_)(input|input_global|output|activation)_(scale|zero_point)  # of a matrix, or of a stack of experts
      | .+(attn|proj|mixer)\.(q|k|v|kv)_(scale|zero_point)                      # of attention
      | .+_proj\.[kv]_bias
    """,
    re.VERBOSE,
)


class _Stated(NamedTuple):
    """The sizes that the settings name. Each matrix's shapes say which are its own."""

    bits: tuple[int, ...] = ()
    blocks: tuple[tuple[int, int], ...] = ()  # the rows and columns that share a scale


def fp8(settings: Fields) -> Scheme:
    settings.choice("fmt", ("e4m3",), "e4m3")
    blocks = (_read_block(settings, "weight_block_size"),) if "weight_block_size" in settings else ()
    return partial(_take_all, _Stated(blocks=blocks))


def modelopt(settings: Fields) -> Scheme:
    if "quantization" in settings:  # as hf_quant_config.json has it
        settings = settings.section("quantization")
    parts = [settings]
    if dict(settings.items()).get("quant_algo") == "MIXED_PRECISION":
        layers = settings.section("quantized_layers")
        parts = [layers.section(name) for name, _ in layers.items()]
    for part in parts:
        if "quant_algo" in part:  # without it, only the KV cache is quantised
            part.choice("quant_algo", _ALGORITHMS)
        part.refuse("pre_quant_scale")
    return partial(_take_all, _Stated(blocks=((128, 128),)))


def compressed_tensors(settings: Fields) -> Scheme:
    settings.refuse("transform_config", "moe_sparsity_config")
    settings.section("sparsity_config").choice("format", ("dense",), "dense")
    groups = settings.section("config_groups")
    bits = []
    blocks = []
    for group in (groups.section(name) for name, _ in groups.items()):
        if "weights" not in group:
            continue
        if dict(settings.items()).get("format") != "mixed-precision" or "format" in group:
            (group if "format" in group else settings).choice("format", _FORMATS)
        weights = group.section("weights")
        is_float = weights.choice("type", ("int", "float"), "int") == "float"
        if is_float and not weights.flag("symmetric", True):
            raise weights.unsupported(f"{weights.prefix}symmetric = false for floats", ADVICE)
        bits.append(read_bits(weights, "num_bits", (4, 8) if is_float else BITS))
        if weights.choice("strategy", _STRATEGIES, "group") == "block":
            blocks.append(_read_block(weights, "block_structure"))
        else:
            is_fp8 = is_float and bits[-1] == 8
            blocks.append((1, read_group(weights, "group_size", FP8_GROUP if is_fp8 else INTEGER_GROUP)))
    return partial(_take_all, _Stated(tuple(bits), tuple(blocks)))


def _read_block(settings: Fields, key: str) -> tuple[int, int]:
    rows, columns = settings.counts(key, 2)
    if not rows or not columns or columns % FP8_GROUP:
        advice = f"a block's width must be a multiple of {FP8_GROUP}"
        raise settings.unsupported(f"{settings.prefix}{key} = {[rows, columns]}", advice)
    return rows, columns


def _take_all(stated: _Stated, entries: Entries) -> dict[str, Tensor]:
    for name in list(filter(_FOR_ACTIVATIONS.fullmatch, entries)):
        del entries[name]
    matrices = {}
    for name in entries.stems("_packed"):
        weights = entries.take(f"{name}_packed")
        scales = entries.take(f"{name}_scale")
        if weights.kind == "U8":
            matrices[name] = fp4_matrix(weights, scales, 1 / _factor(entries.pop(f"{name}_global_scale", None)))
        else:
            matrices[name] = _packed_integers(entries, name, weights, scales, stated)
    for name in [name for name, entry in entries.items() if entry.kind in ("F8_E4M3", "I8", "U8")]:
        ending = next((ending for ending in _SCALE_ENDINGS if name + ending in entries), None)
        if ending is None:
            continue
        weights = entries.take(name)
        scales = entries.take(name + ending)
        if weights.kind == "U8":
            matrices[name] = fp4_matrix(weights, scales, _factor(entries.pop(f"{name}{ending}_2", None)))
        else:
            matrices[name] = _bytes(entries, name, weights, scales, stated)
    return matrices


def _factor(entry: Entry | None) -> float:
    if entry is None:
        return 1
    factor = float(entry.expect(FLOAT_KINDS, *[1] * len(entry.shape)).floats().item())
    if not 0 < factor < math.inf:
        raise entry.damaged(f"is {factor}")
    return factor


class _Scales:
    """The scales of a matrix or a stack of them, or its zero points, as a grid over its rows and columns."""

    def __init__(self, entry: Entry, shape: tuple[int, ...], stated: _Stated) -> None:
        *stack, self._rows, columns = shape
        grid = entry.shape[::2] if len(entry.shape) == 4 else entry.shape  # ModelOpt has [down, 1, across, 1]
        grid += (1,) * (len(shape) - len(grid))
        if math.prod(grid) != math.prod(entry.shape) or len(grid) != len(shape) or 0 in grid:
            raise entry.damaged(f"does not fit weights of the shape {list(shape)}")
        self._matrices = math.prod(grid[:-2])
        self.down, self.across = grid[-2:]
        if self._matrices not in (1, math.prod(stack)):
            raise entry.damaged(f"does not fit weights of the shape {list(shape)}")
        self.height = group_size(entry, self._rows, self.down, [height for height, _ in stated.blocks])
        self.width = group_size(entry, columns, self.across, [width for _, width in stated.blocks])

    def of_rows(self, values: ndarray, rows: slice) -> ndarray:
        matrix, row = np.divmod(np.arange(rows.start, rows.stop), self._rows)
        return values.reshape(-1, self.down, self.across)[matrix % self._matrices, row // self.height]


def _grouping(entries: Entries, name: str, grid: _Scales, columns: int) -> tuple[int, ndarray | None]:
    indices = entries.pop(f"{name}_g_idx", None)
    if indices is None or -1 in indices.read():  # which says that it was never set
        return grid.width, None
    return sorted_groups(indices, columns, grid.across)


def _bytes(entries: Entries, name: str, weights: Entry, scales: Entry, stated: _Stated) -> Tensor:
    """A matrix, or a stack of experts, with a byte for each weight."""
    shape = weights.shape if len(weights.shape) == 3 else weights.matrix_shape
    grid = _Scales(scales.expect((*FLOAT_KINDS, "U8", "F8_E8M0")), shape, stated)
    zeros = entries.pop(f"{name}_zero_point", None)
    if zeros and weights.kind == "I8":
        zeros.expect(("I8",), *scales.shape)
    group, order = _grouping(entries, name, grid, shape[-1])

    def open() -> ReadCodes:
        if weights.kind == "F8_E4M3":
            words = scales.floats().view(np.uint32)
            return lambda rows: Codes(weights.read(rows), grid.of_rows(words, rows))
        words = integer_words(scales.floats(), _unsigned(zeros.read()) if zeros else 128)
        return lambda rows: Codes(_unsigned(weights.read(rows)), grid.of_rows(words, rows))

    matrix = grouped_matrix(weights, shape, "INT" if weights.kind == "I8" else "FP8", 8, group, open, order)
    if len(shape) == 3 and weights.kind == "F8_E4M3" and (grid.height % FP8_GROUP == 0 or grid.down == 1):
        return replace(matrix, transpose=partial(_transposed_fp8, weights, scales, grid))
    return matrix


def _transposed_fp8(weights: Entry, scales: Entry, grid: _Scales) -> list[Tensor]:
    """Some models keep each expert as [in, out]."""

    def open(expert: Entry, number: int) -> ReadCodes:
        codes = expert.read().T
        words = scales.floats().view(np.uint32).reshape(-1, grid.down, grid.across)
        by_row = words[number % len(words)].T[np.arange(len(codes)) // grid.width]
        return lambda rows: Codes(codes[rows], by_row[rows])

    return [
        grouped_matrix(expert, expert.shape[::-1], "FP8", 8, grid.height, partial(open, expert, number))
        for number, expert in enumerate(weights.matrices())
    ]


def _packed_integers(entries: Entries, name: str, weights: Entry, scales: Entry, stated: _Stated) -> Tensor:
    """Signed integers, raised by half their range. Zero points are packed in the same way, but down each column."""
    rows, columns = entries.take(f"{name}_shape").expect(("I64", "I32"), 2).read().ravel().tolist()
    length = weights.expect(("I32",), rows, None).shape[1]
    bits = next((bits for bits in stated.bits if math.ceil(columns * bits / 32) == length), None)
    if bits is None:
        raise weights.damaged(f"does not hold rows of {columns} weights")
    grid = _Scales(scales.expect(FLOAT_KINDS), (rows, columns), stated)
    zeros = entries.pop(f"{name}_zero_point", None)
    if zeros:
        zeros.expect(("I8", "I32"), *(scales.shape if zeros.kind == "I8" else (-(-rows * bits // 32), grid.across)))
    if zeros and zeros.kind == "I32":
        scales.expect(FLOAT_KINDS, rows, grid.across)
    group, order = _grouping(entries, name, grid, columns)

    def open() -> ReadCodes:
        zero_points: ndarray | int = 1 << bits - 1
        if zeros and zeros.kind == "I8":  # as older versions left them
            zero_points = zeros.read().view(np.uint8) + np.uint8(1 << bits - 1)
        elif zeros:
            zero_points = unpack(zeros.read().T, bits)[:, :rows].T
        words = integer_words(scales.floats(), zero_points)
        return lambda chosen: Codes(unpack(weights.read(chosen), bits)[:, :columns], grid.of_rows(words, chosen))

    return grouped_matrix(weights, (rows, columns), "INT", bits, group, open, order)


def _unsigned(integers: ndarray) -> ndarray:
    return integers.view(np.uint8) ^ 128
