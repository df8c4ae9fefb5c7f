"""Kernels that read weights as their file has them."""

from dataclasses import dataclass

from ovenbird.backends.cpu.codegen.control import loop, pieces
from ovenbird.backends.cpu.codegen.maths import ceil_div, clamp, isa, minimum
from ovenbird.backends.cpu.codegen.values import F32, I8, I32, I64, Pointer, Value, vector
from ovenbird.backends.cpu.kernels.arguments import (
    ByteRows,
    Floats,
    Ints,
)
from ovenbird.backends.cpu.kernels.kernel import WIDTH, Call, Extent, Kernel
from ovenbird.backends.cpu.kernels.strips import LINE, PLANES
from ovenbird.backends.cpu.weights.blocks import Block, Encoding, Float, Quant
from ovenbird.backends.cpu.weights.packed import packed_block, packed_size


@dataclass(frozen=True)
class Pack(Kernel):
    """Interleaves rows into the strips that matmuls read. The last row fills up the last strip."""

    encoding: Encoding

    @property
    def scratch_bytes(self) -> int:
        return self.encoding.size * LINE

    def run(self, call: Call, source: ByteRows, rows: Value, blocks: Value, planes: ByteRows) -> None:
        encoding, lanes = self.encoding, isa().lanes
        strip = call.chunk_of(ceil_div(rows, PLANES * lanes))
        with loop(0, PLANES) as plane:
            firsts = [source.at(minimum((strip * PLANES + plane) * lanes + lane, rows - 1)) for lane in range(lanes)]
            with loop(0, blocks) as block:
                sources = [first + block * encoding.size for first in firsts]
                target = planes.at(plane) + (strip * blocks + block) * (packed_size(encoding) * lanes)
                if isinstance(encoding, Quant):
                    _pack_block(encoding, sources, target, call.scratch.view(I8))
                else:
                    target.view(encoding.element).store(vector([at.view(encoding.element).load() for at in sources]))


def _pack_block(quant: Quant, sources: list[Pointer], target: Pointer, scratch: Pointer) -> None:
    rows = [Block(quant.fields, source, 1) for source in sources]
    interleaved = Block(quant.fields, scratch, len(rows))
    for field in quant.fields:
        with loop(0, field.count) as index:
            elements = vector([row.at(field.name, index).load() for row in rows])
            interleaved.at(field.name, index).store(elements)
    packed_block(quant, target).fill(interleaved)


@dataclass(frozen=True)
class GetRows(Kernel):
    """Copies the rows that `ids` name, as floats. An id beyond the table's `rows` gives the nearest row."""

    extent: Extent
    encoding: Encoding
    columns: int

    def run(self, call: Call, table: ByteRows, rows: Value, ids: Ints, out: Floats) -> None:
        encoding = self.encoding
        with loop(*call.share_of(self.extent, self.columns)) as index:
            source, target = table.at(clamp(ids[index].to(I64), 0, rows - 1)), out + index * self.columns
            if isinstance(encoding, Float):
                for column, lanes in pieces(self.columns, WIDTH):
                    (target + column).store(encoding.widen((source.view(encoding.element) + column).load(lanes)))
            else:
                with loop(0, self.columns // encoding.values) as block:
                    _dequantise(encoding, source + block * encoding.size, target + block * encoding.values)


def _dequantise(quant: Quant, source: Pointer, target: Pointer) -> None:
    block = Block(quant.fields, source, 1)
    for group, start in enumerate(range(0, quant.values, quant.group)):
        quads = [quant.quad(block, column)[0] for column in range(start, start + quant.group, 4)]
        scale, base = quant.scaling(block, group)
        for at in range(0, len(quads), 4):
            integers = vector(quads[at : at + 4])
            if quant.table:
                integers = isa().look_up(quant.table, integers.pick([*range(4)] * (isa().lanes // 4))).pick(range(4))
            values = (integers.view(I8).to(I32).to(F32) - quant.offset) * scale[0]
            (target + start + 4 * at).store(values if base is None else values - base[0])
