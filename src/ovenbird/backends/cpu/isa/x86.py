"""AVX2, the two forms of VNNI, and AVX-512's bfloat16."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

from llvmlite import ir

from ovenbird.backends.cpu.codegen.values import Pointer, Value, alike, builder, call, constant, type_of, vector
from ovenbird.backends.cpu.isa.portable import Activations, ModernIsa, Panel, quads_of
from ovenbird.backends.shared.language import F32, I8, I16, I32, Type

_MAX_PAIR_SUM = 128  # of two adjacent activations' sum: see kernels/activations.py


@dataclass(frozen=True)
class X86(ModernIsa):
    """The base of x86-64's instruction sets: 16 registers of 256 bits, with FMA and F16C."""

    features = frozenset({"avx2", "fma", "f16c"})
    lanes = 8
    sum_registers = 12
    float_tiles: ClassVar[tuple[int, ...]] = (3, 2, 1)
    token_tiles = (4, 3, 2, 1)
    few_tokens = 6
    register = "x"
    byte_shuffle: ClassVar[str] = "llvm.x86.avx2.pshuf.b"

    def look_up(self, table: Sequence[int], quad: Value) -> Value:
        entries = vector(list(table) * (self.lanes // 4), I8)
        return call(self.byte_shuffle, entries.ir.type, entries, quad.view(I8)).view(I32)

    def pause(self) -> None:
        self._instruction("pause")


@dataclass(frozen=True)
class Avx2(X86):
    """AVX2 without VNNI: bytes are multiplied into 16-bit sums of pairs, and a second multiplication widens those.

    Sums stay in 16 bits for as many quads as cannot overflow, which saves up to one instruction in three.
    """

    name = "avx2"

    def dots(self, panels: Sequence[Panel], tokens: Sequence[Pointer], quads: range, largest: int) -> list[list[Value]]:
        ones = constant(1, I16, 16)
        sums = [[constant(0, I32, 8)] * len(panels) for _ in tokens]
        span = _narrow_quads(largest)
        for first in range(0, len(quads), span):
            for row, narrow in zip(sums, self._narrow_dots(panels, tokens, quads[first : first + span]), strict=True):
                row[:] = [self.pin(total + _widen(each, ones)) for total, each in zip(row, narrow, strict=True)]
        return sums

    def scaled_dots(
        self, panels: Sequence[Panel], tokens: Sequence[Activations], columns: range, largest: int, offset: float
    ) -> Iterator[list[Value]]:
        quads = quads_of(columns)
        if len(quads) > _narrow_quads(largest):
            yield from super().scaled_dots(panels, tokens, columns, largest, offset)
            return
        # The multiplication that widens the sums applies the multiplier for nothing.
        sums = list(self._narrow_dots(panels, [x.integers for x in tokens], quads))
        for row, x in zip(sums, tokens, strict=True):
            multiplier = x.paired_multiplier.spread(8).view(I16)
            dots = [_widen(total, multiplier).to(F32) for total in row]
            yield [self.fma(*alike(x.sum(columns), -offset, dot)) for dot in dots] if offset else dots

    def _narrow_dots(self, panels: Sequence[Panel], tokens: Sequence[Pointer], quads: range) -> Iterator[list[Value]]:
        """Each token's 16-bit sums, as soon as they are complete."""
        sums: list[list[Value]] = [[] for _ in tokens]
        for index in quads:
            weights = [panel(index).view(I8) for panel in panels]
            for row, x in zip(sums, tokens, strict=True):
                four = self.quad_at(x, index).view(I8)
                terms = [call("llvm.x86.avx2.pmadd.ub.sw", type_of(I16, 16), each, four) for each in weights]
                if row:
                    terms = [total + term for total, term in zip(row, terms, strict=True)]
                row[:] = map(self.pin, terms) if len(quads) > 1 else terms
                if index == quads[-1]:
                    yield row


def _narrow_quads(largest: int) -> int:
    return (2**15 - 1) // (largest * _MAX_PAIR_SUM)


def _widen(pairs: Value, factors: Value) -> Value:
    return call("llvm.x86.avx2.pmadd.wd", type_of(I32, 8), pairs, factors)


@dataclass(frozen=True)
class AvxVnni(X86):
    """AVX2 with `vpdpbusd`, the 8-bit dot product."""

    name = "avx-vnni"
    features = X86.features | {"avxvnni"}

    def read_ahead(self, tokens: int) -> int:
        # Tuned on Zen 5. With a short distance, several tokens wait for memory and then for arithmetic.
        return 1536 if tokens <= 2 else 2048

    def add_products(self, total: Value, weights: Value, x: Value) -> Value:
        name = f"llvm.x86.avx512.vpdpbusd.{32 * self.lanes}"
        return self.pin(call(name, total.ir.type, total, weights.view(I8), x.view(I8)))


@dataclass(frozen=True)
class Avx512Vnni(AvxVnni):
    """AVX-512 with the 8-bit and 16-bit dot products: 32 registers of 512 bits."""

    name = "avx512-vnni"
    features = X86.features | {"avx512f", "avx512bw", "avx512vl", "avx512vnni"}
    lanes = 16
    sum_registers = 24
    float_tiles = (12, 6, 4, 3, 2, 1)
    token_tiles = (8, 4, 2, 1)
    few_tokens = 8
    token_group = 48
    register = "v"
    byte_shuffle = "llvm.x86.avx512.pshuf.b.512"
    has_k_matmul = True

    def add_half_products(self, total: Value, a: Value, b: Value) -> Value:
        # Written out, as LLVM would split it into a multiplication and an addition.
        return self.pin(_assemble("vpdpwssd $1, $2, $0", "=v,v,v,0", I32, a, b, total))


@dataclass(frozen=True)
class Avx512Bf16(Avx512Vnni):
    """AVX-512 with the bfloat16 dot product.

    llvmlite has no bfloat16 type, so a pair is a 32-bit integer, and these instructions are written out.
    """

    name = "avx512-bf16"
    features = Avx512Vnni.features | {"avx512bf16"}
    multiplies_bfloat16 = True

    def to_pairs(self, x: Value) -> Value:
        """Up to 32 floats, rounded. Fewer are repeated to fill the vector."""
        low, high = (x.pick((first + lane) % x.lanes for lane in range(16)) for first in (0, 16))
        return _assemble("vcvtne2ps2bf16 $1, $2, $0", "=v,v,v", I32, low, high)

    def add_pair_products(self, a: Value, b: Value, total: Value) -> Value:
        return _assemble("vdpbf16ps $1, $2, $0", "=v,v,v,0", F32, a, b, total)


def _assemble(text: str, constraints: str, result: Type, *operands: Value) -> Value:
    signature = ir.FunctionType(type_of(result, 16), [each.ir.type for each in operands])
    return Value(builder().asm(signature, text, constraints, [each.ir for each in operands], side_effect=False))
