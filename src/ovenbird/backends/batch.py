"""One step's work, in integers."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ovenbird.graph.ops import BatchField


class Span(NamedTuple):
    """A run of one sequence's tokens, the first at position `start`. The last `outputs` of them need results.

    `tables` has one page table for each of the cache's groups. In a K/V group, entry i is the page of positions
    i * PAGE_TOKENS onwards, up to the span's last; entries wholly behind the first token's window may be NULL_PAGE.
    In a recurrent group the first entry is the page of the state, which is updated in place and taken as zero when
    `start` is 0. If the group `rolls_back`, n more entries mean that the last n tokens are a draft: the first page
    stops before them, and the state after each goes to a page of its own.
    """

    tokens: Sequence[int]
    start: int
    tables: Sequence[Sequence[int]]
    outputs: int = 1

    @property
    def stop(self) -> int:
        return self.start + len(self.tokens)


class Batch:
    """The spans of all sequences on one flat token axis. No span writes a page that another one reads."""

    __slots__ = ("output_rows", "positions", "row_starts", "spans", "tokens")

    def __init__(self, spans: Sequence[Span] = ()) -> None:
        self.spans = spans
        self.tokens: list[int] = []
        self.positions: list[int] = []
        self.output_rows: list[int] = []
        self.row_starts = [0]  # span i has the rows row_starts[i]:row_starts[i + 1]
        for tokens, start, _, outputs in spans:
            self.tokens += tokens
            end = len(self.tokens)
            self.positions += range(start, start + len(tokens))
            self.output_rows += range(end - outputs, end)
            self.row_starts.append(end)

    def array(self, field: BatchField) -> np.ndarray:
        return np.array(getattr(self, field), np.int32)
