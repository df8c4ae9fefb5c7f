"""The packed layout of a matrix, and what all matmul routines share: each multiplies a strip by a group of tokens.

With 8 SIMD lanes, a matrix and its memory look like this:

                 columns ->                                     memory ->
               +---------+---------+--
    rows  0- 7 | block 0 | block 1 |   panel 0  +              plane 0:  panel 0 | panel 4 | panel 8 ...
    rows  8-15 |         |         |   panel 1  | strip 0      plane 1:  panel 1 | panel 5 | panel 9 ...
    rows 16-23 |         |         |   panel 2  |              plane 2:  panel 2 | panel 6 | ...
    rows 24-31 |         |         |   panel 3  +              plane 3:  panel 3 | panel 7 | ...
    rows 32-39 |         |         |   panel 4  + strip 1                strip 0   strip 1

    a panel    | block 0 | block 1 | ...
    a block    | scales | run 0 | run 1 | ...                  one run, or up to eight
    a run      | quad 0 | quad 1 | ... | quad 7 |              32 columns; quads of under 8 bits share their bytes
    a quad     | row 0: w w w w | row 1: w w w w | ... |       4 columns: one vector, once it is unpacked

panel   one row for each lane, so that no sum ever crosses lanes
strip   PLANES adjacent panels: the rows that one call of a routine computes
plane   the memory that holds one panel of every strip. A core reads several streams faster than one
block   the columns of one block of the quant type. For floats it is one column, with no runs or quads
run     the 32 columns whose quantised activations have the same step
quad    the 4 columns that one dot-product instruction takes from each row

Every output is summed column by column in one order, however many tokens share the call.
"""

from abc import abstractmethod
from typing import NamedTuple

from ovenbird.backends.cpu.codegen.values import Index, Pointer, Value
from ovenbird.backends.cpu.compiler import Routine
from ovenbird.backends.shared.language import F32, I8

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
    """A routine that multiplies one strip of weights by a group of tokens."""

    signature = (I8, int, int, I8, int, int, F32, int, F32)

    def define(self, *arguments: Pointer | Value) -> None:
        self.multiply(Strip._make(arguments))

    @abstractmethod
    def multiply(self, strip: Strip) -> None:
        """Emit the body."""
