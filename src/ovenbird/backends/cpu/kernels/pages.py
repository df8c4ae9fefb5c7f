"""How keys and values lie in a page, and the kernel that puts them there.

Each head has its keys as [size, token], so that a vector of scores needs no sum across lanes, and its values as
[token, size]. With `q8_0` they are int8, followed by a float16 scale for every 32 of a token's values.
"""

import math
from dataclasses import dataclass

from ovenbird.backends.cache import FLOAT16_MAX, PAGE_TOKENS
from ovenbird.backends.cpu.codegen.control import loop, pieces
from ovenbird.backends.cpu.codegen.maths import clamp, fold_lanes, maximum, round_to_int
from ovenbird.backends.cpu.codegen.values import Index, Pointer, Value, as_value
from ovenbird.backends.cpu.kernels.arguments import (
    ByteRows,
    FloatRows,
    Many,
)
from ovenbird.backends.cpu.kernels.kernel import Call, Kernel
from ovenbird.backends.shared.buffers import Extent
from ovenbird.backends.shared.language import F32, I8, I16, I32, isa
from ovenbird.backends.shared.quantised_cache import MAX_SCALE, SCALE_GROUP, scale_for
from ovenbird.graph.ops import KVSlot


@dataclass(frozen=True)
class HeadLayout:
    """One head's keys or values in one page."""

    size: int
    transposed: bool
    quantised: bool

    @property
    def value_bytes(self) -> int:
        return 1 if self.quantised else 2

    @property
    def groups(self) -> int:
        return math.ceil(self.size / SCALE_GROUP) if self.quantised else 0

    @property
    def bytes(self) -> int:
        return PAGE_TOKENS * (self.size * self.value_bytes + 2 * self.groups)

    def address(self, head: Pointer, token: Index, column: Index) -> Pointer:
        return head.view(I8 if self.quantised else I16) + self._index(token, column, self.size)

    def load(self, head: Pointer, token: Index, column: Index, lanes: int) -> Value:
        """Adjacent values: of successive tokens if `transposed`, else of successive columns."""
        stored = self.address(head, token, column).load(lanes)
        if not self.quantised:
            return isa().from_half(stored)
        scale = self._scale(head, token, column).load(lanes if self.transposed else None)
        return stored.to(I32).to(F32) * isa().from_half(scale)

    def store(self, head: Pointer, token: Value, source: Pointer) -> None:
        limit = 127 * MAX_SCALE if self.quantised else FLOAT16_MAX
        for column, lanes in pieces(self.size, SCALE_GROUP):
            values = clamp((source + column).load(lanes), -limit, limit)
            if self.quantised:
                scale = scale_for(fold_lanes(abs(values), maximum), maximum)
                self._scale(head, token, column).store(isa().to_half(scale))
                stored = round_to_int(values / scale).to(I8)
            else:
                stored = isa().to_half(values)
            self.address(head, token, column).scatter(stored, PAGE_TOKENS if self.transposed else 1)

    def _scale(self, head: Pointer, token: Index, column: Index) -> Pointer:
        return (head + PAGE_TOKENS * self.size).view(I16) + self._index(token, column // SCALE_GROUP, self.groups)

    def _index(self, token: Index, column: Index, columns: int) -> Value:
        return as_value(column * PAGE_TOKENS + token if self.transposed else token * columns + column)


@dataclass(frozen=True)
class PageLayout:
    """One slot's share of a page: every head's keys, every head's values, then the index keys of sparse attention.

    A `latent` slot stores no values: they are the first columns of its keys.
    """

    heads: int
    keys: HeadLayout
    values: HeadLayout
    index: HeadLayout
    latent: bool

    @classmethod
    def of(cls, slot: KVSlot, *, quantised: bool = False) -> "PageLayout":
        keys = HeadLayout(slot.key_size, True, quantised)
        values = HeadLayout(slot.value_size, False, quantised)
        return cls(slot.heads, keys, values, HeadLayout(slot.index_size, True, quantised), slot.latent)

    @property
    def sections(self) -> list[tuple[int, HeadLayout]]:
        """The heads of each of `KVSlot.arrays`, and their layout."""
        sections = [(self.heads, self.keys)]
        if not self.latent:
            sections.append((self.heads, self.values))
        if self.index.size:
            sections.append((1, self.index))
        return sections

    @property
    def bytes(self) -> int:
        return sum(heads * layout.bytes for heads, layout in self.sections)

    def keys_of(self, page: Pointer, head: Value) -> Pointer:
        return page + head * self.keys.bytes

    def values_of(self, page: Pointer, head: Value) -> Pointer:
        return page + self.heads * self.keys.bytes + head * self.values.bytes

    def index_of(self, page: Pointer) -> Pointer:
        return page + (self.bytes - self.index.bytes)


@dataclass(frozen=True)
class StoreKeys(Kernel):
    """The kernel that writes new rows to the pages. There is a source for each of the layout's sections.

    `group` is the cache group whose tables apply. Without one, the rows fill the pages in order.
    """

    extent: Extent
    layout: PageLayout
    group: int | None

    def run(self, call: Call, pages: ByteRows, sources: Many[FloatRows]) -> None:
        with loop(*call.share_of(self.extent, 256)) as row:
            position = row
            number = row // PAGE_TOKENS
            if self.group is not None:
                span = call.batch.span_of(row)
                position = span.position(row)
                number = span.page(self.group, position // PAGE_TOKENS)
            section = pages.at(number)
            for index, (heads, layout) in enumerate(self.layout.sections):
                source = sources[index]
                with loop(0, heads) as head:
                    target = section + head * layout.bytes
                    layout.store(target, position % PAGE_TOKENS, source.at(row) + head * layout.size)
                section += heads * layout.bytes
