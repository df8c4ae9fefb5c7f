"""A sequence's cache as records, in the canonical layout that every backend reads and writes."""

import logging
import math
from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any

import numpy as np

from ovenbird.backends.cache import Group
from ovenbird.graph import Graph
from ovenbird.runtime.driver import Driver
from ovenbird.runtime.pages import PagePool, Pages
from ovenbird.runtime.sequence import Sequence
from ovenbird.sessions.file.probe import Probe
from ovenbird.sessions.file.records import RecordReader, RecordWriter

log = logging.getLogger(__name__)

# Both are fixed by the file format.
_BLOCK_ROWS = 128
_WINDOW_ALIGNMENT = 32

_MAX_FOREIGN_RECORD_BYTES = 1 << 31
_OTHER_GRAPH = "was saved with another file or graph of this model"


class SavedCache:
    def __init__(self, driver: Driver, graph: Graph | None) -> None:
        self._driver = driver
        self._graph = graph

    def describe(self, sequence: Sequence) -> dict[str, Any]:
        """`stops` are the lengths at which the cache can be resumed: its own, after that of its latest checkpoint."""
        checkpoints = [pages.length for pages in sequence.snapshots if pages.length in sequence.checkpoints]
        return {"layout": self._layout(), "stops": sorted({*checkpoints[-1:], sequence.computed} - {0})}

    def write(self, sequence: Sequence, stops: list[int], writer: RecordWriter) -> None:
        """The program is borrowed for one block at a time, so a slow file holds up no other session."""
        held = {pages.length: pages for pages in (*sequence.snapshots, sequence.pages)}
        for start, stop in pairwise([0, *stops]):
            for index, group, rows in _blocks(sequence.pages.pools, start, stop):
                with self._driver.exclusive() as program:
                    arrays = program.cache.read(index, held[stop].tables[index], rows.start, rows.stop)
                stored = (np.ascontiguousarray(arrays[name], group.dtype.newbyteorder("<")) for name in group.arrays)
                writer.write(*(array.data.cast("B") for array in stored))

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
        if not isinstance(layout, dict) or layout.get("groups") != ours["groups"]:
            return _OTHER_GRAPH
        probe = None
        if stops and layout != ours:
            probe = Probe(self._driver, sequence, stops[-1])
        for stop in stops:
            if not self._driver.allocate(sequence, stop):
                return "has no room, as the cache is too full"
            self._import_blocks(sequence.pages, stop, reader)
            sequence.advance(stop, imported=True)
        return None if probe is None or probe.matches(sequence) else _OTHER_GRAPH

    def _import_blocks(self, pages: Pages, stop: int, reader: RecordReader) -> None:
        """One block is read and checked while another thread copies the one before it into its pages."""
        from concurrent.futures import ThreadPoolExecutor

        def store(index: int, start: int, arrays: dict[str, np.ndarray]) -> None:
            with self._driver.exclusive() as program:
                program.cache.write(index, pages.tables[index], start, arrays)

        with ThreadPoolExecutor(1, "ovenbird-load") as helper:
            stored = helper.submit(lambda: None)
            for index, group, rows in _blocks(pages.pools, pages.length, stop):
                arrays = _read_block(reader, group, len(rows))
                stored.result()
                stored = helper.submit(store, index, rows.start, arrays)
            stored.result()

    def _layout(self) -> dict[str, Any]:
        groups = [
            {
                "recurrent": group.recurrent,
                "window": group.window,
                "type": group.dtype.name,
                "arrays": [[name, list(shape)] for name, shape in group.arrays.items()],
            }
            for group in self._driver.program.cache.layout.groups
        ]
        return {"graph": self._graph and self._graph.digest, "groups": groups}


def _blocks(pools: tuple[PagePool, ...], start: int, stop: int) -> Iterator[tuple[int, Group, range]]:
    """The records that take a cache from `start` to `stop`: the new rows that are still seen, and the new state."""
    for index, pool in enumerate(pools):
        group = pool.group
        first = stop - 1 if group.recurrent else start
        if group.window:
            first = max(start, (stop - group.window + 1) // _WINDOW_ALIGNMENT * _WINDOW_ALIGNMENT)
        for row in range(first, stop, _BLOCK_ROWS):
            yield index, group, range(row, min(stop, row + _BLOCK_ROWS))


def _read_block(reader: RecordReader, group: Group, rows: int) -> dict[str, np.ndarray]:
    shapes = {name: shape if group.recurrent else (rows, *shape) for name, shape in group.arrays.items()}
    counts = [math.prod(shape) for shape in shapes.values()]
    size = sum(counts) * group.dtype.itemsize
    if len(content := reader.read(size)) != size:
        raise reader.damaged("a block of the cache has the wrong size")
    values = np.frombuffer(content, group.dtype.newbyteorder("<"))
    if not _all_finite(values):  # a page outlives its session, and even a masked NaN can spread
        raise reader.damaged("the cache holds values that are not finite")
    parts = np.split(values, np.cumsum(counts)[:-1])
    return {name: part.reshape(shape) for (name, shape), part in zip(shapes.items(), parts, strict=True)}


def _all_finite(values: np.ndarray) -> bool:
    """Compared as integers, since NumPy's float16 arithmetic is slow."""
    signed, unsigned = f"<i{values.itemsize}", f"<u{values.itemsize}"
    limits = np.array([np.inf, -np.inf], values.dtype)
    return values.view(signed).max() < limits.view(signed)[0] and values.view(unsigned).max() < limits.view(unsigned)[1]
