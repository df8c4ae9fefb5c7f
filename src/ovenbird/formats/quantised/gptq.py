"""GPTQ and AWQ: integers with a scale and a zero point for each group, in matrices that are stored transposed.

qweight   int32 [in * bits / 32, out] in GPTQ, and [in, out / 8] in AWQ
qzeros    int32 [groups, out * bits / 32]
scales    [groups, out]
g_idx     int32 [in], in GPTQ: each column's group. With `desc_act` they are not in order
"""

from collections.abc import Callable
from functools import partial

import numpy as np
from numpy import ndarray

from ovenbird.formats.checkpoint import FLOAT_KINDS, Entries, Entry
from ovenbird.formats.fields import Fields
from ovenbird.formats.grouped import integer_words
from ovenbird.formats.quantised.matrices import (
    ADVICE,
    INTEGER_GROUP,
    Codes,
    ReadCodes,
    Scheme,
    group_size,
    grouped_matrix,
    read_bits,
    read_group,
    unpack,
)
from ovenbird.formats.tensor import Tensor

_AWQ_NIBBLES = np.array([0, 4, 1, 5, 2, 6, 3, 7], np.uint32)  # the place in a word of each of eight adjacent outputs


def gptq(settings: Fields) -> Scheme:
    read_bits(settings, "bits", (2, 3, 4, 8))
    version = settings.choice(settings.spelling("format", "checkpoint_format"), ("gptq", "gptq_v2"), "gptq")
    settings.choice("pack_dtype", ("int32",), "int32")
    settings.refuse("is_marlin_format", "rotation", "adapter")
    group = read_group(settings, "group_size", INTEGER_GROUP)
    return partial(_take_all, partial(_gptq_matrix, stated_group=group, less_one=version == "gptq"))


def awq(settings: Fields) -> Scheme:
    read_bits(settings, "bits", (4,))
    given = dict(settings.items())
    for key in ("version", "format", "checkpoint_format", "backend"):
        layout = str(given.get(key, "gemm")).lower()
        if layout == "llm-awq" or (key != "backend" and layout != "gemm"):
            raise settings.unsupported(f"AWQ with {settings.prefix}{key} = {layout!r:.40}", ADVICE)
    if not settings.flag("zero_point", True):
        raise settings.unsupported(f"AWQ with {settings.prefix}zero_point = false", ADVICE)
    return partial(_take_all, partial(_awq_matrix, stated_group=read_group(settings, "group_size", INTEGER_GROUP)))


def _take_all(take_matrix: Callable[[Entries, str], Tensor], entries: Entries) -> dict[str, Tensor]:
    matrices = {}
    for module in entries.stems(".qweight"):
        matrices[f"{module}.weight"] = take_matrix(entries, module)
        bias = entries.get(f"{module}.bias")
        if bias and not bias.floats().any():  # AutoGPTQ gave every matrix one, whether or not the model has it
            del entries[bias.name]
    return matrices


def _gptq_matrix(entries: Entries, module: str, stated_group: int, less_one: bool) -> Tensor:
    """The first version stores each zero point `less_one`, and so 0 as the largest code."""
    weights, zeros, scales = (entries.take(f"{module}.{part}") for part in ("qweight", "qzeros", "scales"))
    groups, rows = scales.expect(FLOAT_KINDS, None, None).shape
    bits = 32 * zeros.expect(("I32",), groups, None).shape[1] // rows  # `dynamic` settings may give it its own
    if not 0 < bits <= 8 or 32 * weights.expect(("I32",), None, rows).shape[0] % bits:
        raise weights.damaged(f"does not fit {zeros.name}")
    columns = 32 * weights.shape[0] // bits
    if indices := entries.pop(f"{module}.g_idx", None):
        group, order = sorted_groups(indices, columns, groups)
    else:
        group, order = group_size(scales, columns, groups, [stated_group]), None

    def open() -> ReadCodes:
        stored = weights.read()
        zero_points = unpack(zeros.read(), bits)[:, :rows] + np.uint8(less_one) & (1 << bits) - 1
        words = integer_words(scales.floats(), zero_points).T
        return lambda chosen: Codes(unpack(stored[:, chosen].T, bits), words[chosen])

    return grouped_matrix(weights, (rows, columns), "INT", bits, group, open, order)


def _awq_matrix(entries: Entries, module: str, stated_group: int) -> Tensor:
    weights, zeros, scales = (entries.take(f"{module}.{part}") for part in ("qweight", "qzeros", "scales"))
    groups, rows = scales.expect(FLOAT_KINDS, None, None).shape
    columns = weights.expect(("I32",), None, rows / 8).shape[0]
    zeros.expect(("I32",), groups, rows / 8)

    def open() -> ReadCodes:
        stored = weights.read()
        words = integer_words(scales.floats().T, _awq_rows(zeros.read(), slice(0, rows)))
        return lambda chosen: Codes(_awq_rows(stored, chosen), words[chosen])

    return grouped_matrix(weights, (rows, columns), "INT", 4, group_size(scales, columns, groups, [stated_group]), open)


def _awq_rows(words: ndarray, rows: slice) -> ndarray:
    """The codes [rows, in], out of [in, out / 8]."""
    first = rows.start // 8
    eights = np.ascontiguousarray(words[:, first : -(-rows.stop // 8)].T).view(np.uint32)
    codes = (eights[:, None] >> 4 * _AWQ_NIBBLES[:, None]).astype(np.uint8) & 15
    return codes.reshape(-1, len(words))[rows.start - 8 * first : rows.stop - 8 * first]


def sorted_groups(indices: Entry, columns: int, groups: int) -> tuple[int, ndarray | None]:
    """From each column's group: the size of a group, and the order that makes its columns adjacent if they are not."""
    owners = indices.expect(("I32", "I64"), columns).read().ravel()
    order = owners.argsort(kind="stable")
    size = int(np.count_nonzero(owners == 0)) or 1
    if owners.max() != groups - 1 or not np.array_equal(owners[order], np.arange(columns) // size):
        raise indices.damaged(f"does not make {groups} groups of one size")
    return size, None if np.array_equal(order, np.arange(columns)) else order
