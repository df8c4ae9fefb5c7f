"""Reading a Lark grammar down to its characters: the part of Lark that OpenAI's custom tools take."""

import codecs
import re

from ovenbird.chat.constraints.gbnf import MAX_NESTING, Expression, exactly, one_of
from ovenbird.chat.constraints.pattern import regex_expression

_STRING = r'"(?:\\.|[^"\\\n])*+"'
_SPACE = r"(?:\s|(?://|\#)[^\n]*+)*+"
_STATEMENT = re.compile(rf"{_SPACE}(?:[?!]?(?P<name>[A-Za-z_][\w-]*+)(?:\.-?\d+)?[ \t]*:|%(?P<directive>\w+)|\Z)")
_IMPORT = re.compile(r"[ \t]*common(?:\.(?P<one>\w+)(?:[ \t]*->[ \t]*(?P<alias>\w+))?|[ \t]*\((?P<many>[\w\s,]+)\))")
_PIECE = re.compile(
    rf"""{_SPACE}(?:
     (?P<first>{_STRING})\s*\.\.\s*(?P<last>{_STRING})
    |(?P<text>{_STRING})(?P<any_case>i\b)?
    |/(?P<regex>(?:\\.|[^/\\])++)/(?P<flags>[imslux]*)
    |(?P<alias>->\s*\w+)
    |(?P<name>[A-Za-z_](?:\w|-(?!>))*+)
    |~\s*(?P<least>\d{{1,9}})(?:\s*\.\.\s*(?P<most>\d{{1,9}}))?
    |\{{(?P<low>\d{{0,9}})\s*(?P<comma>,\s*(?P<high>\d{{1,9}})?)?\}}
    |(?P<sign>[()\[\]|*+?]))""",
    re.VERBOSE | re.DOTALL,
)
_ESCAPE = re.compile(r'\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U00[01][0-9a-fA-F]{5}|[\\"bfnrt])')
_REPEATS = {"*": (0, None), "+": (1, None), "?": (0, 1)}
_CLOSERS = {"(": ")", "[": "]"}

_DECIMAL = r"(?:\d+\.\d*|\.\d+)"
_FLOAT = rf"(?:\d+[eE][+-]?\d+|{_DECIMAL}(?:[eE][+-]?\d+)?)"
_COMMON = {
    "DIGIT": r"\d",
    "HEXDIGIT": r"[\da-fA-F]",
    "INT": r"\d+",
    "SIGNED_INT": r"[+-]?\d+",
    "DECIMAL": _DECIMAL,
    "FLOAT": _FLOAT,
    "SIGNED_FLOAT": f"[+-]?{_FLOAT}",
    "NUMBER": rf"{_FLOAT}|\d+",
    "SIGNED_NUMBER": rf"[+-]?(?:{_FLOAT}|\d+)",
    "ESCAPED_STRING": r'"(?:[^"\\\n]|\\.)*"',
    "LCASE_LETTER": "[a-z]",
    "UCASE_LETTER": "[A-Z]",
    "LETTER": "[A-Za-z]",
    "WORD": "[A-Za-z]+",
    "CNAME": r"[A-Za-z_]\w*",
    "WS_INLINE": r"[ \t]+",
    "WS": r"[ \t\f\r\n]+",
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(?:\r?\n)+",
    "SH_COMMENT": r"#[^\n]*",
    "CPP_COMMENT": r"//[^\n]*",
    "C_COMMENT": r"/\*(?:[^*]|\*+[^*/])*\*+/",
    "SQL_COMMENT": r"--[^\n]*",
}
_IGNORED = "%ignore"  # the name of the rule for what may follow any terminal


def parse(source: str) -> dict[str, Expression]:
    """The rules and terminals by name. Raises `ValueError`, which names the line."""
    return _Parser(source.removeprefix("\ufeff")).rules()


class _Parser:
    """A definition ends where the next statement begins."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._position = 0
        self._mentions: dict[str, int] = {}
        self._ignores = re.search(r"^\s*%ignore\b", source, re.MULTILINE) is not None
        self._is_in_rule = False

    def rules(self) -> dict[str, Expression]:
        rules = {}
        ignored = []
        while (statement := self._next(_STATEMENT)).lastgroup:
            name = statement["name"]
            self._is_in_rule = name is not None and not name.isupper()
            if name in rules:
                raise self._error(f"{name} is defined twice")
            if name:
                rules[name] = self._choice(0, closer=None)
            elif statement["directive"] == "ignore":
                ignored.append(self._choice(0, closer=None))
            elif statement["directive"] == "import":
                rules |= self._imported()
            else:
                raise self._error(f"%{statement['directive']} is not supported")
        if "start" not in rules:
            raise ValueError("it has no rule named start")
        for name, position in self._mentions.items():
            if name not in rules:
                self._position = position
                raise self._error(f"{name} is not defined")
        return rules | {_IGNORED: Expression("repeat", [Expression("choice", ignored)], low=0, high=None)}

    def _imported(self) -> dict[str, Expression]:
        found = self._next(_IMPORT)
        names = [found["one"]] if found["one"] else re.findall(r"\w+", found["many"])
        if unknown := set(names) - _COMMON.keys():
            raise self._error(f"there is no common.{min(unknown)}")
        return {found["alias"] or name: regex_expression(_COMMON[name]) for name in names}

    def _choice(self, depth: int, closer: str | None) -> Expression:
        if depth > MAX_NESTING:
            raise self._error(f"parentheses nest more than {MAX_NESTING} deep")
        branches: list[list[Expression]] = [[]]
        while closer or not _STATEMENT.match(self._source, self._position):
            piece = self._next(_PIECE)
            sign = piece["sign"]
            items = branches[-1]
            if sign and sign == closer:
                break
            if sign == "|":
                branches.append([])
            elif sign in _CLOSERS:
                inner = self._choice(depth + 1, _CLOSERS[sign])
                items.append(inner if sign == "(" else Expression("repeat", [inner], low=0))
            elif sign or piece["least"] or piece["low"] is not None:
                items[-1:] = [self._repeat(piece, items[-1:])]
            elif not piece["alias"]:
                items.append(self._atom(piece))
        return Expression("choice", [Expression("sequence", items) for items in branches])

    def _repeat(self, piece: re.Match[str], parts: list[Expression]) -> Expression:
        if not parts or piece["sign"] in (")", "]"):
            raise self._error(f"{piece[0].strip()!r} is out of place")
        if piece["sign"]:
            low, high = _REPEATS[piece["sign"]]
        elif piece["least"]:
            low = int(piece["least"])
            high = int(piece["most"] or low)
        else:
            low = int(piece["low"] or 0)
            high = int(piece["high"]) if piece["high"] else None if piece["comma"] else low
        if high is not None and high < low:
            raise self._error(f"{piece[0].strip()!r} repeats nothing")
        return Expression("sequence") if high == 0 else Expression("repeat", parts, low=low, high=high)

    def _atom(self, piece: re.Match[str]) -> Expression:
        if name := piece["name"]:
            self._mentions.setdefault(name, self._position)
            atom = Expression("rule", name=name)
        else:
            try:
                atom = _literal(piece)
            except ValueError as error:
                raise self._error(str(error)) from None
        if self._ignores and self._is_in_rule and (name is None or name.isupper()):
            return Expression("sequence", [atom, Expression("rule", name=_IGNORED)])
        return atom

    def _next(self, pattern: re.Pattern[str]) -> re.Match[str]:
        found = pattern.match(self._source, self._position)
        if found is None:
            rest = self._source[self._position :].lstrip()
            self._position = len(self._source) - len(rest)
            raise self._error(f"cannot read {rest[:30]!r}" if rest else "it ends too early")
        self._position = found.end()
        return found

    def _error(self, message: str) -> ValueError:
        line = self._source.count("\n", 0, self._position) + 1
        return ValueError(f"line {line}: {message}")


def _literal(piece: re.Match[str]) -> Expression:
    if piece["regex"]:
        flags = re.sub("[lu]", "", piece["flags"])
        return regex_expression(f"(?{flags})" * bool(flags) + piece["regex"])
    if piece["any_case"]:
        return regex_expression("(?i)" + "".join(f"\\x{{{ord(each):x}}}" for each in _unquoted(piece["text"])))
    if piece["text"]:
        return exactly(_unquoted(piece["text"]))
    first = _unquoted(piece["first"])
    last = _unquoted(piece["last"])
    if len(first) != 1 or len(last) != 1:
        raise ValueError("a range must go from one character to another")
    return one_of(((ord(first), ord(last)),))


def _unquoted(string: str) -> str:
    return _ESCAPE.sub(lambda escape: codecs.decode(escape[0], "unicode_escape"), string[1:-1])
