"""How eight quads of small integers are stored in as many words as the integers have bits.

Each byte holds as many whole integers as fit, lowest first, so most of them unpack with one mask. The spare top bits
of all the bytes, strung together, hold the rest.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, reduce
from itertools import groupby
from operator import or_
from typing import NamedTuple

from ovenbird.backends.shared.language import Value

QUADS = 8


class _Piece(NamedTuple):
    quad: int
    quad_bit: int
    word: int
    word_bit: int
    width: int


def move_bits(x: Value, source: int, width: int, target: int = 0) -> Value:
    """In each byte of `x`, the `width` bits from bit `source`, placed at bit `target`."""
    moved = x >> source - target if source >= target else x << target - source
    return moved & ((1 << width) - 1 << target) * 0x01010101


def encode(quads: Sequence[Value], bits: int) -> list[Value]:
    return [
        reduce(
            or_, (move_bits(quads[p.quad], p.quad_bit, p.width, p.word_bit) for p in _pieces(bits) if p.word == word)
        )
        for word in range(bits)
    ]


def decode(word: Callable[[int], Value], bits: int, quad: int) -> Value:
    return reduce(
        or_, (move_bits(word(p.word), p.word_bit, p.width, p.quad_bit) for p in _pieces(bits) if p.quad == quad)
    )


@cache
def _pieces(bits: int) -> list[_Piece]:
    return list(_find_pieces(bits))


def _find_pieces(bits: int) -> Iterator[_Piece]:
    whole = 8 // bits * bits
    places = [(word, bit) for word in range(bits) for bit in range(whole)]
    places += [(word, bit) for word in range(bits) for bit in range(whole, 8)]
    for quad in range(QUADS):
        for word, run in groupby(enumerate(places[quad * bits :][:bits]), lambda entry: entry[1][0]):
            (quad_bit, (_, word_bit)), *others = run
            yield _Piece(quad, quad_bit, word, word_bit, 1 + len(others))
