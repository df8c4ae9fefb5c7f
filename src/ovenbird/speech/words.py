"""A phrase's tokens, grouped into words."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ovenbird.speech.tokens import Tokens

_UNSPACED = ("zh", "yue", "ja", "th", "lo", "my", "km", "bo")  # here a word is a token, or those of one character


class TokenGroup(NamedTuple):
    """`spoken` has the indices of the tokens with letters or digits. Pauses fall on the punctuation around them."""

    text: str
    spoken: list[int]


def group_words(phrase: Sequence[int], tokens: Tokens, language: str) -> list[TokenGroup]:
    """Their texts join to the phrase's. Punctuation that stands alone joins the word before it, or else the next."""
    groups: list[TokenGroup] = []
    for text, indices in _whole_characters(phrase, tokens):
        spoken = indices if any(map(str.isalnum, text)) else []
        if not groups or text[:1].isspace() or (spoken and language in _UNSPACED):
            groups.append(TokenGroup(text, spoken))
        else:
            groups[-1] = _joined(groups[-1], TokenGroup(text, spoken))
    words = groups[:1]
    for group in groups[1:]:
        if group.spoken and words[-1].spoken:
            words.append(group)
        else:
            words[-1] = _joined(words[-1], group)
    text_tokens = [index for index, token in enumerate(phrase) if token < tokens.end]
    return [word if word.spoken else TokenGroup(word.text, text_tokens) for word in words]


def _joined(first: TokenGroup, second: TokenGroup) -> TokenGroup:
    return TokenGroup(first.text + second.text, first.spoken + second.spoken)


def _whole_characters(phrase: Sequence[int], tokens: Tokens) -> Iterator[tuple[str, list[int]]]:
    """The shortest runs of text tokens that do not end inside a character."""
    indices: list[int] = []
    text = ""
    for index, token in enumerate(phrase):
        if token < tokens.end:
            indices.append(index)
            text = tokens.text(phrase[each] for each in indices)
            if not text.endswith("\ufffd"):
                yield text, indices
                indices = []
    if indices:
        yield text, indices
