"""Writing a grammar in llguidance's dialect of Lark.

llguidance has two levels. A terminal is a regular expression, which may use `&` (and) and `~` (not), and is fast.
A rule is context-free, and is followed by an Earley parser.
"""

import json
import re
from collections import defaultdict

MAX_RULES = 100_000
MAX_REPEATS = 1 << 24  # no reply is this long, so a greater bound is as good as none
MAX_DISTINCT = 64  # the bits in the parameter of one of llguidance's rules
_RULE = re.compile(r"r\d+")


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def times(low: int, high: int | None) -> str:
    """The suffix that repeats a symbol."""
    low = min(low, MAX_REPEATS)
    return f"{{{low},}}" if high is None or high > MAX_REPEATS else f"{{{low},{high}}}"


class Rules:
    """The rules and terminals of a Lark grammar that is being written.

    A rule is a list of alternatives, each a list of symbols. One that mentions a rule needs it at least once.
    """

    def __init__(self) -> None:
        self._terminals: dict[str, str] = {}
        self._rules: dict[str, list[list[str]]] = {}
        self._parametric: list[str] = []

    def terminal(self, body: str) -> str:
        return self._terminals.setdefault(body, f"T{len(self._terminals)}")

    def rule(self, *alternatives: list[str]) -> str:
        if len(self._rules) >= MAX_RULES:
            raise ValueError(f"it needs more than {MAX_RULES:,} rules")
        name = f"r{len(self._rules)}"
        self._rules[name] = list(alternatives)
        return name

    def add(self, name: str, symbols: list[str]) -> None:
        self._rules[name].append(symbols)

    def repeat(self, rule: str, low: int, high: int | None) -> str:
        alternatives: list[list[str]] = [] if low else [[]]
        if high is None or high >= max(low, 1):
            alternatives.append([rule + times(max(low, 1), high)])
        return self.rule(*alternatives)

    def distinct(self, terminals: list[str], separator: list[str], low: int, high: int | None) -> str:
        """One or more of `terminals`, in any order and none twice. The parameter has a bit for each that was used."""
        high = len(terminals) if high is None else min(high, len(terminals))
        if high < max(low, 1):
            return self.rule()
        item = f"item{len(self._parametric)}"
        rest = f"rest{len(self._parametric)}"
        choices = [f"{terminal} {rest}::set_bit({bit}) %if bit_clear({bit})" for bit, terminal in enumerate(terminals)]
        more = f"{' '.join(separator)} {item}::_ %if bit_count_lt(_, {high})"
        self._parametric += [f"{item}::_: {' | '.join(choices)}", f'{rest}::_: "" %if bit_count_ge(_, {low}) | {more}']
        return self.rule([f"{item}::0x0"])

    def source(self, start: str) -> str | None:
        """The grammar without its dead ends, into which a model could otherwise be led. None if nothing is left."""
        live = self._live_alternatives()
        if start not in live:
            return None
        lines = [f"start: {start}", *self._parametric]
        for name, alternatives in live.items():
            lines.append(f"{name}: " + " | ".join(" ".join(symbols) or '""' for symbols in alternatives))
        lines += [f"{name}: {body}" for body, name in self._terminals.items()]
        return "\n".join(lines)

    def _live_alternatives(self) -> dict[str, list[list[str]]]:
        """Those that can produce some text: all the rules that they mention can."""
        waiting = defaultdict(list)
        ready = []
        for name, alternatives in self._rules.items():
            for symbols in alternatives:
                needs = {found[0] for symbol in symbols if (found := _RULE.match(symbol))}
                for need in needs:
                    waiting[need].append((name, symbols, needs))
                if not needs:
                    ready.append((name, symbols))
        live = defaultdict(list)
        while ready:
            name, symbols = ready.pop()
            live[name].append(symbols)
            for user, symbols, needs in waiting.pop(name, ()):
                needs.remove(name)
                if not needs:
                    ready.append((user, symbols))
        return live
