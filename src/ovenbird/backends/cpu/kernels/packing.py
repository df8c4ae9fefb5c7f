"""Kernels that read weights as their file has them."""

from dataclasses import dataclass, field

from ovenbird.backends.cpu.codegen.control import loop, pieces
from ovenbird.backends.cpu.codegen.maths import ceil_div, clamp, minimum, transposed
from ovenbird.backends.cpu.codegen.values import Pointer, Value, vector
from ovenbird.backends.cpu.kernels.arguments import ByteRows, Floats, Ints, Rows
from ovenbird.backends.cpu.kernels.kernel import WIDTH, Call, Kernel
from ovenbird.backends.cpu.kernels.reading import Source
from ovenbird.backends.cpu.kernels.strips import LINE, MAX_LANES, PLANES
from ovenbird.backends.cpu.packed import InterleavedBlock, packed_block, packed_size
from ovenbird.backends.shared.buffers import Extent
from ovenbird.backends.shared.language import F32, I8, I32, I64, isa
from ovenbird.backends.shared.weights.blocks import FLOAT8, Block, Encoding, Float, Fp8, Quant


@dataclass(frozen=True)
class Pack(Kernel):
    """The kernel that interleaves rows into the strips that matmuls read. The last row fills up the last strip."""

    encoding: Encoding

    @property
    def scratch_bytes(self) -> int:
        return self.encoding.size * LINE

    def run(self, call: Call, source: ByteRows, rows: Value, blocks: Value, planes: ByteRows) -> None:
        lanes = isa().lanes
        strip = call.chunk_of(ceil_div(rows, PLANES * lanes))
        with loop(0, PLANES) as plane:
            firsts = [source.at(minimum((strip * PLANES + plane) * lanes + lane, rows - 1)) for lane in range(lanes)]
            _pack_panel(self.encoding, firsts, blocks, planes.at(plane), strip, call.scratch.view(I8))


@dataclass(frozen=True)
class ReadAndPack(Kernel):
    """The kernel that packs a matrix, or a stack of experts, from a user's file. It reads one panel at a time."""

    encoding: Encoding
    row_bytes: int = field(repr=False, compare=False)  # the code does not depend on it

    @property
    def scratch_bytes(self) -> int:
        return self.encoding.size * LINE + MAX_LANES * self.row_bytes

    def run(
        self, call: Call, source: Source, rows: Value, blocks: Value, first: Value, strips: Value, planes: ByteRows
    ) -> None:
        """`rows` counts those of one expert. It packs `strips` from `first`, numbered through the whole stack."""
        lanes = isa().lanes
        scratch = call.scratch.view(I8)
        panel = Rows(scratch + self.encoding.size * LINE, blocks * self.encoding.size)
        chunk = call.chunk_of(strips)
        strips_each = ceil_div(rows, PLANES * lanes)
        expert = (first + chunk) // strips_each
        strip = (first + chunk) % strips_each
        with loop(0, PLANES) as plane:
            row = minimum((strip * PLANES + plane) * lanes, rows - 1)
            count = minimum(rows - row, lanes)
            source.read(panel.first, (expert * rows + row) * panel.stride, count * panel.stride)
            firsts = [panel.at(minimum(lane, count - 1)) for lane in range(lanes)]
            _pack_panel(self.encoding, firsts, blocks, planes.at(plane), chunk, scratch)


def _pack_panel(
    encoding: Encoding, rows: list[Pointer], blocks: Value, plane: Pointer, strip: Value, scratch: Pointer
) -> None:
    with loop(0, blocks) as block:
        sources = [row + block * encoding.size for row in rows]
        target = plane + (strip * blocks + block) * (packed_size(encoding) * len(rows))
        if isinstance(encoding, Quant):
            packed_block(encoding, target).fill(_interleave(encoding, sources, scratch))
        elif isinstance(encoding, Fp8):
            _interleave(encoding, sources, target)
        else:
            target.view(encoding.element).store(vector([at.view(encoding.element).load() for at in sources]))


def _interleave(quant: Quant | Fp8, sources: list[Pointer], target: Pointer) -> Block:
    """One block of each of a panel's rows, as a block whose elements have a lane for each row."""
    lanes = len(sources)
    rows = [InterleavedBlock(quant.fields, source, 1) for source in sources]
    interleaved = InterleavedBlock(quant.fields, target, lanes)
    for each in quant.fields:
        if each.count % lanes == 0:
            with loop(0, each.count, lanes) as index:
                square = transposed([row.at(each.name, index).load(lanes) for row in rows])
                for offset, elements in enumerate(square):
                    interleaved.at(each.name, index + offset).store(elements)
        else:
            with loop(0, each.count) as index:
                interleaved.at(each.name, index).store(vector([row.at(each.name, index).load() for row in rows]))
    return interleaved


@dataclass(frozen=True)
class GetRows(Kernel):
    """A gather of the rows that `ids` name, as floats. An id beyond the table's `rows` gives the nearest row."""

    extent: Extent
    encoding: Encoding
    columns: int

    def run(self, call: Call, table: ByteRows, rows: Value, ids: Ints, out: Floats) -> None:
        encoding = self.encoding
        with loop(*call.share_of(self.extent, self.columns)) as index:
            source = table.at(clamp(ids[index].to(I64), 0, rows - 1))
            target = out + index * self.columns
            if isinstance(encoding, Float):
                for column, lanes in pieces(self.columns, WIDTH):
                    (target + column).store(encoding.widen((source.view(encoding.element) + column).load(lanes)))
            else:
                with loop(0, self.columns // encoding.values) as block:
                    _dequantise(encoding, source + block * encoding.size, target + block * encoding.values)


def _dequantise(quant: Quant | Fp8, source: Pointer, target: Pointer) -> None:
    block = InterleavedBlock(quant.fields, source, 1)
    if isinstance(quant, Fp8):
        target.store(FLOAT8.widen(block.at("pairs").view(I8).load(quant.values)) * block("d")[0])
        return
    for group, start in enumerate(range(0, quant.values, quant.group)):
        quads = [quant.quad(block, column)[0] for column in range(start, start + quant.group, 4)]
        scale, base = quant.scaling(block, group)
        for at in range(0, len(quads), 4):
            integers = vector(quads[at : at + 4])
            if quant.table:
                integers = isa().look_up(quant.table, integers.pick([*range(4)] * (isa().lanes // 4))).pick(range(4))
            values = (integers.view(I8).to(I32).to(F32) - quant.offset) * scale[0]
            (target + start + 4 * at).store(values if base is None else values - base[0])
