"""A schema's `pattern` as a terminal that matches the string as it is written, escapes and all.

What no finite automaton can follow (a backreference, most lookarounds, a word boundary) is relaxed, so the terminal
may allow more than the pattern does. The check of the finished reply has the last word.
"""

import functools
import re
from dataclasses import dataclass, field

from ovenbird.chat.constraints import characters
from ovenbird.chat.constraints.characters import EVERY, Characters
from ovenbird.chat.constraints.gbnf import Expression, one_of
from ovenbird.chat.constraints.lark import Rules, times
from ovenbird.chat.constraints.notation import Notation

_ESCAPE = r"""\\(?:[pPux]\{[^}]*\}|[pP]\w|u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|u\w{4}|x\w\w|c[a-zA-Z]|k<\w+>|.)"""
_TOKEN = re.compile(
    rf"""(?P<escape>{_ESCAPE})
    |\[(?P<set>\^?(?:\[:\^?\w+:\]|\\.|[^\]\\])*)\]
    |\(\?(?P<flags>[a-zA-Z-]+)\)
    |(?P<open>\((?:\?(?:<?[=!]|P?<\w+>|>|[a-zA-Z-]*:))?)
    |(?P<repeat>[*+?]|\{{\d+(?:,\d*)?\}})[?+]?
    |(?P<other>.)""",
    re.VERBOSE | re.DOTALL,
)
_SET_ITEM = re.compile(rf"({_ESCAPE}|.)(?:-({_ESCAPE}|.))?", re.DOTALL)
_CLASSES = {
    "d": ((0x30, 0x39),),
    "w": ((0x30, 0x39), (0x41, 0x5A), (0x5F, 0x5F), (0x61, 0x7A)),
    "s": characters.union(
        [(0x2000, 0x200A), *characters.of("\t\n\v\f\r \xa0\u1680\u2028\u2029\u202f\u205f\u3000\ufeff")]
    ),
}
_JAVASCRIPT_LINE_ENDS = "\n\r\u2028\u2029"
_CONTROLS = {"n": "\n", "r": "\r", "t": "\t", "f": "\f", "v": "\v", "b": "\b", "a": "\a", "0": "\0"}
_REPEATS = {"*": (0, None), "+": (1, None), "?": (0, 1)}


@dataclass
class _Item:
    """Characters, an anchor (`^`, `$`), or a group of the `kind` "(", "=" or "!" (lookaheads) or "<" (lookbehind)."""

    kind: str
    allowed: Characters = ()
    branches: list[list["_Item"]] = field(default_factory=lambda: [[]])
    low: int = 1
    high: int | None = 1
    flags: frozenset[str] = frozenset()  # those in force in a group


class Patterns:
    """A translator of regular expressions and lengths into terminals for the content of a string."""

    def __init__(self, rules: Rules, notation: Notation) -> None:
        self._rules = rules
        self._notation = notation
        self._any = self._character(EVERY)
        self.any_text = rules.terminal(f"{self._any}*")

    def length(self, low: int, high: int | None) -> str:
        return self._rules.terminal(self._any + times(low, high))

    def search(self, pattern: str) -> str:
        """Text with a match anywhere in it."""
        return self._group(_parse(pattern, _JAVASCRIPT_LINE_ENDS), start=self.any_text, end=self.any_text)

    def _character(self, allowed: Characters) -> str:
        return self._rules.terminal(self._notation.character(allowed))

    def _group(self, group: _Item, start: str = "", end: str = "") -> str:
        """`start` and `end` are what may surround a branch that has no anchor on that side."""
        return self._rules.terminal(" | ".join(self._branch(items, start, end) for items in group.branches))

    def _branch(self, items: list[_Item], start: str, end: str) -> str:
        conditions = []
        if start and items and items[0].kind == "^":
            start = ""
            items = items[1:]
            # Here a lookahead is a condition on the whole text, if the branch reaches to the end of it.
            while end and items and items[0].kind in "=!":
                if items[0].kind == "=" or _is_exact(items[0]):
                    conditions.append("~" * (items[0].kind == "!") + self._group(items[0], end=self.any_text))
                items = items[1:]
        if end and items and items[-1].kind == "$":
            end = ""
            items = items[:-1]
        symbols = []
        for index, item in enumerate(items):
            before = start if index == 0 else ""
            after = end if index == len(items) - 1 else ""
            if item.kind == "(" and item.low == item.high == 1:
                symbols.append(self._group(item, before, after))
            else:
                symbols += [before, self._repeated(item), after]
        sequence = " ".join(filter(None, symbols if items else [start or end])) or '""'
        return " & ".join([self._rules.terminal(sequence), *conditions])

    def _repeated(self, item: _Item) -> str:
        if item.kind == "backreference":
            return self.any_text
        if item.kind not in ("(", "characters") or item.high == 0:
            return ""
        symbol = self._group(item) if item.kind == "(" else self._character(item.allowed)
        return symbol if item.low == item.high == 1 else symbol + times(item.low, item.high)


def regex_expression(pattern: str) -> Expression:
    """The grammar of the texts that match a pattern in Rust's syntax as a whole. Nothing is relaxed here."""
    from llguidance import LLMatcher, regex_to_lark

    if problem := LLMatcher.validate_grammar(f"start: /{regex_to_lark(pattern, 'dw') or '(?:)'}/"):
        raise ValueError(f"{pattern!r:.80} is not a regular expression ({' '.join(problem.split()):.200})")
    parsed = _parse(pattern, "\n")
    if _has_additions(pattern) or not _is_exact(parsed):
        raise ValueError(f"{pattern!r:.80} has an anchor inside it, a POSIX class or the flag m or x")
    return _expression(parsed)


def _expression(item: _Item) -> Expression:
    if item.kind == "characters":
        return one_of(item.allowed)
    if item.high == 0:
        return Expression("sequence")
    branches = [[_expression(each) for each in items if each.kind not in "^$"] for items in item.branches]
    sequences = [parts[0] if len(parts) == 1 else Expression("sequence", parts) for parts in branches]
    group = sequences[0] if len(sequences) == 1 else Expression("choice", sequences)
    return group if item.low == item.high == 1 else Expression("repeat", [group], low=item.low, high=item.high)


def _has_additions(pattern: str) -> bool:
    """Whether it has what Rust and POSIX add to JavaScript's syntax."""
    return re.search(r"\(\?[a-zA-Z]*[mx][a-zA-Z]*[-:)]|\[:\^?\w+:\]|&&\[", pattern) is not None


def _is_exact(group: _Item, at_edge: bool = True) -> bool:
    """Whether nothing in it is relaxed. Only then may it be negated."""
    for items in group.branches:
        for index, item in enumerate(items):
            is_edge = at_edge and (item.kind, index) in (("^", 0), ("$", len(items) - 1))
            if not (is_edge or item.kind == "characters" or (item.kind == "(" and _is_exact(item, at_edge=False))):
                return False
    return True


def _parse(pattern: str, line_ends: str) -> _Item:
    """`line_ends` are the characters that a dot does not match."""
    groups = [_Item("(")]
    if _has_additions(pattern):
        return groups[0]  # which allows any text, and leaves the rest to the final check
    for token in _TOKEN.finditer(pattern):
        group = groups[-1]
        items = group.branches[-1]
        if opener := token["open"]:
            is_lookaround = opener[-1] in "=!"
            flags = _changed(group.flags, opener[2:-1]) if opener[-1] == ":" else group.flags
            items.append(_Item(opener[2] if is_lookaround else "(", flags=flags))
            groups.append(items[-1])
        elif token["other"] == ")" and len(groups) > 1:
            groups.pop()
        elif token["other"] == "|":
            group.branches.append([])
        elif token["repeat"] and items:
            repeated = _Item("(", branches=[[items.pop()]])
            repeated.low, repeated.high = _bounds(token["repeat"])
            items.append(repeated)
        elif token["flags"]:
            group.flags = _changed(group.flags, token["flags"])
        else:
            items.append(_atom(token, group.flags, line_ends))
    return groups[0]


def _changed(flags: frozenset[str], change: str) -> frozenset[str]:
    """After a change such as "i-s"."""
    added, _, removed = change.partition("-")
    return flags.union(added).difference(removed)


def _bounds(repeat: str) -> tuple[int, int | None]:
    if repeat in _REPEATS:
        return _REPEATS[repeat]
    numbers = repeat[1:-1].split(",")
    return int(numbers[0]), int(numbers[-1]) if numbers[-1] else None


def _atom(token: re.Match[str], flags: frozenset[str], line_ends: str) -> _Item:
    text = token[0]
    if text in ("^", r"\A"):
        return _Item("^")
    if text in ("$", r"\z"):
        return _Item("$")
    if text in (r"\b", r"\B"):
        return _Item("boundary")
    if re.match(r"\\[1-9k]", text):
        return _Item("backreference")
    if text == ".":
        allowed = EVERY if "s" in flags else characters.others(characters.of(line_ends))
    elif token["set"] is not None:
        allowed = _set(token["set"])
    else:
        allowed = _characters(text)
    return _Item("characters", characters.common(_either_case(allowed) if "i" in flags else allowed, EVERY))


def _set(text: str) -> Characters:
    ranges: list[tuple[int, int]] = []
    for first, last in _SET_ITEM.findall(text.removeprefix("^")):
        ranges += [(_characters(first)[0][0], _characters(last)[0][0])] if last else _characters(first)
    listed = characters.union(ranges)
    return characters.others(listed) if text.startswith("^") else listed


def _characters(text: str) -> Characters:
    """Those that a single character or an escape stands for."""
    if len(text) == 1:
        return characters.of(text)
    letter = text[1]
    rest = text[2:].strip("{}")
    if letter in "dDwWsSpP":
        listed = _unicode_property(rest) if letter in "pP" else _CLASSES[letter.lower()]
        return characters.others(listed) if letter.isupper() else listed
    if "\\u" in rest:
        return characters.of(bytes.fromhex(rest.replace("\\u", "")).decode("utf-16-be"))
    if rest:
        return characters.of(chr(ord(rest) % 32 if letter == "c" else int(rest, 16)))
    return characters.of(_CONTROLS.get(letter, letter))


@functools.lru_cache(maxsize=64)
def _unicode_property(name: str) -> Characters:
    import regex  # type: ignore[import-untyped]

    everything = "".join(map(chr, range(characters.MAX_CODE_POINT + 1)))
    try:
        return tuple((run.start(), run.end() - 1) for run in regex.finditer(rf"\p{{{name}}}+", everything))
    except regex.error:
        raise ValueError(f"a pattern has the unknown Unicode property {name!r}") from None


def _either_case(allowed: Characters) -> Characters:
    cased = characters.common(allowed, ((0x41, 0x58F),))  # Latin, Greek, Cyrillic and Armenian
    swapped = (chr(code).swapcase() for low, high in cased for code in range(low, high + 1))
    return characters.union([*allowed, *characters.of(each for each in swapped if len(each) == 1)])
