"""Telling whether a saved cache means what this graph would compute, when the graph's digest is another.

The weights are known to be the same. A digest also changes with a release, or with how a processor rounds the constants
of RoPE, and the cache is still good. It is not when the metadata differs, as with another RoPE base or scaling. So the
first few tokens are computed again, and their keys and values are compared with the saved ones.
"""

from itertools import takewhile

import numpy as np

from ovenbird.backends.batch import Span
from ovenbird.backends.cache import Cache
from ovenbird.base.media import Placeholder
from ovenbird.runtime.driver import Driver
from ovenbird.runtime.job import Job
from ovenbird.runtime.sequence import Sequence

_PROBED_TOKENS = 128
_MAX_ERROR = 0.05  # devices, and the q8_0 cache, differ by less


class Probe:
    """Make it before `saved` takes any pages, which it might need. `length` is that of the saved cache."""

    def __init__(self, driver: Driver, saved: Sequence, length: int) -> None:
        self._driver = driver
        groups = driver.program.cache.layout.groups
        self._has_positions = not all(group.recurrent for group in groups)
        whole = [n for n, group in enumerate(groups) if not group.recurrent and (group.window or length + 1) > length]
        self._job = None
        text = list(
            takewhile(lambda token: not isinstance(token, Placeholder), saved.tokens[: min(length, _PROBED_TOKENS)])
        )
        if whole and text:
            sequence = driver.new_sequence(saved.lora, text)
            self._job = _KeysAndValues(sequence, driver.program.cache, whole[0])
            driver.complete([self._job])

    def matches(self, saved: Sequence) -> bool:
        if self._job is None:  # windows that have moved on leave nothing to compare, and a state alone has no RoPE
            return not self._has_positions
        with self._driver.exclusive():
            theirs = self._job.rows_of(saved)
        ours = self._job.result
        return bool(np.linalg.norm(theirs - ours) <= _MAX_ERROR * np.linalg.norm(ours))


class _KeysAndValues(Job):
    def __init__(self, sequence: Sequence, cache: Cache, group: int) -> None:
        super().__init__(sequence, len(sequence.tokens) - 1)
        self.result = np.zeros(1, np.float32)
        self._cache = cache
        self._group = group

    def rows_of(self, sequence: Sequence) -> np.ndarray:
        arrays = self._cache.read(self._group, sequence.pages.tables[self._group], 0, len(self.sequence.tokens))
        return np.concatenate([array.ravel() for array in arrays.values()], dtype=np.float32)

    def receive(self, span: Span, rows: np.ndarray, seconds: float) -> bool:
        if span.outputs:
            self.result = self.rows_of(self.sequence)
        return super().receive(span, rows, seconds)

    def conclude(self) -> None:
        self.sequence.truncate(0)
