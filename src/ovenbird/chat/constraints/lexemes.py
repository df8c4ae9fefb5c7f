"""Dividing a GBNF grammar between llguidance's lexer and its parser, without changing what it means.

GBNF describes characters, and has no lexer. llguidance's lexer is fast, but greedy: it ends a lexeme only when no
expected lexeme can take the next byte, and never goes back. So with `[a-z]+` as a lexeme, `[a-z]+ "s"` matches nothing.

Lexemes of one character are always right, and slow. We start with the largest regular parts as lexemes, and break
up each one that the lexer could get wrong, which is when

- the byte after it could also make it longer, or
- a different lexeme that starts with the same byte is expected at the same time.

Sets of characters are compared by their first bytes in UTF-8, held as the bits of an integer.
"""

from collections import defaultdict
from dataclasses import dataclass

from ovenbird.chat.constraints import characters
from ovenbird.chat.constraints.gbnf import Expression
from ovenbird.chat.constraints.lark import Rules, times

_MAX_STEPS = 1_000_000  # for the search; past this, every lexeme is one character
_MAX_LEXEME_DEPTH = 40
_ANY_BYTE = (1 << 256) - 1


@dataclass(frozen=True)
class _Lexeme:
    """A regular part. Its texts may have the bytes `first` at the start, and go on with `longer` once complete."""

    terminal: str
    first: int
    longer: int
    anywhere: int
    may_be_empty: bool
    is_character: bool = False
    depth: int = 0


class _SearchTooLongError(Exception):
    pass


def as_lark(grammar: dict[str, Expression], root: Expression, *, lazy: bool = False) -> str:
    """With `lazy`, a grammar that is all one lexeme ends as soon as it can."""
    return _Division(grammar, root).source(lazy)


class _Division:
    def __init__(self, grammar: dict[str, Expression], root: Expression) -> None:
        self._root = root
        self._grammar = grammar
        self._rules = Rules()
        self._regular: dict[Expression, _Lexeme | None] = {}
        self._broken: set[Expression] = set()
        self._steps = 0

    def source(self, lazy: bool) -> str:
        try:
            while unsafe := self._unsafe():
                self._broken |= unsafe
        except _SearchTooLongError:
            self._broken = {part for part, lexeme in self._regular.items() if lexeme and not lexeme.is_character}
        names = {part: self._rules.rule() for part in self._reachable()}
        for part, name in names.items():
            inner = [names[each] for each in self._parts(part)]
            if lexeme := self._lexeme(part):
                self._rules.add(name, [lexeme.terminal])
            elif part.kind == "token":
                self._rules.add(name, [part.name])
            elif part.kind == "repeat":
                self._rules.add(name, [self._rules.repeat(inner[0], part.low, part.high)])
            else:
                for symbols in [[each] for each in inner] if part.kind == "choice" else [inner]:
                    self._rules.add(name, symbols)
        start = names[self._root]
        if source := self._rules.source(start):
            return source.replace(f"\n{start}:", f"\n{start}[lazy]:") if lazy and self._lexeme(self._root) else source
        raise ValueError("no text fits it, since the rule root can never end")

    def _lexeme(self, part: Expression) -> _Lexeme | None:
        return None if part in self._broken else self._describe(part)

    def _parts(self, part: Expression) -> list[Expression]:
        """What the parser sees inside it."""
        if self._lexeme(part):
            return []
        return [self._grammar[part.name]] if part.kind == "rule" else part.parts

    def _reachable(self) -> list[Expression]:
        found = [self._root]
        seen = set(found)
        for part in found:  # grows meanwhile
            new = [each for each in dict.fromkeys(self._parts(part)) if each not in seen]
            seen.update(new)
            found += new
        return found

    def _describe(self, part: Expression, depth: int = 0) -> _Lexeme | None:
        """None unless it is regular: free of recursion and of tokens."""
        if part in self._regular or depth > _MAX_LEXEME_DEPTH:
            return self._regular.get(part)
        self._regular[part] = None  # what a recursive mention finds
        if part.kind == "characters":
            first = _first_bytes(part.allowed)
            terminal = self._rules.terminal(f"/{characters.as_regex(part.allowed)}/")
            self._regular[part] = _Lexeme(terminal, first, 0, first, may_be_empty=False, is_character=True)
        elif part.kind == "rule":
            self._regular[part] = self._describe(self._grammar[part.name], depth + 1)
        elif part.parts:
            inner = [self._describe(each, depth + 1) for each in part.parts if not _is_empty(each)]
            lexemes = [each for each in inner if each and each.depth < _MAX_LEXEME_DEPTH]
            if inner and len(lexemes) == len(inner):
                self._regular[part] = self._combine(part, lexemes)
        return self._regular[part]

    def _combine(self, part: Expression, inner: list[_Lexeme]) -> _Lexeme:
        """Where the parts' own boundaries are in doubt, any byte of the whole may make it longer."""
        first = longer = anywhere = 0
        in_doubt = False
        may_be_empty = part.kind != "choice" or len(inner) < len(part.parts)
        for each in inner:
            anywhere |= each.anywhere
            if part.kind == "choice":
                in_doubt |= bool(first & each.first)
                first |= each.first
                longer |= each.longer
                may_be_empty |= each.may_be_empty
            else:
                in_doubt |= bool(longer & each.first)
                first |= each.first if may_be_empty else 0
                longer = longer | each.longer if each.may_be_empty else each.longer
                may_be_empty &= each.may_be_empty
        body = (" | " if part.kind == "choice" else " ").join(each.terminal for each in inner)
        if part.kind == "repeat":
            body += times(part.low, part.high)
            in_doubt = part.high != 1 and bool(longer & first)
            longer |= first if part.low != part.high else 0
            may_be_empty |= part.low == 0
        elif part.kind == "choice" and len(inner) < len(part.parts):
            body = f"({body})?"
        is_character = part.kind == "choice" and not may_be_empty and all(each.is_character for each in inner)
        if in_doubt and not is_character:
            longer = anywhere
        if may_be_empty:
            longer |= first
        depth = 1 + max(each.depth for each in inner)
        return _Lexeme(self._rules.terminal(body), first, longer, anywhere, may_be_empty, is_character, depth)

    def _unsafe(self) -> set[Expression]:
        """Visit each set of lexemes that can be expected together, and collect those that the lexer could get wrong."""
        moves = self._moves()
        unsafe: set[Expression] = set()
        expectations = [self._expected(moves, [(self._root, "before")])]
        seen = set(expectations)
        for expected in expectations:  # grows meanwhile
            for rivals in self._by_first_byte(expected):
                following = self._expected(moves, [(part, "after") for part in rivals])
                next_bytes = 0
                for part in following:
                    next_bytes |= self._first(part)
                lexemes = {part: lexeme for part in rivals if (lexeme := self._lexeme(part))}
                differ = len({lexeme.terminal for lexeme in lexemes.values()}) > 1 or len(lexemes) < len(rivals)
                wrong = {
                    part
                    for part, each in lexemes.items()
                    if not each.is_character and (differ or each.longer & next_bytes)
                }
                unsafe |= wrong
                if not wrong and following not in seen:
                    seen.add(following)
                    expectations.append(following)
        return unsafe

    def _moves(self) -> dict[tuple[Expression, str], list[tuple[Expression, str]]]:
        """Where the parser can get without reading. To be safe, a rule may return to any of its mentions."""
        moves = defaultdict(list)
        for part in self._reachable():
            inner = self._parts(part)
            lexeme = self._lexeme(part)
            if lexeme or part.kind == "token":
                routes: list[list[Expression]] = [[]] if lexeme and lexeme.may_be_empty else []
            else:
                routes = [[each] for each in inner] if part.kind == "choice" else [inner]
            if part.kind == "repeat" and not lexeme:
                routes += [[]] if part.low == 0 else []
                if part.high != 1:
                    moves[inner[0], "after"].append((inner[0], "before"))
            for route in routes:
                place = (part, "before")
                for each in route:
                    moves[place].append((each, "before"))
                    place = (each, "after")
                moves[place].append((part, "after"))
            self._count(1 + len(inner))
        return moves

    def _expected(
        self, moves: dict[tuple[Expression, str], list[tuple[Expression, str]]], places: list[tuple[Expression, str]]
    ) -> frozenset[Expression]:
        seen = set(places)
        for place in places:  # grows meanwhile
            for target in moves.get(place, ()):
                if target not in seen:
                    seen.add(target)
                    places.append(target)
        self._count(len(places))
        return frozenset(part for part, side in places if side == "before" and self._first(part))

    def _first(self, part: Expression) -> int:
        lexeme = self._lexeme(part)
        return lexeme.first if lexeme else _ANY_BYTE if part.kind == "token" else 0

    def _by_first_byte(self, expected: frozenset[Expression]) -> set[frozenset[Expression]]:
        """For each byte, the lexemes that can start with it."""
        classes = {_ANY_BYTE}
        firsts = {part: self._first(part) for part in expected}
        for first in set(firsts.values()):
            classes = {half for each in classes for half in (each & first, each & ~first) if half}
        self._count(len(classes) * len(firsts))
        return {frozenset(part for part, first in firsts.items() if first & each) for each in classes} - {frozenset()}

    def _count(self, steps: int) -> None:
        self._steps += steps
        if self._steps > _MAX_STEPS:
            raise _SearchTooLongError


def _is_empty(part: Expression) -> bool:
    return part.kind == "sequence" and not part.parts


def _first_bytes(allowed: characters.Characters) -> int:
    bits = 0
    for low, high in allowed:
        bits |= (2 << chr(high).encode()[0]) - (1 << chr(low).encode()[0])
    return bits
