"""AVX2, and the two forms of VNNI."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from ovenbird.backends.cpu.codegen.values import I8, I16, I32, Pointer, Value, call, constant, type_of, vector
from ovenbird.backends.cpu.isa.portable import ModernIsa, Panel

_MAX_PAIR_SUM = 128  # of two adjacent activations' sum: see kernels/activations.py


@dataclass(frozen=True)
class X86(ModernIsa):
    features = frozenset({"avx2", "fma", "f16c"})
    lanes = 8
    float_tiles: ClassVar[tuple[int, ...]] = (3, 2, 1)
    token_tiles = (6, 4, 2, 1)
    register = "x"
    byte_shuffle: ClassVar[str] = "llvm.x86.avx2.pshuf.b"

    def look_up(self, table: Sequence[int], quad: Value) -> Value:
        entries = vector(list(table) * (self.lanes // 4), I8)
        return call(self.byte_shuffle, entries.ir.type, entries, quad.view(I8)).view(I32)

    def pause(self) -> None:
        self._instruction("pause")


@dataclass(frozen=True)
class Avx2(X86):
    name = "avx2"

    def dots(self, panels: Sequence[Panel], tokens: Sequence[Pointer], quads: range, largest: int) -> list[list[Value]]:
        # Sums stay in 16 bits where they cannot overflow, which saves one instruction in three.
        narrow = len(quads) * largest * _MAX_PAIR_SUM < 2**15
        sums: dict[tuple[int, int], Value] = {}
        for index in quads:
            weights = [panel(index).view(I8) for panel in panels]
            for token, x in enumerate(tokens):
                four = self.quad_at(x, index).view(I8)
                for panel in range(len(panels)):
                    pairs = call("llvm.x86.avx2.pmadd.ub.sw", type_of(I16, 16), weights[panel], four)
                    term = pairs if narrow else _add_pairs(pairs)
                    sums[token, panel] = self.pin(sums[token, panel] + term if index > quads.start else term)
        return [
            [_add_pairs(sums[token, panel]) if narrow else sums[token, panel] for panel in range(len(panels))]
            for token in range(len(tokens))
        ]


def _add_pairs(x: Value) -> Value:
    return call("llvm.x86.avx2.pmadd.wd", type_of(I32, 8), x, constant(1, I16, 16))


@dataclass(frozen=True)
class AvxVnni(X86):
    name = "avx-vnni"
    features = X86.features | {"avxvnni"}

    def add_products(self, total: Value, weights: Value, x: Value) -> Value:
        name = f"llvm.x86.avx512.vpdpbusd.{32 * self.lanes}"
        return self.pin(call(name, total.ir.type, total, weights.view(I8), x.view(I8)))


@dataclass(frozen=True)
class Avx512Vnni(AvxVnni):
    name = "avx512-vnni"
    features = X86.features | {"avx512f", "avx512bw", "avx512vl", "avx512vnni"}
    lanes = 16
    float_tiles = (6, 3, 2, 1)
    token_tiles = (8, 4, 2, 1)
    register = "v"
    byte_shuffle = "llvm.x86.avx512.pshuf.b.512"
