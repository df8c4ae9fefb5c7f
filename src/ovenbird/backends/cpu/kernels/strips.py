"""What the inner routines of all matmuls share: each multiplies one strip of weights by a group of tokens.

A strip is PLANES panels, and a panel is one row per SIMD lane, so no sum ever crosses lanes. A strip's panels lie in
separate planes of memory, because a core reads several streams faster than one. Every output is summed column by
column in one order, however many tokens share the call.
"""

from abc import abstractmethod
from typing import NamedTuple

from ovenbird.backends.cpu.codegen.values import F32, I8, Index, Pointer, Value
from ovenbird.backends.cpu.compiler import Routine

PLANES = 4
LINE = 64  # bytes in a line of the cache, and in the widest vector
MAX_LANES = LINE // 4


class Strip(NamedTuple):
    """The arguments of a matmul routine. Strides count bytes in `weights` and `x`, and floats in `out`."""

    weights: Pointer
    plane_stride: Value
    blocks: Value
    x: Pointer
    x_stride: Value
    tokens: Value
    out: Pointer
    out_stride: Value
    scratch: Pointer

    def panel(self, plane: Index) -> Pointer:
        return self.weights + self.plane_stride * plane


class StripMatmul(Routine):
    signature = (I8, int, int, I8, int, int, F32, int, F32)

    def define(self, *arguments: Pointer | Value) -> None:
        self.multiply(Strip._make(arguments))

    @abstractmethod
    def multiply(self, strip: Strip) -> None:
        """Emit the body."""
