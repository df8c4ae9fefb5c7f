"""Keys and values in pages: their layout, and the kernel that puts them there."""

from dataclasses import dataclass

from ovenbird.backends.cache import FLOAT16_MAX, PAGE_TOKENS
from ovenbird.backends.gpu.batch_words import BatchWords
from ovenbird.backends.gpu.kernels.kernel import ForEach
from ovenbird.backends.gpu.kernels.rope import Heads
from ovenbird.backends.gpu.wgsl.arrays import Array, Indices, unravel
from ovenbird.backends.gpu.wgsl.control import when
from ovenbird.backends.gpu.wgsl.maths import clamp, pack_halves, unpack_halves
from ovenbird.backends.gpu.wgsl.values import Index, Value, as_value, vector
from ovenbird.backends.shared.buffers import Buffer, Storage, fixed_lengths
from ovenbird.backends.shared.language import I32
from ovenbird.graph.node import Shape


def page_words(heads: int, size: int) -> int:
    return PAGE_TOKENS * heads * -(-size // 4) * 2


def paged(storage: Storage, heads: int, size: int, *, transposed: bool) -> Buffer:
    """Pages of float16 as words [page, token, head, quad, 2]. The shape is one page's, as their number may grow.

    Attention gives a thread a key, but a column of the values. So keys are `transposed`: for neighbouring threads to
    read neighbouring memory, the same quad of a page's tokens lies side by side.
    """
    quads = -(-size // 4)
    token, quad = (2, 2 * PAGE_TOKENS) if transposed else (2 * quads, 2)
    strides = (page_words(heads, size), token, page_words(1, size), quad, 1)
    return Buffer(storage, (1, PAGE_TOKENS, heads, quads, 2), strides)


def read_quad(pages: Buffer, page: Value, position: Value, head: Index, quad: Index) -> Value:
    words = Array(pages, I32, 2)[page, position % PAGE_TOKENS, head, quad, 0]
    low, high = (unpack_halves(words[lane]) for lane in range(2))
    return vector([low[0], low[1], high[0], high[1]])


@dataclass(frozen=True)
class StoreKeys(ForEach):
    """Rounds each section's new rows, such as keys and values, into its pages: the cache's, if there is a `group`."""

    sections: tuple[tuple[Heads, Buffer], ...]
    group: int | None

    @property
    def shape(self) -> Shape:
        quads = sum(heads * quads for _, _, heads, quads, _ in (fixed_lengths(to.shape) for _, to in self.sections))
        return self.sections[0][0].x.shape[0], quads

    def compute(self, batch: BatchWords, index: Indices) -> None:
        row, number = map(as_value, index)
        position = row
        page = row // PAGE_TOKENS
        if self.group is not None:
            span = batch.span_of(row)
            position = span.position(row)
            page = span.page(self.group, position // PAGE_TOKENS)
        for source, pages in self.sections:
            heads, quads = fixed_lengths(pages.shape)[2:4]
            with when((number >= 0) & (number < heads * quads)):
                head, quad = unravel(number, (heads, quads))
                values = clamp(source.quad(row, head, quad), -FLOAT16_MAX, FLOAT16_MAX)
                words = [pack_halves(vector([values[lane], values[lane + 1]])) for lane in (0, 2)]
                Array(pages, I32, 2)[page, position % PAGE_TOKENS, head, quad, 0] = vector(words)
            number -= heads * quads
