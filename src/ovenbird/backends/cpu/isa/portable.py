"""The primitives that differ between instruction sets, in IR that any processor runs."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, Protocol

from llvmlite import ir

from ovenbird.backends.cpu.codegen.control import select
from ovenbird.backends.cpu.codegen.values import (
    VOID,
    Pointer,
    Value,
    builder,
    constant,
    constant_array,
    intrinsic,
    vector,
)
from ovenbird.backends.shared.language import F16, F32, I8, I16, I32

# From a quad's number to a vector in which each 32-bit lane holds four adjacent weights of one row.
Panel = Callable[[int], Value]


class Activations(Protocol):
    """A run of one token's quantised activations: see kernels/activations.py."""

    integers: Pointer

    @property
    def multiplier(self) -> Value: ...

    @property
    def paired_multiplier(self) -> Value: ...

    def sum(self, columns: range) -> Value: ...


@dataclass(frozen=True)
class Isa:
    """An instruction set: its sizes of tiles, and the primitives that kernels are written in. This one is portable."""

    name: ClassVar[str] = "portable"
    features: ClassVar[frozenset[str]] = frozenset()  # what the host must have, by LLVM's names
    lanes: ClassVar[int] = 4  # float32 values in a register
    sum_registers: ClassVar[int] = 8  # how many registers a float matmul can give to its sums
    float_tiles: ClassVar[tuple[int, ...]] = (1,)  # rows of 32 float sums that fit in registers, then smaller tiles
    token_tiles: ClassVar[tuple[int, ...]] = (2, 1)  # tokens whose sums with two panels fit, then smaller tiles
    few_tokens: ClassVar[int] = 4  # the most that multiply straight from packed weights, in one tile
    token_group: ClassVar[int] = 96  # the most in one call of a matmul: their sums stay in the first-level cache
    has_k_matmul: ClassVar[bool] = False  # its tile needs 32 registers, and `add_half_products` as one instruction
    signed_weights: ClassVar[bool] = False  # whether `add_products` takes them as they are
    multiplies_bfloat16: ClassVar[bool] = False  # which rounds the activations, so a user must ask for it

    def processor(self, host_name: str, host_features: str) -> tuple[str, str]:
        """The processor name and features to compile for: the architecture's baseline."""
        return "", ""

    def read_ahead(self, tokens: int) -> int:
        """How many bytes ahead a matmul prefetches its weights. More gets in the way of the core's own prefetching."""
        return 256

    def dots(self, panels: Sequence[Panel], tokens: Sequence[Pointer], quads: range, largest: int) -> list[list[Value]]:
        """The exact sums [token][panel] of weights times int8 activations, over the given quads of columns.

        No weight is above `largest`.
        """
        sums = [[constant(0, I32, self.lanes)] * len(panels) for _ in tokens]
        for index in quads:
            weights = [panel(index) for panel in panels]
            for row, x in zip(sums, tokens, strict=True):
                four = self.quad_at(x, index)
                row[:] = [self.add_products(total, each, four) for total, each in zip(row, weights, strict=True)]
        return sums

    def scaled_dots(
        self, panels: Sequence[Panel], tokens: Sequence[Activations], columns: range, largest: int, offset: float
    ) -> Iterator[list[Value]]:
        """For each token in turn, `dots` as floats: less the weights' offset, and times the token's multiplier."""
        sums = self.dots(panels, [x.integers for x in tokens], quads_of(columns), largest)
        for row, x in zip(sums, tokens, strict=True):
            multiplier = x.multiplier.spread(self.lanes)
            if offset:
                correction = (x.sum(columns) * -offset).spread(self.lanes)
                yield [self.fma(total.to(F32), multiplier, correction) for total in row]
            else:
                yield [total.to(F32) * multiplier for total in row]

    def add_products(self, total: Value, weights: Value, x: Value) -> Value:
        """In each lane, `total` plus the products of four bytes of weights and four of `x`."""
        w = weights.view(I16)
        x = x.view(I16)
        pairs = ((w & 255) * shift_signed(x << 8, 8) + (w >> 8) * shift_signed(x, 8)).view(I32)
        return total + shift_signed(pairs << 16, 16) + shift_signed(pairs, 16)

    def add_half_products(self, total: Value, a: Value, b: Value) -> Value:
        """In each lane, `total` plus the products of the signed 16-bit halves of `a` and `b`."""
        low = shift_signed(a << 16, 16) * shift_signed(b << 16, 16)
        return total + low + shift_signed(a, 16) * shift_signed(b, 16)

    def quad_at(self, x: Pointer, index: int) -> Value:
        """Four activations, in every lane."""
        return x.view(I32)[index].spread(self.lanes)

    def look_up(self, table: Sequence[int], quad: Value) -> Value:
        """Each byte, from 0 to 15, replaced by its entry."""
        entries = vector(table, I8)
        indices = quad.view(I8)
        return vector([entries[indices[lane]] for lane in range(indices.lanes)]).view(I32)

    def gather(self, name: str, words: bytes, indices: Value) -> Value:
        """A constant table's word for each lane. AVX2's own instruction for this is slower than separate loads."""
        table = constant_array(name, words, I32)
        return vector([table[indices[lane]] for lane in range(indices.lanes)])

    def fma(self, a: Value, b: Value, c: Value) -> Value:
        return a * b + c

    def from_half(self, bits: Value) -> Value:
        wide = bits.to(I32, signed=False)
        moved = (wide & 0x7FFF) << 13
        magnitude = select(moved >= 0x7C00 << 13, moved | 0x7F800000, (moved.view(F32) * 2.0**112).view(I32))
        return (magnitude | (wide & 0x8000) << 16).view(F32)

    def to_half(self, x: Value) -> Value:
        """The bits of the nearest float16."""
        magnitude = abs(x).view(I32)
        normal = (magnitude - (112 << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13
        subnormal = (abs(x) + 0.5).view(I32) - 0x3F000000  # the sum's last bit is worth 2**-24
        bits = select(abs(x) < 2.0**-14, subnormal, select(abs(x) < 65520.0, normal, 0x7C00))
        return (bits | x.view(I32) >> 16 & 0x8000).to(I16)

    def pause(self) -> None:
        """Tell the core that this thread is only waiting."""


@dataclass(frozen=True)
class ModernIsa(Isa):
    """An instruction set with what every tuned one has: fused multiply-add and float16 conversion."""

    register: ClassVar[str]  # the assembler's constraint for a vector register

    def processor(self, host_name: str, host_features: str) -> tuple[str, str]:
        return host_name, ",".join(filter(None, [host_features, *(f"+{name}" for name in sorted(self.features))]))

    def fma(self, a: Value, b: Value, c: Value) -> Value:
        return intrinsic("fma", a, b, c)

    def from_half(self, bits: Value) -> Value:
        return bits.view(F16).to(F32)

    def to_half(self, x: Value) -> Value:
        return x.to(F16).view(I16)

    def pin(self, value: Value) -> Value:
        """Keep sums in the order written. LLVM would regroup them, and need more registers than there are."""
        signature = ir.FunctionType(value.ir.type, [value.ir.type])
        return Value(builder().asm(signature, "", f"={self.register},0", [value.ir], side_effect=True))

    def _instruction(self, text: str) -> None:
        builder().asm(ir.FunctionType(VOID, []), text, "", [], side_effect=True)


def quads_of(columns: range) -> range:
    return range(columns.start // 4, columns.stop // 4)


def shift_signed(x: Value, count: int) -> Value:
    return Value(builder().ashr(x.ir, constant(count, x.element, x.lanes).ir))
