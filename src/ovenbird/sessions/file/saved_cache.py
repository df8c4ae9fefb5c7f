"""A sequence's cache as records, in the canonical layout that every backend reads and writes."""

import logging
import math
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import pairwise, takewhile
from typing import Any

import numpy as np

from ovenbird.backends.cache import PAGE_TOKENS
from ovenbird.backends.program import Arrays
from ovenbird.base.tokens import Placeholder
from ovenbird.graph.graph import DRAFTER
from ovenbird.runner.model_runner import ModelRunner
from ovenbird.runner.transfer import Block
from ovenbird.runtime.job import Job
from ovenbird.runtime.sequence import Sequence
from ovenbird.sessions.file.records import RecordReader, RecordWriter

_PROBED_TOKENS = 128
_MAX_ERROR = 0.05  # devices, and the q8_0 cache, differ by less
log = logging.getLogger(__name__)

# Both are fixed by the file format.
_BLOCK_ROWS = 128
_WINDOW_ALIGNMENT = 32

_MAX_FOREIGN_RECORD_BYTES = 1 << 31
_MAX_GROWTH = 4  # of a record, by a drafter's arrays
_OTHER_GRAPH = "was saved with another file or graph of this model"


class SavedCache:
    """The part of a session's file that holds its cache."""

    def __init__(self, runner: ModelRunner) -> None:
        self._runner = runner
        self._groups = runner.groups
        self._graph = runner.graph

    def describe(self, sequence: Sequence) -> dict[str, Any]:
        """`stops` are the lengths at which the cache can be resumed: its own, after that of its latest branch point."""
        branch_points = [pages.length for pages in sequence.snapshots if pages.length in sequence.branch_points]
        return {"layout": self._layout(), "stops": sorted({*branch_points[-1:], sequence.computed} - {0})}

    def write(self, sequence: Sequence, stops: list[int], writer: RecordWriter) -> None:
        held = {pages.length: pages for pages in (*sequence.snapshots, sequence.pages)}
        for start, stop in pairwise([0, *stops]):
            blocks = list(self._blocks(start, stop))
            for block, arrays in zip(blocks, self._runner.export_cache(held[stop], blocks), strict=True):
                writer.write(*self._groups[block.group].pack(arrays))

    def read(self, sequence: Sequence, described: Mapping[str, Any], reader: RecordReader) -> bool:
        """Reads to the file's end, into pinned pages. Returns False if the cache has to be computed again."""
        if problem := self._import(sequence, described["layout"], described["stops"], reader):
            log.warning("%s %s; its tokens will be computed again", reader.name, problem)
        while reader.read(_MAX_FOREIGN_RECORD_BYTES):
            pass
        return not problem

    def _import(self, sequence: Sequence, layout: Any, stops: list[int], reader: RecordReader) -> str | None:
        """Returns why the cache cannot be used, if it cannot."""
        ours = self._layout()
        if _without_drafter(layout) != _without_drafter(ours):
            return _OTHER_GRAPH
        read_block = partial(self._read_block, same_drafter=layout["groups"] == ours["groups"])
        probe = None
        if stops and layout.get("graph") != ours["graph"]:
            probe = Probe(self._runner, sequence, stops[-1])
        for stop in stops:
            records = (read_block(reader, block) for block in self._blocks(sequence.computed, stop))
            sequence.imported = True
            if not self._runner.import_cache(sequence, stop, records):
                return "has no room, as the cache is too full"
        return None if probe is None or probe.matches(sequence) else _OTHER_GRAPH

    def _blocks(self, start: int, stop: int) -> Iterator[Block]:
        """The records that take a cache from `start` to `stop`: the new rows that are still seen, and the new state."""
        for index, group in enumerate(self._groups):
            first = stop - 1 if group.recurrent else start
            if group.window:
                first = max(start, (stop - group.window + 1) // _WINDOW_ALIGNMENT * _WINDOW_ALIGNMENT)
            for row in range(first, stop, _BLOCK_ROWS):
                yield Block(index, range(row, min(stop, row + _BLOCK_ROWS)))

    def _read_block(self, reader: RecordReader, block: Block, *, same_drafter: bool) -> tuple[Block, Arrays]:
        """A drafter's arrays end a record. If the file has another drafter or none, ours starts from zeros."""
        group = self._groups[block.group]
        rows = len(block.positions)
        size = group.page_bytes if group.recurrent else group.page_bytes // PAGE_TOKENS * rows
        if same_drafter:
            content = reader.read(size)
        else:
            drafter = [shape for name, shape in group.arrays.items() if name.startswith(DRAFTER)]
            missing = rows * group.dtype.itemsize * sum(map(math.prod, drafter))
            content = reader.read(_MAX_GROWTH * size)[: size - missing] + bytes(missing)
        if len(content) != size:
            raise reader.damaged("a block of the cache has the wrong size")
        # A page outlives its session, and even a masked NaN can spread.
        if not _all_finite(np.frombuffer(content, group.dtype.newbyteorder("<"))):
            raise reader.damaged("the cache holds values that are not finite")
        return block, group.unpack(content, rows)

    def _layout(self) -> dict[str, Any]:
        groups = [
            {
                "recurrent": group.recurrent,
                "window": group.window,
                "type": group.dtype.name,
                "arrays": [[name, list(shape)] for name, shape in group.arrays.items()],
            }
            for group in self._groups
        ]
        return {"graph": self._graph and self._graph.digest, "groups": groups}


def _without_drafter(layout: Any) -> list[dict[str, Any]] | None:
    """A layout's groups, less the arrays of a model's own drafter, or None if it is no layout."""
    try:
        return [
            {**group, "arrays": [array for array in group["arrays"] if not array[0].startswith(DRAFTER)]}
            for group in layout["groups"]
        ]
    except (TypeError, LookupError, AttributeError):
        return None


def _all_finite(values: np.ndarray) -> bool:
    """Compared as integers, since NumPy's float16 arithmetic is slow."""
    if values.dtype.kind == "i":  # as in some bundles
        return True
    signed = f"<i{values.itemsize}"
    unsigned = f"<u{values.itemsize}"
    limits = np.array([np.inf, -np.inf], values.dtype)
    return values.view(signed).max() < limits.view(signed)[0] and values.view(unsigned).max() < limits.view(unsigned)[1]


class Probe:
    """The keys and values of a saved session's first tokens, as this graph computes them.

    They tell whether a saved cache is good although the graph's digest is another. That changes with a release, or
    with how a processor rounds RoPE's constants, which does no harm; and with the metadata, such as RoPE's base.

    Make it before `saved` takes any pages, which it might need. `length` is that of the saved cache.
    """

    def __init__(self, runner: ModelRunner, saved: Sequence, length: int) -> None:
        self._runner = runner
        groups = runner.groups
        self._has_positions = not all(group.recurrent for group in groups)
        whole = [n for n, group in enumerate(groups) if not group.recurrent and (group.window or length + 1) > length]
        first = saved.tokens[: min(length, _PROBED_TOKENS)]
        text = list(takewhile(lambda token: not isinstance(token, Placeholder), first))
        self._block = Block(whole[0], range(len(text))) if whole and text else None
        self._ours = self._compute(runner.driver.new_sequence(saved.namespace, text)) if self._block else None

    def matches(self, saved: Sequence) -> bool:
        if self._ours is None:  # windows that have moved on leave nothing to compare, and a state alone has no RoPE
            return not self._has_positions
        return bool(np.linalg.norm(self._values(saved) - self._ours) <= _MAX_ERROR * np.linalg.norm(self._ours))

    def _compute(self, sequence: Sequence) -> np.ndarray:
        driver = self._runner.driver
        try:
            driver.pin(sequence)
            driver.run([Job(sequence, len(sequence.tokens) - 1)])
            return self._values(sequence)
        finally:
            driver.retire(sequence)

    def _values(self, sequence: Sequence) -> np.ndarray:
        assert self._block
        [arrays] = self._runner.export_cache(sequence.pages, [self._block])
        own = [array.ravel() for name, array in arrays.items() if not name.startswith(DRAFTER)]
        return np.concatenate(own, dtype=np.float32)
