"""Markers: the fixed text that a format puts around reasoning, content and calls.

A marker is made of pieces (tags, words and signs), and the white space between them is not binding. It may have
blanks for the tool's name, for a count of calls, for any other word, such as a call's id, and for the optional
fields of a Harmony header.
"""

import re
from functools import lru_cache

NAME = "⟨name⟩"
WORD = "⟨word⟩"
COUNT = "⟨count⟩"
FIELDS = "⟨fields⟩"

# What may fill FIELDS: a channel, and a content type with or without its tag. Python and llguidance both read it.
FIELDS_PATTERN = r"(?:(?: ?<\|channel\|> ?| ?<\|constrain\|> ?| )[A-Za-z0-9_.+\x2f-]{1,24}){0,3} ?"

TAG = re.compile(r"<[^<>\s⟨]+>|\[/?[A-Z][A-Z_ ]{2,}\]")
_PIECE = re.compile(rf"{TAG.pattern}|{NAME}|{WORD}|{COUNT}|{FIELDS}|\w+|\S")
_PHRASE_BREAK = re.compile(rf"\s*\n\s*|[ ]+(?={TAG.pattern})|(?:(?<=>)|(?<=[A-Z]\]))(?={TAG.pattern})")


@lru_cache(1024)
def pieces(marker: str) -> tuple[str, ...]:
    return tuple(_PIECE.findall(marker))


def plainest(marker: str) -> str:
    """As it is written with no optional fields."""
    return marker.replace(FIELDS, "")


def phrases(marker: str) -> list[str]:
    """The parts that mean something by themselves: lines, cut again between tags. `<|open|>think<|sep|>` is one."""
    return [phrase for phrase in _PHRASE_BREAK.split(marker.strip()) if phrase]


def first_phrase(marker: str) -> str:
    return next(iter(phrases(marker)), "")


def leading_space(text: str) -> str:
    return text[: len(text) - len(text.lstrip())]


def trailing_space(text: str) -> str:
    return text[len(text.rstrip()) :]


def after_common_start(text: str, other: str) -> str:
    """`text` without the pieces with which both begin."""
    end = 0
    for match, piece in zip(_PIECE.finditer(text), _PIECE.findall(other), strict=False):
        if match[0] != piece:
            break
        end = match.end()
    return text[end:]


def without_prefix(text: str, marker: str) -> str:
    wanted = pieces(marker)
    return after_common_start(text, marker) if pieces(text)[: len(wanted)] == wanted else text


def without_suffix(text: str, marker: str) -> str:
    wanted = pieces(marker)
    if not wanted or pieces(text)[-len(wanted) :] != wanted:
        return text
    return text[: list(_PIECE.finditer(text))[-len(wanted)].start()]
