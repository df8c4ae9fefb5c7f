"""Reading GBNF, llama.cpp's notation for grammars."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from ovenbird.chat.constraints import characters
from ovenbird.chat.constraints.characters import EVERY, Characters

MAX_NESTING = 100

_SPACE = r"(?:\s|\#[^\r\n]*+)*+"
_NAME = r"[A-Za-z0-9_-]++"
_DEFINITION = re.compile(rf"{_SPACE}({_NAME}){_SPACE}::=")
_PIECE = re.compile(
    rf"""{_SPACE}(?:
     "(?P<text>(?:\\.|[^"\\])*+)"
    |\[(?P<set>(?:\\.|[^\]\\])*+)\]
    |(?P<token>!?<[^>]*+>)
    |(?P<name>{_NAME})
    |\{{\s*(?P<low>\d{{1,9}})\s*(?P<comma>,\s*(?P<high>\d{{1,9}})?\s*)?\}}
    |(?P<sign>[()|.*+?]|\Z))""",
    re.VERBOSE | re.DOTALL,
)
_CHARACTER = r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\.|."
_ESCAPES = {"t": "\t", "r": "\r", "n": "\n"}
_REPEATS = {"*": (0, None), "+": (1, None), "?": (0, 1)}


@dataclass(eq=False)
class Expression:
    """A node in a grammar's syntax tree.

    `name` is a rule's name for a "rule", and llguidance's symbol for a "token".
    """

    kind: Literal["characters", "sequence", "choice", "repeat", "rule", "token"]
    parts: list["Expression"] = field(default_factory=list)
    allowed: Characters = ()
    name: str = ""
    low: int = 1
    high: int | None = 1


def is_gbnf(source: str) -> bool:
    return _DEFINITION.match(source) is not None


def token_names(source: str) -> list[str]:
    """All that might be the name of a token."""
    return list(dict.fromkeys(re.findall(r"<[^<>]*+>", source)))


def parse(source: str, find_token: Callable[[str], int | None]) -> dict[str, Expression]:
    """The rules by name. Raises `ValueError`, which names the line."""
    return _Parser(source, find_token).rules()


class _Parser:
    """A rule ends where the next begins, so this takes all that llama.cpp does, and freer line breaks too."""

    def __init__(self, source: str, find_token: Callable[[str], int | None]) -> None:
        self._source = source
        self._find_token = find_token
        self._position = 0
        self._mentions: dict[str, int] = {}

    def rules(self) -> dict[str, Expression]:
        rules = {}
        while definition := _DEFINITION.match(self._source, self._position):
            self._position = definition.end()
            rules[definition[1]] = self._choice(0)  # as in llama.cpp, the last definition of a name holds
        if "root" not in rules:
            raise ValueError("it has no rule named root")
        for name, position in self._mentions.items():
            if name not in rules:
                self._position = position
                raise self._error(f"the rule {name!r} is not defined")
        return rules

    def _choice(self, depth: int) -> Expression:
        if depth > MAX_NESTING:
            raise self._error(f"parentheses nest more than {MAX_NESTING} deep")
        branches: list[list[Expression]] = [[]]
        sign: str | None = ""
        while not _DEFINITION.match(self._source, self._position):
            piece = self._next_piece()
            items = branches[-1]
            if piece["sign"] in ("", ")"):
                sign = piece["sign"]
                break
            if piece["sign"] == "|":
                branches.append([])
            elif piece["sign"] in _REPEATS or piece["low"]:
                items[-1:] = [self._repeat(piece, items[-1:])]
            else:
                items.append(self._choice(depth + 1) if piece["sign"] == "(" else self._atom(piece))
        if (sign == ")") != (depth > 0):
            raise self._error("a parenthesis is not closed" if depth else "a parenthesis closes nothing")
        return _joined("choice", [_joined("sequence", items) for items in branches])

    def _next_piece(self) -> re.Match[str]:
        piece = _PIECE.match(self._source, self._position)
        if piece is None:
            rest = self._source[self._position :].lstrip()
            self._position = len(self._source) - len(rest)
            raise self._error(f"cannot read {rest[:30]!r}")
        self._position = piece.end()
        return piece

    def _repeat(self, piece: re.Match[str], parts: list[Expression]) -> Expression:
        if piece["sign"]:
            low, high = _REPEATS[piece["sign"]]
        else:
            low = int(piece["low"])
            high = int(piece["high"]) if piece["high"] else None if piece["comma"] else low
        if not parts or (high is not None and high < low):
            raise self._error(f"{piece[0].strip()!r} repeats nothing")
        return Expression("sequence") if high == 0 else Expression("repeat", parts, low=low, high=high)

    def _atom(self, piece: re.Match[str]) -> Expression:
        if piece["text"] is not None:
            codes = map(self._code, re.findall(_CHARACTER, piece["text"], re.DOTALL))
            return _joined("sequence", [one_of(((code, code),)) for code in codes])
        if piece["set"] is not None:
            return self._set(piece["set"])
        if piece["token"]:
            return self._token(piece["token"])
        if piece["name"]:
            self._mentions.setdefault(piece["name"], self._position)
            return Expression("rule", name=piece["name"])
        return one_of(EVERY)

    def _set(self, text: str) -> Expression:
        pairs = re.findall(f"({_CHARACTER})(?:-({_CHARACTER}))?", text.removeprefix("^"), re.DOTALL)
        if not pairs:
            return Expression("sequence")  # llama.cpp skips [] and [^]
        listed = characters.union((self._code(first), self._code(last or first)) for first, last in pairs)
        return one_of(characters.others(listed) if text.startswith("^") else listed)

    def _token(self, text: str) -> Expression:
        spelling = text.removeprefix("!")
        number = re.fullmatch(r"<\[(\d{1,9})\]>", spelling)
        token = int(number[1]) if number else self._find_token(spelling)
        if token is None:
            raise self._error(f"{spelling:.80} is not a token of this model")
        return Expression("token", name=f"<[^{token}]>" if text.startswith("!") else f"<[{token}]>")

    def _code(self, text: str) -> int:
        if len(text) > 2:
            return int(text[2:], 16)
        if len(text) == 2 and text[1].isalnum() and text[1] not in _ESCAPES:
            raise self._error(f"the escape {text} is unknown")
        return ord(_ESCAPES.get(text[1], text[1]) if len(text) == 2 else text)

    def _error(self, message: str) -> ValueError:
        line = self._source.count("\n", 0, self._position) + 1
        return ValueError(f"line {line}: {message}")


def exactly(text: str) -> Expression:
    return _joined("sequence", [one_of(characters.of(character)) for character in text])


def one_of(allowed: Characters) -> Expression:
    allowed = characters.common(allowed, EVERY)
    return Expression("characters", allowed=allowed) if allowed else Expression("choice")


def _joined(kind: Literal["sequence", "choice"], parts: list[Expression]) -> Expression:
    return parts[0] if len(parts) == 1 else Expression(kind, parts)
