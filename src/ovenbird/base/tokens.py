"""Lists of token ids, and the placeholders that stand among them for pictures and sound.

A medium takes one or more spans of a prompt. The model is given features in place of those tokens' embeddings, so the
ids are all alike and say nothing of the medium. A `Placeholder` is such an id that knows its span. It equals no
ordinary id and no placeholder of another medium, so any comparison of prefixes tells two pictures apart.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self


class MediaSpan(NamedTuple):
    """The tokens that stand for one part of a medium, such as a tile of a picture or a window of sound."""

    digest: str  # of the medium
    part: int
    length: int
    token: int = 0  # the id that callers see
    two_way: bool = False  # its tokens see each other, so they must be computed in one step
    columns: int = 0  # if its tokens form a grid
    row: int = 0  # if each row of a grid is a span, as in Pixtral

    @property
    def first_row(self) -> "MediaSpan":
        """The span whose encoding gives this one's features too."""
        return self._replace(part=self.part - self.row, row=0)

    def placeholders(self) -> list[int]:
        return [Placeholder(self, index) for index in range(self.length)]


class Placeholder(int):
    """One token of a media span. As a number it is 0, the padding token, which every embedding table has."""

    span: MediaSpan
    index: int

    def __new__(cls, span: MediaSpan, index: int) -> Self:
        token = super().__new__(cls, 0)
        token.span = span
        token.index = index
        return token

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Placeholder) and _order(self) == _order(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __lt__(self, other: int) -> bool:
        return _order(self) < _order(other)

    def __gt__(self, other: int) -> bool:
        return _order(self) > _order(other)

    def __hash__(self) -> int:
        return hash(_order(self))


def _order(token: int) -> tuple[object, ...]:
    return (0, token.span, token.index) if isinstance(token, Placeholder) else (token,)


def visible_ids(tokens: Iterable[int]) -> list[int]:
    """The ids as callers see them."""
    return [token.span.token if isinstance(token, Placeholder) else token for token in tokens]


def spans_in(tokens: Iterable[int]) -> list[tuple[int, int, MediaSpan]]:
    """Each span, after its start and the number of its tokens that are there: a rewind may have cut it short."""
    found = {}
    for position, token in enumerate(tokens):
        if isinstance(token, Placeholder):
            found[position - token.index] = (token.index + 1, token.span)
    return [(start, length, span) for start, (length, span) in found.items()]


def indivisible(tokens: Sequence[int], position: int) -> range:
    """The positions that must be computed together with this one."""
    token = tokens[position] if position < len(tokens) else None
    if isinstance(token, Placeholder) and token.span.two_way:
        return range(position - token.index, position - token.index + token.span.length)
    return range(position, position + 1)


def common_prefix(first: list[int], second: list[int]) -> int:
    length = 0
    shorter = min(len(first), len(second))
    for stride in (256, 16, 1):  # comparing slices is far faster than a loop over tokens
        while length + stride <= shorter and first[length : length + stride] == second[length : length + stride]:
            length += stride
    return length
