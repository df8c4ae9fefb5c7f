"""NEON with the dot product extension."""

from collections.abc import Sequence
from dataclasses import dataclass

from ovenbird.backends.cpu.codegen.values import I8, I32, Pointer, Value, call, vector
from ovenbird.backends.cpu.isa.portable import ModernIsa


@dataclass(frozen=True)
class NeonDotprod(ModernIsa):
    name = "neon-dotprod"
    features = frozenset({"neon", "dotprod"})
    sum_registers = 24
    float_tiles = (3, 2, 1)
    token_tiles = (8, 4, 2, 1)
    few_tokens = 8
    signed_weights = True
    register = "w"

    def add_products(self, total: Value, weights: Value, x: Value) -> Value:
        return call("llvm.aarch64.neon.sdot.v4i32.v16i8", total.ir.type, total, weights.view(I8), x.view(I8))

    def quad_at(self, x: Pointer, index: int) -> Value:
        # sdot can pick its four activations from a register that holds sixteen.
        return (x.view(I32) + index // 4 * 4).load(4).pick([index % 4] * 4)

    def look_up(self, table: Sequence[int], quad: Value) -> Value:
        entries = vector(table, I8)
        return call("llvm.aarch64.neon.tbl1.v16i8", entries.ir.type, entries, quad.view(I8)).view(I32)

    def pause(self) -> None:
        self._instruction("isb")
