"""A batch as kernels see it: one buffer of 32-bit words, written here and read here.

It has a header, an array for each of the batch's fields, each row's span, a record for each span, and then the page
tables to which the records point, each after its length.
"""

from typing import NamedTuple, get_args

import numpy as np

from ovenbird.backends.batch import Batch
from ovenbird.backends.cache import PAGE_TOKENS, CacheLayout
from ovenbird.backends.gpu.device import Device
from ovenbird.backends.gpu.wgsl.arrays import Array
from ovenbird.backends.gpu.wgsl.values import Index, Value, as_value
from ovenbird.backends.program import Limits
from ovenbird.backends.shared.buffers import ITEM, Buffer, Extent
from ovenbird.backends.shared.language import I32
from ovenbird.base.errors import DeviceError
from ovenbird.graph import Axis, Node, ops

_TOKENS, _OUTPUTS, _SPANS, _LONGEST_SPAN, _RECORD_WORDS, _HEADER_WORDS = range(6)
_FIRST_ROW, _END_ROW, _START, _TABLES = range(4)
_FIELDS = get_args(ops.BatchField)
_MAX_TABLE_WORDS = 1 << 21  # 64 million tokens of context in one step


class Sizes(NamedTuple):
    """What a step's dispatches depend on. No sequence is longer than `context`, which is a power of two."""

    tokens: int
    outputs: int
    spans: int
    longest_span: int
    context: int

    def length(self, extent: Extent) -> int:
        return extent.rows * {None: 1, Axis.TOKENS: self.tokens, Axis.OUTPUTS: self.outputs}[extent.axis]


class SpanWords:
    """One span of an encoded batch: its rows, and its positions from `start` to `stop`."""

    def __init__(self, words: Array, record: Value) -> None:
        self._words = words
        self._record = record
        self.first_row = words[record + _FIRST_ROW]
        self.end_row = words[record + _END_ROW]
        self.start = words[record + _START]
        self.stop = self.position(self.end_row)

    def position(self, row: Value) -> Value:
        return self.start + row - self.first_row

    def page(self, group: int, entry: Index) -> Value:
        return self._words[self._words[self._record + _TABLES + group] + entry]

    def table_length(self, group: int) -> Value:
        return self.page(group, -1)


class BatchWords(NamedTuple):
    """The buffer of an encoded batch of up to `capacity` tokens."""

    buffer: Buffer
    capacity: int

    @classmethod
    def allocate(cls, device: Device, layout: CacheLayout, limits: Limits) -> "BatchWords":
        tables = sum(limits.tokens if g.recurrent else -(-limits.context // PAGE_TOKENS) for g in layout.groups)
        records = limits.sequences * (_TABLES + 2 * len(layout.groups))
        words = _HEADER_WORDS + (len(_FIELDS) + 1) * limits.tokens + records
        words += min(limits.sequences * tables, _MAX_TABLE_WORDS)
        storage = device.resident(ITEM * words, np.zeros(ITEM * words, np.uint8))
        return cls(Buffer(storage, (words,), (1,)), limits.tokens)

    def field(self, node: Node, name: ops.BatchField) -> Buffer:
        return self.buffer.window(node.shape, (1,), self._array_at(_FIELDS.index(name)))

    def encode(self, batch: Batch, groups: int) -> tuple[np.ndarray, Sizes]:
        """Fill in the host's copy, and return the part of it that is in use."""
        records: list[int] = []
        pages: list[int] = []
        owners: list[int] = []
        records_at = self._array_at(len(_FIELDS) + 1)
        pages_at = records_at + len(batch.spans) * (_TABLES + groups)
        for number, (tokens, start, tables, _) in enumerate(batch.spans):
            records += (len(owners), len(owners) + len(tokens), start)
            owners += [number] * len(tokens)
            for table in tables:
                pages.append(len(table))
                records.append(pages_at + len(pages))
                pages += table
        longest = max((len(span.tokens) for span in batch.spans), default=0)
        header = (len(owners), len(batch.output_rows), len(batch.spans), longest)
        words = self.buffer.array("int32", 0)
        end = pages_at + len(pages)
        if end > len(words):
            raise DeviceError(f"one step on a GPU cannot address {len(pages):,} pages; run fewer sessions at once")
        words[:_HEADER_WORDS] = (*header, _TABLES + groups)
        for number, values in enumerate([*(getattr(batch, name) for name in _FIELDS), owners]):
            words[self._array_at(number) :][: len(values)] = values
        words[records_at:end] = records + pages
        context = max((span.stop for span in batch.spans), default=1)
        return words[:end], Sizes(*header, 1 << (context - 1).bit_length())

    def length(self, extent: Extent) -> Value:
        if extent.axis is None:
            return as_value(extent.rows)
        return self._words[_TOKENS if extent.axis is Axis.TOKENS else _OUTPUTS] * extent.rows

    @property
    def spans(self) -> Value:
        return self._words[_SPANS]

    @property
    def longest_span(self) -> Value:
        return self._words[_LONGEST_SPAN]

    def span(self, number: Index) -> SpanWords:
        return SpanWords(self._words, self._words[_RECORD_WORDS] * number + self._array_at(len(_FIELDS) + 1))

    def span_of(self, row: Index) -> SpanWords:
        return self.span(self._words[row + self._array_at(len(_FIELDS))])

    @property
    def _words(self) -> Array:
        return Array(self.buffer, I32)

    def _array_at(self, number: int) -> int:
        return _HEADER_WORDS + number * self.capacity
