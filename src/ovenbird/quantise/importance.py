"""Which columns of a matrix matter most, as far as the weights alone can tell."""

import re
from collections.abc import Mapping

import numpy as np

from ovenbird.models.convert.conversion import Planned
from ovenbird.quantise.mixes import output_name
from ovenbird.quantise.rounding import Guide

_AFTER_NORM = re.compile(r"(blk\.\d+\.(?:attn(?=_(?:q|k|v|qkv)\.)|ffn(?=_(?:gate|up)(?:_exps|_shexp)?\.)))")
_MOST = 1000  # times a usual column's importance


def guess_guide(name: str, tensors: Mapping[str, Planned]) -> Guide | None:
    """A matrix's inputs are large where the norm before it has a large gain.

    A small gain says nothing, as it is often there to tame a large value.
    """
    part = "output" if name == output_name(tensors) else (found := _AFTER_NORM.match(name)) and found[1]
    norm = tensors.get(f"{part}_norm.weight")
    if norm is None or norm.shape != tensors[name].shape[-1:]:
        return None
    squares = np.square(np.concatenate([piece.to_array() for piece in norm.pieces()], axis=None), dtype=np.float64)
    usual = np.median(squares)
    return Guide.weighing((squares / usual).clip(1, _MOST)) if 0 < usual < np.inf else None
