"""A sequence's cache as records, in the canonical layout that every backend reads and writes."""

import logging
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ovenbird.backends.cache import Group
from ovenbird.runtime.pages import PagePool, Pages
from ovenbird.runtime.sequence import Sequence
from ovenbird.sessions.core import Core
from ovenbird.sessions.file.records import RecordReader, RecordWriter

log = logging.getLogger(__name__)

# Both are fixed by the file format.
_BLOCK_ROWS = 128
_WINDOW_ALIGNMENT = 32

_MAX_FOREIGN_RECORD_BYTES = 1 << 31


def describe(core: Core, sequence: Sequence) -> dict[str, Any]:
    """`stops` are the lengths at which the cache can be resumed: its own, after that of the latest marked snapshot."""
    marked = [pages.length for pages in sequence.snapshots if pages.length in sequence.marks]
    return {"layout": _layout(core), "stops": sorted({*marked[-1:], sequence.pages.length} - {0})}


def write_cache(core: Core, sequence: Sequence, stops: list[int], writer: RecordWriter) -> None:
    """The program is borrowed for one block at a time, so a slow file holds up no other session."""
    held = {pages.length: pages for pages in (*sequence.snapshots, sequence.pages)}
    for start, stop in zip([0, *stops], stops, strict=False):
        for index, group, rows in _blocks(sequence.pages.pools, start, stop):
            with core.runner.exclusive() as program:
                arrays = program.cache.read(index, held[stop].tables[index], rows.start, rows.stop)
            stored = (np.ascontiguousarray(arrays[name], group.dtype.newbyteorder("<")) for name in group.arrays)
            writer.write(*(array.data.cast("B") for array in stored))


def read_cache(core: Core, sequence: Sequence, described: Mapping[str, Any], reader: RecordReader) -> None:
    """Reads to the file's end. A cache that this program cannot take is only checked, and later computed again."""
    runner, stops = core.runner, described["stops"]
    if described["layout"] != _layout(core):
        log.warning(
            "%s was saved with another file or graph of this model; its tokens will be computed again", reader.name
        )
        stops = []
    for start, stop in zip([0, *stops], stops, strict=False):
        with runner.exclusive(), runner.locked():
            if sequence.forgets:
                sequence.marks = {start}
                sequence.snapshot()
            has_room = runner.make_room(sequence, stop)
        if not has_room:
            log.warning("the cache is too full to take that of %s; its tokens will be computed again", reader.name)
            with runner.locked():
                sequence.truncate(0)
            break
        _import_blocks(core, sequence.pages, stop, reader)
        sequence.pages.length, sequence.imported = stop, True
    while reader.read(_MAX_FOREIGN_RECORD_BYTES):
        pass


def _import_blocks(core: Core, pages: Pages, stop: int, reader: RecordReader) -> None:
    """One block is read and checked while another thread copies the one before it into its pages."""
    from concurrent.futures import ThreadPoolExecutor

    def store(index: int, start: int, arrays: dict[str, np.ndarray]) -> None:
        with core.runner.exclusive() as program:
            program.cache.write(index, pages.tables[index], start, arrays)

    with ThreadPoolExecutor(1, "ovenbird-load") as helper:
        stored = helper.submit(lambda: None)
        for index, group, rows in _blocks(pages.pools, pages.length, stop):
            arrays = _read_block(reader, group, len(rows))
            stored.result()
            stored = helper.submit(store, index, rows.start, arrays)
        stored.result()


def _layout(core: Core) -> dict[str, Any]:
    groups = [
        {
            "recurrent": group.recurrent,
            "window": group.window,
            "type": group.dtype.name,
            "arrays": [[name, list(shape)] for name, shape in group.arrays.items()],
        }
        for group in core.runner.program.cache.layout.groups
    ]
    return {"graph": core.model.graph and core.model.graph.digest, "groups": groups}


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
