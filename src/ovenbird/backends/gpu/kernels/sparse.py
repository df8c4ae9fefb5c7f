"""The indexer of sparse attention."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from ovenbird.backends.cache import PAGE_TOKENS
from ovenbird.backends.gpu.batch_words import BatchWords, Sizes, SpanWords
from ovenbird.backends.gpu.kernels.kernel import Kernel
from ovenbird.backends.gpu.kernels.pages import Pages
from ovenbird.backends.gpu.kernels.rope import Heads
from ovenbird.backends.gpu.wgsl.arrays import Array
from ovenbird.backends.gpu.wgsl.control import Variable, loop, thread, when, workgroup
from ovenbird.backends.gpu.wgsl.maths import dot, maximum, minimum
from ovenbird.backends.gpu.wgsl.reductions import SUM, across_workgroup
from ovenbird.backends.gpu.wgsl.values import Value, as_value, select
from ovenbird.backends.shared.buffers import Buffer, Extent, fixed_lengths
from ovenbird.backends.shared.language import F32, I32
from ovenbird.graph import Axis

WORKGROUPS = 32  # each has a row of `scores`, which it uses for one token after another


@dataclass(frozen=True)
class ChooseBlocks(Kernel):
    """Sets a bit in `out` for each block that a token sees.

    Nothing is sorted. Scores are never negative, so they compare as their bits do, and a binary search finds the
    lowest one that is kept. A second finds how far along the sequence blocks with just that score are kept.
    A thread reads only the scores that it wrote: those of its own words of `out`.
    """

    queries: Heads
    pages: Pages
    group: int
    block_size: int
    blocks_kept: int
    scores: Buffer
    out: Buffer

    def workgroups(self, sizes: Sizes) -> int:
        return min(sizes.tokens, WORKGROUPS)

    def work(self, sizes: Sizes) -> int:
        heads, size = fixed_lengths(self.queries.x.shape)
        return sizes.tokens * sizes.context // self.block_size * heads * size

    def run(self, batch: BatchWords) -> None:
        scores = Array(self.scores, I32).for_update()
        with loop(workgroup(), batch.length(Extent(Axis.TOKENS)), WORKGROUPS) as row:
            span = batch.span_of(row)
            complete = (span.position(row) + 1) // self.block_size
            words = span.position(row) // self.block_size // 32 + 1

            def count(condition: Callable[[Value, Value], Value]) -> Value:
                """The blocks for whose score and number it holds."""
                found = Variable(0.0)
                with loop(thread(), words, self.threads) as word, loop(word * 32, _end(word, complete)) as block:
                    found.value += condition(scores[workgroup(), block], block).to(F32)
                return across_workgroup(SUM, [found.value])[0]

            with loop(thread(), words, self.threads) as word, loop(word * 32, _end(word, complete)) as block:
                scores[workgroup(), block] = self._score(span, row, block).view(I32) & 0x7FFFFFFF

            least = _largest(31, lambda trial: count(lambda score, _: score >= trial) >= self.blocks_kept)

            def is_kept(end: Value, score: Value, block: Value) -> Value:
                return (score > least) | score.equals(least) & (block < end)

            bits = fixed_lengths(self.scores.shape)[-1].bit_length()
            end = _largest(bits, lambda trial: count(partial(is_kept, trial)) <= self.blocks_kept)
            with loop(thread(), words, self.threads) as word:
                mask = Variable(0)
                with loop(0, 32) as bit:
                    block = word * 32 + bit
                    with when((block >= complete) | is_kept(end, scores[workgroup(), block], block)):
                        mask.value |= as_value(1) << bit
                Array(self.out, I32)[row, word] = mask.value

    def _score(self, span: SpanWords, row: Value, block: Value) -> Value:
        heads, size = fixed_lengths(self.queries.x.shape)
        last = (block + 1) * self.block_size - 1
        key = (span.page(self.group, last // PAGE_TOKENS), last % PAGE_TOKENS, 0)
        score = Variable(0.0)
        with loop(0, heads) as head:
            product = Variable(0.0)
            with loop(0, -(-size // 4)) as quad:
                product.value += dot(self.queries.quad(row, head, quad), self.pages.quad(key, quad))
            score.value += maximum(product.value, 0.0)
        return score.value


def _end(word: Value, blocks: Value) -> Value:
    return minimum(word * 32 + 32, blocks)


def _largest(bits: int, holds: Callable[[Value], Value]) -> Value:
    """The largest number of so many bits for which a condition holds, given that it holds for all smaller ones."""
    found = Variable(0)
    with loop(0, bits) as bit:
        trial = found.value | as_value(1 << bits - 1) >> bit
        found.value = select(holds(trial), trial, found.value)
    return found.value
