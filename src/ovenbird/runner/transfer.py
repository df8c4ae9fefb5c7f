"""Moving a sequence's cache out of a program and into one, in the canonical layout, while steps go on."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ovenbird.backends.program import Arrays
from ovenbird.runtime.driver import Driver
from ovenbird.runtime.pages import Pages
from ovenbird.runtime.sequence import Sequence

_IMPORTED_AT_ONCE = 32 << 20  # bytes. Each borrowing of the program waits for a step to end


class Block(NamedTuple):
    """Some positions of one cache group: the unit in which a cache is exported and imported."""

    group: int
    positions: range


def export_cache(driver: Driver, pages: Pages, blocks: Iterable[Block]) -> Iterator[Arrays]:
    for group, positions in blocks:
        with driver.exclusive() as program:
            arrays = program.cache.read(group, pages.tables[group], positions.start, positions.stop)
        yield arrays


def import_cache(driver: Driver, sequence: Sequence, stop: int, blocks: Iterable[tuple[Block, Arrays]]) -> bool:
    if not driver.allocate(sequence, stop):
        return False
    for batch in _in_batches(blocks):
        with driver.exclusive() as program:
            for (group, positions), arrays in batch:
                program.cache.write(group, sequence.pages.tables[group], positions.start, arrays)
    sequence.advance(stop)
    return True


def _in_batches(blocks: Iterable[tuple[Block, Arrays]]) -> Iterator[list[tuple[Block, Arrays]]]:
    batch = []
    size = 0
    for block, arrays in blocks:
        batch.append((block, arrays))
        size += sum(array.nbytes for array in arrays.values())
        if size >= _IMPORTED_AT_ONCE:
            yield batch
            batch.clear()
            size = 0
    yield batch
