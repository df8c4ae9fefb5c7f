"""One description per quant type: its block's struct, its integers and its scales."""

from collections.abc import Callable

from ovenbird.backends.shared.language import F32, I8, I16, I32, Value, isa
from ovenbird.backends.shared.weights.blocks import (
    BFLOAT16,
    FLOAT8,
    FLOAT16,
    FLOAT32,
    RUN,
    Block,
    Encoding,
    Field,
    Quant,
    Scaling,
)
from ovenbird.backends.shared.weights.codebooks import CODEBOOK_QUANTS
from ovenbird.backends.shared.weights.grouped import GROUPED_ENCODINGS
from ovenbird.formats.quants import FP4_LEVELS, IQ4_LEVELS
from ovenbird.formats.tensor import Tensor

_D = Field("d", I16)
_M = Field("m", I16)


def _integers(name: str, size: int) -> Field:
    return Field(name, I32, size // 4, recoded=True)


def _bytes(block: Block, column: int) -> Value:
    return block("q", column // 4)


def _nibbles(block: Block, column: int) -> Value:
    """Each run has its first half in the low nibbles of 16 bytes, and its second half in the high ones."""
    return block.bits("q", column // 32 * 16 + column % 16, column % 32 // 16 * 4, 4)


def _five_bits(block: Block, column: int) -> Value:
    return _nibbles(block, column) | _one_bit(block, column, "high") << 4


def _one_bit(block: Block, column: int, name: str = "q") -> Value:
    """Bit i of the field is column i's. The multiplication moves four adjacent bits into four bytes."""
    return block.bits_of_byte(name, column // 8, column % 8, 4) * 0x00204081 & 0x01010101


def _two_bits(block: Block, column: int) -> Value:
    """A byte holds four adjacent columns."""
    byte = block.bits_of_byte("q", column // 4, 0, 8)
    return (byte | byte << 6 | byte << 12 | byte << 18) & 0x03030303


def _trits(block: Block, column: int) -> Value:
    """A byte is a fraction of 256 with five base-3 digits. Stretches of 32, 16 and 4 bytes give a digit at a time."""
    first_column, first_byte, size = next(s for s in ((240, 48, 4), (160, 32, 16), (0, 0, 32)) if s[0] <= column)
    digit, byte = divmod(column - first_column, size)
    word = block("q", (first_byte + byte) // 4)
    even, odd = (((word >> shift & 0x00FF00FF) * 3**digit & 0x00FF00FF) * 3 for shift in (0, 8))
    return even >> 8 & 0x00030003 | odd & 0x03000300


def _scale(block: Block, group: int) -> Scaling:
    return block.half("d"), None


def _doubled_scale(block: Block, group: int) -> Scaling:
    return block.half("d") * 2.0, None


def _scale_and_base(block: Block, group: int) -> Scaling:
    return block.half("d"), -block.half("m")


def _k_two_bits(block: Block, column: int, name: str = "q", to: int = 0) -> Value:
    return block.bits(name, column // 128 * 32 + column % 32, column % 128 // 32 * 2, 2, to)


def _k_top_bit(block: Block, column: int, to: int) -> Value:
    return block.bits("high", column % 32, column // 32, 1, to)


def _k_nibbles(block: Block, column: int) -> Value:
    return block.bits("q", column // 64 * 32 + column % 32, column % 64 // 32 * 4, 4)


def _q6_k_quad(block: Block, column: int) -> Value:
    low = block.bits("q", column // 128 * 64 + column % 64, column % 128 // 64 * 4, 4)
    return low | _k_two_bits(block, column, "high", 4)


def _q2_k_scaling(block: Block, group: int) -> Scaling:
    scale, minimum = (block.bits_of_byte("scales", group, shift, 4).to(F32) for shift in (0, 4))
    return block.half("d") * scale, block.half("m") * minimum


def _q3_k_factors(block: Block, group: int) -> Scaling:
    low = block.bits_of_byte("scales", group % 8, group // 8 * 4, 4)
    high = block.bits_of_byte("scales", 8 + group % 4, group // 4 * 2, 2)
    return (low | high << 4) - 32, None


def _q4_k_factors(block: Block, group: int) -> Scaling:
    """Six bits each. The last four groups' are a nibble of the third word under the top bits of the first two."""

    def six_bits(word: int) -> Value:
        four = block.bits("scales", 4 * word, 0, 6)
        if group >= 4:
            four = block.bits("scales", 8, 4 * word, 4) | block.bits("scales", 4 * word, 6, 2, to=4)
        return four >> group % 4 * 8 & 255

    return six_bits(0), six_bits(1)


def _q6_k_factors(block: Block, group: int) -> Scaling:
    return block("scales", group).to(I32), None


def _k_quant(
    name: str,
    fields: tuple[Field, ...],
    bits: int,
    quad: Callable[[Block, int], Value],
    factors: Callable[[Block, int], Scaling],
    group: int = RUN,
    offset: int = 0,
) -> Quant:
    def scaling(block: Block, index: int) -> Scaling:
        scale, minimum = factors(block, index)
        return block.half("d") * scale.to(F32), None if minimum is None else block.half("m") * minimum.to(F32)

    return Quant(name, 256, fields, bits, quad, scaling, group, offset, factors=factors)


def _iq4_xs_scaling(block: Block, group: int) -> Scaling:
    scale = block("low") >> 4 * group & 15 | (block("high").to(I32) >> 2 * group & 3) << 4
    return block.half("d") * (scale - 32).to(F32), None


def _mxfp4_scaling(block: Block, group: int) -> Scaling:
    """2 ** (e - 128): half the format's scale, as the table holds doubled values."""
    exponent = block("e").to(I32, signed=False)
    subnormal = (exponent < 2).to(I32, signed=False)
    return (exponent - 1 + 2 * subnormal << 23 - 2 * subnormal).view(F32), None


def _nvfp4_quad(block: Block, column: int) -> Value:
    return block.bits("q", column // 16 * 8 + column % 8, column % 16 // 8 * 4, 4)


def _nvfp4_scaling(block: Block, group: int) -> Scaling:
    """Half of an 8-bit float with no sign, as the table holds doubled values."""
    return isa().from_half(block("scales", group).to(I16, signed=False) << 7 & 0x3F80) * 128.0, None


_FP4_TABLE = tuple(12 + level for level in FP4_LEVELS)
_K_SCALES = Field("scales", I32, 3)

_ENCODINGS: tuple[Encoding, ...] = (
    FLOAT32,
    FLOAT16,
    BFLOAT16,
    FLOAT8,
    Quant("Q8_0", 32, (_D, _integers("q", 32)), 8, _bytes, _scale),
    Quant("Q4_0", 32, (_D, _integers("q", 16)), 4, _nibbles, _scale, offset=8),
    Quant("Q4_1", 32, (_D, _M, _integers("q", 16)), 4, _nibbles, _scale_and_base),
    Quant("Q5_0", 32, (_D, _integers("high", 4), _integers("q", 16)), 5, _five_bits, _scale, offset=16),
    Quant("Q5_1", 32, (_D, _M, _integers("high", 4), _integers("q", 16)), 5, _five_bits, _scale_and_base),
    Quant("IQ4_NL", 32, (_D, _integers("q", 16)), 4, _nibbles, _scale, table=IQ4_LEVELS),
    Quant("MXFP4", 32, (Field("e", I8), _integers("q", 16)), 4, _nibbles, _mxfp4_scaling, offset=12, table=_FP4_TABLE),
    Quant("Q2_K", 256, (Field("scales", I32, 4), _integers("q", 64), _D, _M), 2, _k_two_bits, _q2_k_scaling, group=16),
    _k_quant(
        "Q3_K", (_integers("high", 32), _integers("q", 64), _K_SCALES, _D), 3,
        lambda block, column: _k_two_bits(block, column) | _k_top_bit(block, column, 2),
        _q3_k_factors, group=16, offset=4,
    ),
    _k_quant("Q4_K", (_D, _M, _K_SCALES, _integers("q", 128)), 4, _k_nibbles, _q4_k_factors),
    _k_quant(
        "Q5_K", (_D, _M, _K_SCALES, _integers("high", 32), _integers("q", 128)), 5,
        lambda block, column: _k_nibbles(block, column) | _k_top_bit(block, column, 4), _q4_k_factors,
    ),
    _k_quant(
        "Q6_K", (_integers("q", 128), _integers("high", 64), Field("scales", I8, 16), _D), 6,
        _q6_k_quad, _q6_k_factors, group=16, offset=32,
    ),
    Quant(
        "IQ4_XS", 256, (_D, Field("high", I16), Field("low", I32), _integers("q", 128)), 4,
        _nibbles, _iq4_xs_scaling, table=IQ4_LEVELS,
    ),
    Quant("Q1_0", 128, (_D, _integers("q", 16)), 1, _one_bit, _doubled_scale, offset=0.5),
    Quant("Q2_0", 64, (_D, _integers("q", 16)), 2, _two_bits, _scale, offset=1),
    Quant("TQ1_0", 256, (_integers("q", 52), _D), 2, _trits, _scale, offset=1),
    Quant("TQ2_0", 256, (_integers("q", 64), _D), 2, _k_two_bits, _scale, offset=1),
    Quant(
        "NVFP4", 64, (Field("scales", I8, 4), _integers("q", 32)), 4,
        _nvfp4_quad, _nvfp4_scaling, group=16, offset=12, table=_FP4_TABLE,
    ),
    *CODEBOOK_QUANTS,
    *GROUPED_ENCODINGS,
)  # fmt: skip

ENCODINGS = {encoding.name: encoding for encoding in _ENCODINGS}


def encoding_of(tensor: Tensor) -> Encoding:
    return ENCODINGS[tensor.type.name]
