"""A format's markers in a grammar.

llguidance's lexer takes the longest lexeme and never backs up, so a rule has a lexeme for each piece of a marker.
Two markers may then begin alike, as the end of a call and the start of the next one do.
"""

import re
from collections.abc import Iterator

from ovenbird.chat.constraints.lark import literal
from ovenbird.chat.formats.markers import COUNT, FIELDS, FIELDS_PATTERN, TAG, WORD

# A JSON string is one lexeme, as in a schema's grammar, so that a call and a JSON answer can be followed side by side.
_LEXEME = re.compile(rf'"[\w.:/-]+"|{TAG.pattern}|{WORD}|{COUNT}|{FIELDS}{TAG.pattern}| to=|\w+|\s+|.')
_BLANKS = {WORD: "/[A-Za-z0-9_-]{1,40}/", COUNT: "/0|[1-9][0-9]{0,5}/"}


def sequence(marker: str) -> str:
    """For a rule or a terminal. White space is optional unless it parts words, and a line may end between tags."""
    return " ".join(_lexemes(marker)) or '""'


def _lexemes(marker: str) -> Iterator[str]:
    previous = ""
    lexemes = _LEXEME.findall(marker)
    for lexeme, following in zip(lexemes, [*lexemes[1:], ""], strict=False):
        if TAG.fullmatch(previous) and TAG.fullmatch(lexeme) and "|" not in lexeme:
            yield '"\\n"?'
        if lexeme in _BLANKS:
            yield _BLANKS[lexeme]
        elif lexeme.startswith(FIELDS):  # one lexeme with the tag that ends them, since both may begin with "<|"
            yield f"/{FIELDS_PATTERN}{re.escape(lexeme.removeprefix(FIELDS))}/"
        elif lexeme == " to=":  # whole, or the lexer would take its start for one of those fields
            yield "/ ?to=/"
        elif lexeme.isspace() and not (previous[-1:].isalnum() and following[:1].isalnum()):
            yield _space(lexeme)
        else:
            yield literal(lexeme)
        previous = lexeme


def _space(usual: str) -> str:
    if len(usual) == 1:
        return literal(usual) + "?"
    characters = literal("".join(sorted(set(usual))))[1:-1]
    return f"/[{characters}]{{1,{len(usual)}}}/?"
