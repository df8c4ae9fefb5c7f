"""Sparse attention's choice of keys: score each block of the cache by its index key, and keep the best."""

from dataclasses import dataclass

from ovenbird.backends.cache import PAGE_TOKENS
from ovenbird.backends.cpu.codegen.control import Variable, loop, pieces, select, when
from ovenbird.backends.cpu.codegen.maths import ceil_div, fold_lanes, maximum
from ovenbird.backends.cpu.codegen.values import Pointer, Value, constant
from ovenbird.backends.cpu.kernels.arguments import ByteRows, FloatRows, IntRows
from ovenbird.backends.cpu.kernels.float_matmul import Tile
from ovenbird.backends.cpu.kernels.kernel import WIDTH, Call, Kernel
from ovenbird.backends.cpu.kernels.pages import PageLayout
from ovenbird.backends.shared.language import F32, I32, I64, isa
from ovenbird.graph import Axis


@dataclass(frozen=True)
class ChooseBlocks(Kernel):
    """The kernel that chooses the blocks of keys that each token attends to.

    A token's row of `out` has a word for each page, with a bit for each key in it that the token may see.
    """

    layout: PageLayout
    group: int
    heads: int
    block_size: int
    blocks_kept: int
    max_pages: int

    @property
    def page_blocks(self) -> int:
        return PAGE_TOKENS // self.block_size

    @property
    def scratch_bytes(self) -> int:
        return 4 * (self.heads * PAGE_TOKENS + self.max_pages * self.page_blocks + WIDTH)

    def run(self, call: Call, queries: FloatRows, pages: ByteRows, out: IntRows) -> None:
        token = call.chunk_of(call.batch.length(Axis.TOKENS))
        span = call.batch.span_of(token)
        length = span.position(token) + 1
        complete = length // self.block_size
        with loop(0, ceil_div(length, PAGE_TOKENS)) as entry:
            out.at(token)[entry] = -1
        with when(complete > self.blocks_kept):
            scores = call.scratch + self.heads * PAGE_TOKENS
            with loop(0, ceil_div(complete, self.page_blocks)) as entry:
                keys = self.layout.index_of(pages.at(span.page(self.group, entry)))
                (scores + entry * self.page_blocks).store(self._score(queries.at(token), keys, call.scratch))
            # No score is negative, so their bits are in the same order as they are.
            self._hide_the_rest(scores.view(I32), complete, out.at(token))

    def _score(self, queries: Pointer, keys: Pointer, products: Pointer) -> Value:
        """The scores of one page's blocks."""
        index = self.layout.index
        for first, count in pieces(self.heads, isa().float_tiles[0]):
            tile = Tile(count, PAGE_TOKENS)
            with loop(0, index.size) as column:
                factors = [queries[(first + head) * index.size + column] for head in range(count)]
                tile.add(factors, lambda at, lanes: index.load(keys, at, column, lanes))
            tile.store([products + (first + head) * PAGE_TOKENS for head in range(count)])
        total = Variable(constant(0, F32, PAGE_TOKENS))
        with loop(0, self.heads) as row:
            total.value += maximum((products + row * PAGE_TOKENS).load(PAGE_TOKENS), 0.0)
        return total.value.pick(range(self.block_size - 1, PAGE_TOKENS, self.block_size))

    def _hide_the_rest(self, scores: Pointer, blocks: Value, words: Pointer) -> None:
        """Find the lowest score that is kept, one bit at a time, and clear the bits of the blocks below it."""
        (scores + blocks).store(constant(-1, I32, WIDTH))

        def above(threshold: Value) -> Value:
            counts = Variable(constant(0, I32, WIDTH))
            with loop(0, blocks, WIDTH) as first:
                counts.value += ((scores + first).load(WIDTH) > threshold).to(I32, signed=False)
            return fold_lanes(counts.value).to(I64)

        lowest = Variable(constant(0, I32))
        with loop(0, 31) as step:
            trial = lowest.value | constant(1 << 30, I32) >> step.to(I32)
            lowest.value = select(above(trial - 1) >= self.blocks_kept, trial, lowest.value)
        ties_left = Variable(self.blocks_kept - above(lowest.value))
        with loop(0, blocks) as block:
            ties_left.value -= scores[block].equals(lowest.value).to(I64, signed=False)
            with when((scores[block] < lowest.value) | (scores[block].equals(lowest.value) & (ties_left.value < 0))):
                bits = constant(2**self.block_size - 1, I64) << block % self.page_blocks * self.block_size
                words[block // self.page_blocks] ^= bits.to(I32)
