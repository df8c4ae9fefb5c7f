"""A batch as kernels see it: one array of 32-bit words, written here and read here."""

from array import array

from ovenbird.backends.batch import Batch
from ovenbird.backends.cpu.codegen.control import Variable, repeat
from ovenbird.backends.cpu.codegen.values import Index, Pointer, Value
from ovenbird.backends.shared.language import I64
from ovenbird.graph import Axis

_TOKENS, _OUTPUTS, _SPANS, _LONGEST, _THREADS, _SPAN_WORDS, _HEADER_WORDS = range(7)
_FIRST_ROW, _END_ROW, _START, _TABLES = range(4)


def encode_batch(batch: Batch, groups: int, threads: int) -> array:
    """A header, a record for each span, then the page tables to which the records point, each after its length."""
    records: list[int] = []
    pages: list[int] = []
    pages_at = _HEADER_WORDS + len(batch.spans) * (_TABLES + groups)
    row = 0
    longest = 0
    for tokens, start, tables, _ in batch.spans:
        records += (row, row + len(tokens), start)
        row += len(tokens)
        longest = max(longest, start + len(tokens))
        for table in tables:
            pages.append(len(table))
            records.append(pages_at + len(pages))
            pages += table
    header = [row, len(batch.output_rows), len(batch.spans), longest, threads, _TABLES + groups]
    return array("i", header + records + pages)


class SpanWords:
    """One span of an encoded batch."""

    def __init__(self, words: Pointer, record: Pointer) -> None:
        self._words = words
        self._record = record
        self.first_row = record[_FIRST_ROW].to(I64)
        self.end_row = record[_END_ROW].to(I64)
        self.start = record[_START].to(I64)

    def position(self, row: Value) -> Value:
        return self.start + row - self.first_row

    def page(self, group: int, entry: Index) -> Value:
        return (self._words + self._record[_TABLES + group].to(I64))[entry].to(I64)

    def table_length(self, group: int) -> Value:
        return self.page(group, -1)


class BatchWords:
    """An encoded batch."""

    def __init__(self, words: Pointer) -> None:
        self._words = words
        self.spans = words[_SPANS].to(I64)
        self.longest = words[_LONGEST].to(I64)
        self.threads = words[_THREADS].to(I64)

    def length(self, axis: Axis) -> Value:
        return self._words[_TOKENS if axis == Axis.TOKENS else _OUTPUTS].to(I64)

    def span(self, index: Index) -> SpanWords:
        return SpanWords(self._words, self._words + _HEADER_WORDS + self._words[_SPAN_WORDS].to(I64) * index)

    def span_of(self, row: Value) -> SpanWords:
        index = Variable(0)
        with repeat() as search:
            search.leave_if(row < self.span(index.value).end_row)
            index.value += 1
        return self.span(index.value)
