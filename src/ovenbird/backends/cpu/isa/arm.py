"""NEON with the dot product extension, and with the 8-bit matrix extension."""

from collections.abc import Sequence
from dataclasses import dataclass

from ovenbird.backends.cpu.codegen.values import Pointer, Value, call, constant, vector
from ovenbird.backends.cpu.isa.portable import ModernIsa, Panel
from ovenbird.backends.shared.language import I8, I32, I64

_ROW_PAIRS = ((0, 4, 1, 5), (2, 6, 3, 7))  # from two quads of four rows to eight columns of two
_ROWS_OF_TOKEN = ((0, 1, 4, 5), (2, 3, 6, 7))  # from two squares to a panel's sums


@dataclass(frozen=True)
class NeonDotprod(ModernIsa):
    """Arm's NEON with `sdot`, the 8-bit dot product."""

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


@dataclass(frozen=True)
class NeonI8mm(NeonDotprod):
    """NEON with `smmla`, which multiplies two tokens by two rows over eight columns: twice the work of an `sdot`."""

    name = "neon-i8mm"
    features = NeonDotprod.features | {"i8mm"}

    def dots(self, panels: Sequence[Panel], tokens: Sequence[Pointer], quads: range, largest: int) -> list[list[Value]]:
        if len(tokens) % 2:
            paired = self.dots(panels, tokens[:-1], quads, largest) if len(tokens) > 1 else []
            return paired + super().dots(panels, tokens[-1:], quads, largest)
        pairs = list(zip(tokens[::2], tokens[1::2], strict=True))
        # For each pair of tokens, the squares of rows 0 and 1 and of rows 2 and 3 of each panel.
        squares = [[constant(0, I32, 4)] * (2 * len(panels)) for _ in pairs]
        for index in quads[::2]:
            weights = [panel(index).pick(lanes, panel(index + 1)) for panel in panels for lanes in _ROW_PAIRS]
            for row, pair in zip(squares, pairs, strict=True):
                x = vector([token.view(I64)[index // 2] for token in pair])
                row[:] = [_add_square(total, x, each) for total, each in zip(row, weights, strict=True)]
        return [
            [low.pick(lanes, high) for low, high in zip(row[::2], row[1::2], strict=True)]
            for row in squares
            for lanes in _ROWS_OF_TOKEN
        ]


def _add_square(total: Value, x: Value, weights: Value) -> Value:
    return call("llvm.aarch64.neon.smmla.v4i32.v16i8", total.ir.type, total, x.view(I8), weights.view(I8))
