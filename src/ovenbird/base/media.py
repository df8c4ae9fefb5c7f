"""Pictures among token ids.

A picture takes one or more spans of a prompt. The model is given features in place of those tokens' embeddings, so the
ids are all alike and say nothing of the picture. A `Placeholder` is such an id that knows its span. It equals no
ordinary id and no placeholder of another picture, so any comparison of prefixes tells two pictures apart.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self


class MediaSpan(NamedTuple):
    """One tile of the picture with this `digest`, as `rows` by `columns` tokens whose id callers see as `token`.

    The tokens of a `two_way` span see each other, so they must be computed in one step.
    """

    digest: str
    tile: int
    rows: int
    columns: int
    token: int
    two_way: bool

    @property
    def length(self) -> int:
        return self.rows * self.columns

    def placeholders(self) -> list[int]:
        return [Placeholder(self, index) for index in range(self.length)]


class Placeholder(int):
    """Token `index` of a span. As a number it is 0, the padding token, which every embedding table has."""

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
