"""The descriptions of the types in `formats.grouped`, which hold the weights of quantised checkpoints."""

from functools import partial, reduce
from operator import or_

from ovenbird.backends.shared.language import F32, I16, I32, Value, isa
from ovenbird.backends.shared.weights.blocks import BFLOAT16, RUN, Block, Encoding, Field, Fp8, Quant, Scaling
from ovenbird.formats.grouped import GROUPED, Grouped


def _quad(grouped: Grouped, block: Block, column: int) -> Value:
    if grouped.bits == 8:
        return block("q8", column // 4) ^ 0x80808080  # kernels take bytes as signed, and the offset makes up for it
    parts = []
    for low, width in grouped.planes:
        word, place = divmod(column // 4, 8 // width)
        parts.append(block.bits(f"q{width}", 4 * word, place * width, width, to=low))
    return reduce(or_, parts)


def _scaling(grouped: Grouped, block: Block, index: int) -> Scaling:
    if grouped.family == "INT":
        word = block("scaling", index if grouped.group < RUN else 0)
        scale = (word & -256).view(F32)
        return scale, scale * (word & 255).to(F32)
    widen = isa().from_half if grouped.family == "AFFINE_F16" else BFLOAT16.widen
    return widen(block("scaling", 0)), -widen(block("scaling", 1))


def _describe(grouped: Grouped) -> Encoding:
    values = grouped.values
    if grouped.family == "FP8":
        return Fp8(grouped.name, values)
    scaling = Field("scaling", I32, values // grouped.group) if grouped.family == "INT" else Field("scaling", I16, 2)
    planes = [Field(f"q{width}", I32, values * width // 32, recoded=True) for _, width in grouped.planes]
    return Quant(
        grouped.name,
        values,
        (scaling, *planes),
        grouped.bits,
        partial(_quad, grouped),
        partial(_scaling, grouped),
        group=min(grouped.group, RUN),
        offset=-128 if grouped.bits == 8 else 0,
    )


GROUPED_ENCODINGS = tuple(map(_describe, GROUPED.values()))
