"""The input of a custom tool: text in a grammar of its own, which the model writes as a string inside its call.

The grammar describes the text, but the model writes it between quotes and with escapes. So the grammar is read down
to its characters, and each is replaced by its spelling.
"""

import functools
from typing import TYPE_CHECKING

from ovenbird.chat.constraints import characters, lark_parser, lexemes
from ovenbird.chat.constraints.characters import Characters
from ovenbird.chat.constraints.gbnf import Expression, exactly, one_of
from ovenbird.chat.constraints.native import new_matcher
from ovenbird.chat.constraints.notation import SHORT_ESCAPES, UNESCAPED, Notation
from ovenbird.chat.constraints.pattern import regex_expression
from ovenbird.chat.constraints.schema import Origin, check_text
from ovenbird.chat.tools import InputFormat

if TYPE_CHECKING:
    from llguidance import LLTokenizer

_BARE = Notation(quote="", escapes=False)
_WITHOUT_SHORT_ESCAPE = characters.others(characters.union([*UNESCAPED, *characters.of(SHORT_ESCAPES)]))


@functools.lru_cache(maxsize=64)
def input_grammar(format: InputFormat, notation: Notation, origin: Origin) -> str:
    """The Lark source for a string in this notation whose text fits the format."""
    check_text(format.definition, origin)
    try:
        if format.syntax == "regex":
            rules = {"start": regex_expression(format.definition)}
        else:
            rules = lark_parser.parse(format.definition)
        if notation.escapes:
            rules = {name: _escaped(rule) for name, rule in rules.items()}
        opener = exactly(notation.quote if notation.opens else "")
        root = Expression("sequence", [opener, rules["start"], exactly(notation.quote)])
        # Without escapes the text could run on past its closing quote, so it ends at the first that it can.
        return lexemes.as_lark(rules, root, lazy=bool(notation.quote))
    except RecursionError:
        raise origin.error("cannot be enforced: it is nested too deeply") from None
    except ValueError as error:
        raise origin.error(f"cannot be enforced: {error}") from None


def follows(text: str, format: InputFormat, origin: Origin) -> bool:
    """Whether a finished input fits its format."""
    matcher = new_matcher(_byte_tokenizer(), input_grammar(format, _BARE, origin))
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


@functools.cache
def _byte_tokenizer() -> "LLTokenizer":
    from llguidance import LLTokenizer

    return LLTokenizer("byte")


def _escaped(part: Expression) -> Expression:
    if part.kind == "characters":
        return _spellings(part.allowed)
    return Expression(part.kind, list(map(_escaped, part.parts)), name=part.name, low=part.low, high=part.high)


def _spellings(allowed: Characters) -> Expression:
    """Each character as JSON writes it when it escapes no more than it must."""
    plain = characters.common(allowed, UNESCAPED)
    letters = [letter for meant, letter in SHORT_ESCAPES.items() if characters.common(allowed, characters.of(meant))]
    codes = [code for low, high in characters.common(allowed, _WITHOUT_SHORT_ESCAPE) for code in range(low, high + 1)]
    escapes = [one_of(characters.of(letters))] if letters else []
    escapes += [exactly(f"u{code:04x}") for code in codes]
    choices = [one_of(plain)] if plain else []
    if escapes:
        choices.append(Expression("sequence", [exactly("\\"), Expression("choice", escapes)]))
    return choices[0] if len(choices) == 1 else Expression("choice", choices)
