"""The ways of writing a JSON value: as JSON, as a Python literal, and as Gemma 4 does in a call."""

import functools
import re
from dataclasses import dataclass

from ovenbird.chat.constraints import characters
from ovenbird.chat.constraints.characters import Characters
from ovenbird.chat.constraints.lark import literal

SHORT_ESCAPES = {'"': '"', "\\": "\\", "/": "/", "\b": "b", "\f": "f", "\n": "n", "\r": "r", "\t": "t"}
UNESCAPED = characters.others(characters.union([(0, 0x1F), *characters.of('"\\')]))
_BASIC_PLANE = characters.common(characters.EVERY, ((0, 0xFFFF),))
_NEVER_ESCAPED = re.compile(r"[A-Za-z0-9_ .,:-]*")


@dataclass(frozen=True)
class Notation:
    """A syntax for JSON values.

    Without `escapes`, a string is whatever stands between two `quote`s. Unless it `opens`, it lacks the first.
    """

    quote: str = '"'
    opens: bool = True
    escapes: bool = True
    quoted_keys: bool = True
    true: str = "true"
    false: str = "false"
    null: str = "null"

    def character(self, allowed: Characters) -> str:
        """A terminal's body for one character of a string, in every spelling."""
        return f"/{_json_spellings(allowed) if self.escapes else characters.as_regex(allowed)}/"

    def text(self, text: str) -> str:
        """A terminal's body for a string's given content. Letters and digits stand for themselves, as in any writer."""
        if not self.escapes or _NEVER_ESCAPED.fullmatch(text):
            return literal(text)
        spellings = (
            characters.as_regex(characters.of(each))
            if _NEVER_ESCAPED.fullmatch(each)
            else _json_spellings(characters.of(each))
            for each in text
        )
        return f"/{''.join(spellings)}/"


JSON = Notation()
PYTHON = Notation(true="True", false="False", null="None")
GEMMA = Notation(quote='<|"|>', escapes=False, quoted_keys=False)


@functools.lru_cache(maxsize=4096)
def _json_spellings(allowed: Characters) -> str:
    spellings = []
    if plain := characters.common(allowed, UNESCAPED):
        spellings.append(characters.as_regex(plain))
    if letters := [
        letter for meant, letter in SHORT_ESCAPES.items() if characters.common(allowed, characters.of(meant))
    ]:
        spellings.append(r"\\" + characters.as_regex(characters.of(letters)))
    escapes = [_hexadecimal(low, high) for low, high in characters.common(allowed, _BASIC_PLANE)]
    for low, high in characters.common(allowed, ((0x10000, characters.MAX_CODE_POINT),)):
        escapes += _surrogate_pairs(low - 0x10000, high - 0x10000)
    if escapes:
        spellings.append(rf"\\u(?:{'|'.join(escapes)})")
    return f"(?:{'|'.join(spellings)})" if spellings else characters.as_regex(())


def _surrogate_pairs(low: int, high: int) -> list[str]:
    return [
        rf"{_hexadecimal(0xD800 + first, 0xD800 + last)}\\u{_hexadecimal(0xDC00 + start, 0xDC00 + end)}"
        for first, last, start, end in _blocks(low, high, 0x400)
    ]


def _hexadecimal(low: int, high: int, digits: int = 4) -> str:
    """A regular expression for the numbers from `low` to `high`, in either case."""
    if not digits:
        return ""
    options = []
    for first, last, start, end in _blocks(low, high, 16 ** (digits - 1)):
        leading = "".join(f"{digit:x}{digit:X}" for digit in range(first, last + 1))
        options.append(characters.as_regex(characters.of(leading)) + _hexadecimal(start, end, digits - 1))
    return options[0] if len(options) == 1 else f"(?:{'|'.join(options)})"


def _blocks(low: int, high: int, base: int) -> list[tuple[int, int, int, int]]:
    """A range of two-digit numbers as up to three blocks: a range of first digits, and one of second digits."""
    first, start = divmod(low, base)
    last, end = divmod(high, base)
    if first == last:
        return [(first, last, start, end)]
    blocks = []
    if start > 0:
        blocks.append((first, first, start, base - 1))
        first += 1
    if end < base - 1:
        blocks.append((last, last, 0, end))
        last -= 1
    if first <= last:
        blocks.append((first, last, 0, base - 1))
    return blocks
