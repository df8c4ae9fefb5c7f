"""Matrices on the device: the file's own bytes, reordered so that neighbouring threads read neighbouring memory.

A thread decodes one row, a *unit* of up to 256 columns at a time. A unit has its blocks' fields, widest first so that
all are aligned, and is cut into vectors of up to 16 bytes. The same vector of 32 rows, a *strip*, lies side by side:

    [expert][strip][unit][vector][row of the strip][word of the vector]

What the bytes mean is said once, in `shared.weights`. Those descriptions run here on WGSL's values.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import accumulate, product
from typing import Any, NamedTuple

import numpy as np

from ovenbird.backends.gpu.device import Device, handle_of
from ovenbird.backends.gpu.wgsl.arrays import Array
from ovenbird.backends.gpu.wgsl.maths import unpack_bytes, unpack_halves
from ovenbird.backends.gpu.wgsl.values import Index, Value, as_value, emit, select, vector
from ovenbird.backends.shared.buffers import ITEM, Buffer, dense_strides
from ovenbird.backends.shared.language import F32, I32, bits_of, current_isa
from ovenbird.backends.shared.weights.blocks import RUN, Block, Encoding, Field, Float, Fp8, Quant
from ovenbird.backends.shared.weights.quants import ENCODINGS
from ovenbird.formats.open_file import PIECE_BYTES
from ovenbird.formats.tensor import Tensor

STRIP = 32
QUADS = RUN // 4  # in a run
_MAX_UNIT = 256
_MAX_PADDING = 1.04

Words = Callable[[int], Value]  # loads a word of one unit


@dataclass(frozen=True)
class Layout:
    """How rows of so many `columns` of one type are arranged."""

    encoding: Encoding
    columns: int

    @cached_property
    def unit(self) -> int:
        """Its columns. A row of floats is filled up with zeros to a whole number of units."""
        return RUN if isinstance(self.encoding, Float) else math.gcd(self.columns, _MAX_UNIT)

    @cached_property
    def units(self) -> int:
        return -(-self.columns // self.unit)

    @property
    def runs(self) -> int:
        """Those in a unit."""
        return self.unit // RUN

    @cached_property
    def blocks(self) -> int:
        """Those in a unit."""
        return self.unit // self.encoding.values

    @property
    def fields(self) -> tuple[Field, ...]:
        return (Field("value", self.encoding.element),) if isinstance(self.encoding, Float) else self.encoding.fields

    @cached_property
    def places(self) -> dict[str, tuple[Field, int]]:
        """Each field, and the byte of a unit at which its blocks' copies of it start."""
        fields = sorted(self.fields, key=lambda field: -bits_of(field.element))
        starts = accumulate((field.size * self.blocks for field in fields), initial=0)
        return {field.name: (field, start) for field, start in zip(fields, starts, strict=False)}

    @cached_property
    def lanes(self) -> int:
        """The words in a vector: as many as waste little memory."""
        words = self.blocks * self.encoding.size / ITEM
        return next((n for n in (4, 2) if math.ceil(words / n) * n <= _MAX_PADDING * words), 1)

    @cached_property
    def vectors(self) -> int:
        return math.ceil(self.blocks * self.encoding.size / ITEM / self.lanes)

    @property
    def strip_shape(self) -> tuple[int, ...]:
        return self.units, self.vectors, STRIP, self.lanes

    def units_of(self, rows: np.ndarray) -> np.ndarray:
        """From the bytes of rows as a file has them, to those of each of their units."""
        block_bytes = self._sources[-1][0].stop
        if missing := self.units * self.blocks * block_bytes - rows.shape[1]:
            rows = np.pad(rows, ((0, 0), (0, missing)))
        blocks = rows.reshape(-1, self.blocks, block_bytes)
        units = np.zeros((len(blocks), self.vectors * self.lanes * ITEM), np.uint8)
        for source, start in self._sources:
            copies = blocks[..., source].reshape(len(blocks), -1)
            units[:, start : start + copies.shape[1]] = copies
        return units

    @cached_property
    def _sources(self) -> list[tuple[slice, int]]:
        """Each field's bytes in a block of the file, and its place in a unit."""
        ends = accumulate(field.size for field in self.fields)
        pairs = zip(self.fields, ends, strict=True)
        return [(slice(end - field.size, end), self.places[field.name][1]) for field, end in pairs]

    def strips_of(self, rows: np.ndarray) -> np.ndarray:
        """The same as strips. Rows of zeros fill up the last."""
        if missing := -len(rows) % STRIP:
            rows = np.pad(rows, ((0, missing), (0, 0)))
        vectors = self.units_of(rows).view(f"V{self.lanes * ITEM}").reshape(-1, STRIP, self.units * self.vectors)
        return np.ascontiguousarray(vectors.swapaxes(1, 2)).view(np.uint8)

    def floats(self, word: Words, run: int) -> list[Value]:
        """The 32 weights of one run of a unit, as vectors of four."""
        encoding = self.encoding
        if isinstance(encoding, Quant):
            return [unpack_bytes(quad.bytes, F32) * quad.scale + quad.base for quad in self.integers(word, run)]
        with _decoding():
            if isinstance(encoding, Fp8):
                number, run = divmod(run, encoding.runs)
                values = [encoding.weight(_Block(self, word, number), run * RUN + at) for at in range(RUN)]
            else:
                values = [encoding.widen(_Block(self, word, column)("value")) for column in range(RUN)]
        return [vector(values[first : first + 4]) for first in range(0, RUN, 4)]

    def integers(self, word: Words, run: int) -> list["Quad"]:
        """The same of a quantised type, not yet scaled."""
        with _decoding():
            return [_quad(self, word, column) for column in range(run * RUN, (run + 1) * RUN, 4)]


class Quad(NamedTuple):
    """Four quantised weights: each is one of the signed `bytes` of a word, times `scale`, plus `base`."""

    bytes: Value
    scale: Value
    base: Value


class Part(NamedTuple):
    """As much of a matrix, or of a stack of experts' matrices, as fits one binding."""

    layout: Layout
    words: Buffer
    experts: range
    rows: range

    @property
    def strips(self) -> int:
        return -(-len(self.rows) // STRIP)

    def floats(self, expert: Index, row: Value, unit: Value, run: int) -> list[Value]:
        """`Layout.floats` of one unit. `expert` and `row` count from this part's first."""
        return self.layout.floats(self._reader(expert, row, unit), run)

    def integers(self, expert: Index, row: Value, unit: Value, run: int) -> list[Quad]:
        return self.layout.integers(self._reader(expert, row, unit), run)

    def _reader(self, expert: Index, row: Value, unit: Value) -> Words:
        lanes = self.layout.lanes
        words = Array(self.words, I32, lanes)
        return lambda index: words[expert, row // STRIP, unit, index // lanes, row % STRIP, 0][index % lanes]


def upload(device: Device, tensor: Tensor) -> list[Part]:
    """Put a matrix [rows, columns], or a stack of them, on the device."""
    *_, rows, columns = tensor.shape
    layout = Layout(ENCODINGS[tensor.type.name], columns)
    strip_bytes = ITEM * math.prod(layout.strip_shape)
    most_strips = max(1, device.binding_bytes // strip_bytes)
    most_experts = max(1, most_strips // -(-rows // STRIP))
    parts = []
    for experts, own in product(_cut(range(tensor.rows // rows), most_experts), _cut(range(rows), most_strips * STRIP)):
        shape = (len(experts), -(-len(own) // STRIP), *layout.strip_shape)
        storage = device.resident(ITEM * math.prod(shape))
        offset = 0
        for expert, piece in product(experts, _cut(own, max(1, PIECE_BYTES // strip_bytes) * STRIP)):
            stored = tensor.slice_rows(expert * rows + piece.start, expert * rows + piece.stop)
            strips = layout.strips_of(stored.data.reshape(stored.rows, -1))
            stored.release()
            device.write(strips, handle_of(storage), offset)
            offset += strips.nbytes
        parts.append(Part(layout, Buffer(storage, shape, dense_strides(shape)), experts, own))
    return parts


def _cut(whole: range, most: int) -> list[range]:
    return [whole[start : start + most] for start in range(0, len(whole), most)]


class _Block(Block):
    """One block of a unit, whose words a function loads."""

    def __init__(self, layout: Layout, word: Words, number: int) -> None:
        self._layout = layout
        self._word = word
        self._number = number

    def __call__(self, name: str, index: Any = 0) -> Value:
        field, start = self._layout.places[name]
        bits = bits_of(field.element)
        byte = start + self._number * field.size + index * bits // 8
        word = self._word(byte // ITEM)
        if bits == 32:
            return word.view(field.element)
        return Value((word >> byte % ITEM * 8 & (1 << bits) - 1).text, field.element)


def _quad(layout: Layout, word: Words, column: int) -> Quad:
    quant = layout.encoding
    assert isinstance(quant, Quant)
    number, column = divmod(column, quant.values)
    block = _Block(layout, word, number)
    integers = quant.quad(block, column)
    if quant.table:
        integers = emit(f"pack4xU8({_look_up(quant.table, emit(f'unpack4xU8({integers})', I32, 4))})", I32)
    scale, minimum = quant.scaling(block, column // quant.group)
    base = scale * -quant.offset if quant.offset else as_value(0.0)
    return Quad(integers, scale, base if minimum is None else base - minimum)


def _look_up(table: tuple[int, ...], indices: Value) -> Value:
    """In a table of 16 signed bytes. They are held in four words, as a GPU would keep an indexed array in memory."""
    words = (np.array(table) + 128).astype(np.uint8).view("<u4").tolist()
    even = (indices & 4).equals(0)
    chosen = select(indices < 8, select(even, words[0], words[1]), select(even, words[2], words[3]))
    return (chosen >> (indices & 3) * 8 & 255) - 128


class _Instructions:
    """What the descriptions of weight types need of an instruction set."""

    def from_half(self, bits: Value) -> Value:
        return unpack_halves(bits)[0]

    def gather(self, name: str, words: bytes, indices: Value) -> Value:
        return Array(_codebook(words), I32)[indices]


@cache
def _codebook(words: bytes) -> Buffer:
    return Buffer.over(np.frombuffer(words, np.int32))


@contextmanager
def _decoding() -> Iterator[None]:
    token = current_isa.set(_Instructions())
    try:
        yield
    finally:
        current_isa.reset(token)
