"""Sound from a pipe, read as it arrives."""

import threading
from collections.abc import Callable, Iterator
from queue import Empty, Queue

import numpy as np

from ovenbird.base.errors import InputError, needing_extra
from ovenbird.formats.sound.pcm import RawDecoder

Read = Callable[[int], bytes]  # as of an unbuffered file: it returns what there is, and waits only if that is nothing

_READ_BYTES = 1 << 12
_MAX_WAITING = 4096  # blocks; a writer that is further ahead than this is made to wait


def raw_blocks(read: Read) -> Iterator[np.ndarray]:
    """Of 16-bit mono samples with no header."""
    decoder = RawDecoder()
    while data := read(_READ_BYTES):
        yield decoder.decode(data)


def decoded_blocks(read: Read, name: str) -> Iterator[np.ndarray]:
    """Of a file of any kind that can be played from its start, as mono at 16 kHz."""
    with needing_extra("audio", "reading audio files", InputError):
        from ovenbird.formats.sound.containers import stream_blocks
    return stream_blocks(read, name)


def as_it_arrives(blocks: Iterator[np.ndarray], stall_seconds: float) -> Iterator[np.ndarray | None]:
    """All that has come since the last piece, or None when nothing has for `stall_seconds`.

    A thread reads on while the caller works, since a recorder whose pipe is full drops sound.
    """
    waiting: Queue[np.ndarray | Exception | None] = Queue(_MAX_WAITING)

    def read() -> None:
        try:
            for block in blocks:
                waiting.put(block)
            waiting.put(None)
        except Exception as error:
            waiting.put(error)

    threading.Thread(target=read, name="ovenbird-sound", daemon=True).start()
    while True:
        try:
            items = [waiting.get(timeout=stall_seconds)]
        except Empty:
            yield None
            continue
        items += [waiting.get() for _ in range(waiting.qsize())]
        if arrived := [item for item in items if isinstance(item, np.ndarray)]:
            yield np.concatenate(arrived)
        if isinstance(items[-1], Exception):
            raise items[-1]
        if items[-1] is None:
            return
