"""Keys and values in pages: their layout, and the kernel that puts them there."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from ovenbird.backends.cache import FLOAT16_MAX, PAGE_TOKENS
from ovenbird.backends.gpu.batch_words import BatchWords
from ovenbird.backends.gpu.kernels.kernel import ForEach
from ovenbird.backends.gpu.kernels.rope import Heads
from ovenbird.backends.gpu.wgsl.arrays import Array, Indices, unravel
from ovenbird.backends.gpu.wgsl.control import Variable, loop, when
from ovenbird.backends.gpu.wgsl.maths import (
    clamp,
    largest_lane,
    maximum,
    minimum,
    pack_bytes,
    pack_halves,
    unpack_bytes,
    unpack_halves,
)
from ovenbird.backends.gpu.wgsl.values import Index, Value, as_value, call, vector
from ovenbird.backends.shared.buffers import Buffer, Storage
from ovenbird.backends.shared.language import F32, I32
from ovenbird.backends.shared.quantised_cache import MAX_SCALE, SCALE_GROUP, quantise_rows, scale_for
from ovenbird.graph.node import Shape

_GROUP_QUADS = SCALE_GROUP // 4


class Pages(NamedTuple):
    """One array of the cache, in float16. A head's values at one position are a *row*, made of *quads* of four.

    Attention gives a thread a key, but a column of the values. So keys are `transposed`: for neighbouring threads to
    read neighbouring memory, the same quad of a page's tokens lies side by side.
    """

    storage: Storage
    heads: int
    size: int
    transposed: bool

    @property
    def quads(self) -> int:
        return -(-self.size // 4)

    @property
    def row_shape(self) -> tuple[int, int]:
        """The items of a row, and the words of an item."""
        return self.quads, 2

    @property
    def pieces(self) -> int:
        """Those of a row that `store` takes one at a time."""
        return self.quads

    @property
    def page_words(self) -> int:
        items, lanes = self.row_shape
        return PAGE_TOKENS * self.heads * items * lanes

    @property
    def words(self) -> Buffer:
        """[page, token, head, item, word]. The shape is one page's, as their number may grow."""
        items, lanes = self.row_shape
        token, item = (lanes, lanes * PAGE_TOKENS) if self.transposed else (lanes * items, lanes)
        strides = (self.page_words, token, self.page_words // self.heads, item, 1)
        return Buffer(self.storage, (1, PAGE_TOKENS, self.heads, items, lanes), strides)

    def quad(self, row: Indices, quad: Index) -> Value:
        """`row` is a page, a token of it and a head."""
        words = Array(self.words, I32, 2)[*row, quad, 0]
        low, high = (unpack_halves(words[lane]) for lane in range(2))
        return vector([low[0], low[1], high[0], high[1]])

    def pair(self, row: Indices, pair: Value) -> Value:
        return unpack_halves(Array(self.words, I32)[*row, pair // 2, pair % 2])

    def store(self, row: Indices, piece: Index, source: Callable[[Index], Value]) -> None:
        """`source` gives a quad of the row."""
        values = clamp(source(piece), -FLOAT16_MAX, FLOAT16_MAX)
        words = [pack_halves(vector([values[lane], values[lane + 1]])) for lane in (0, 2)]
        Array(self.words, I32, 2)[*row, piece, 0] = vector(words)

    def encode(self, rows: np.ndarray) -> np.ndarray:
        """On the host: from floats [token, head, column] to words [token, head, word]."""
        return _as_words(rows.clip(-FLOAT16_MAX, FLOAT16_MAX).astype(np.float16), 4)

    def decode(self, words: np.ndarray) -> np.ndarray:
        return words.view(np.float16)[..., : self.size]


class QuantisedPages(Pages):
    """The same for `cache_type="q8_0"`. A quad is one word, and after a row's quads come its scales, two to a word."""

    @property
    def row_shape(self) -> tuple[int, int]:
        return self.quads + self.pieces, 1

    @property
    def pieces(self) -> int:
        return -(-self.size // (2 * SCALE_GROUP))

    def quad(self, row: Indices, quad: Index) -> Value:
        return unpack_bytes(Array(self.words, I32)[*row, quad, 0], F32) * self._scale(row, quad)

    def pair(self, row: Indices, pair: Value) -> Value:
        levels = unpack_bytes(Array(self.words, I32)[*row, pair // 2, 0] >> pair % 2 * 16, F32)
        return vector([levels[0], levels[1]]) * self._scale(row, pair // 2)

    def store(self, row: Indices, piece: Index, source: Callable[[Index], Value]) -> None:
        words = Array(self.words, I32)
        limit = 127 * MAX_SCALE
        scales = []
        for group in range(2):
            start = as_value((2 * piece + group) * _GROUP_QUADS)
            stop = minimum(start + _GROUP_QUADS, self.quads)
            largest = Variable(0.0)
            with loop(start, stop) as quad:
                largest.value = maximum(largest.value, largest_lane(abs(source(quad))))
            scale = scale_for(clamp(largest.value, 0.0, limit), maximum)
            with loop(start, stop) as quad:
                words[*row, quad, 0] = pack_bytes(call("round", clamp(source(quad), -limit, limit) / scale))
            scales.append(scale)
        words[*row, self.quads + piece, 0] = pack_halves(vector(scales))

    def encode(self, rows: np.ndarray) -> np.ndarray:
        levels, scales = quantise_rows(rows)
        return np.concatenate([_as_words(levels.astype(np.int8), 4), _as_words(scales.astype(np.float16), 2)], axis=-1)

    def decode(self, words: np.ndarray) -> np.ndarray:
        levels = words.view(np.int8)[..., : self.size]
        scales = words.view(np.float16)[..., 2 * self.quads :]
        return levels * scales.repeat(SCALE_GROUP, axis=-1)[..., : self.size]

    def _scale(self, row: Indices, quad: Index) -> Value:
        group = quad // _GROUP_QUADS
        return unpack_halves(Array(self.words, I32)[*row, self.quads + group // 2, 0] >> group % 2 * 16)[0]


def _as_words(rows: np.ndarray, multiple: int) -> np.ndarray:
    """Each row is first filled up with zeros, to a `multiple` of values."""
    return np.ascontiguousarray(np.pad(rows, ((0, 0), (0, 0), (0, -rows.shape[-1] % multiple)))).view(np.int32)


@dataclass(frozen=True)
class StoreKeys(ForEach):
    """Rounds each section's new rows, such as keys and values, into its pages: the cache's, if there is a `group`."""

    sections: tuple[tuple[Heads, Pages], ...]
    group: int | None

    @property
    def shape(self) -> Shape:
        tokens = self.sections[0][0].x.shape[0]
        return tokens, sum(pages.heads * pages.pieces for _, pages in self.sections)

    def compute(self, batch: BatchWords, index: Indices) -> None:
        token, number = map(as_value, index)
        position = token
        page = token // PAGE_TOKENS
        if self.group is not None:
            span = batch.span_of(token)
            position = span.position(token)
            page = span.page(self.group, position // PAGE_TOKENS)
        for source, pages in self.sections:
            with when((number >= 0) & (number < pages.heads * pages.pieces)):
                head, piece = unravel(number, (pages.heads, pages.pieces))
                pages.store((page, position % PAGE_TOKENS, head), piece, partial(source.quad, token, head))
            number -= pages.heads * pages.pieces
