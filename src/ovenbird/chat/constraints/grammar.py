"""A grammar in llguidance's dialect of Lark, with the caller's schemas and grammars as its named parts."""

import json
import re
from typing import Any

from ovenbird.base.errors import OptionError

MAX_CHARACTERS = 1 << 20
MAX_NESTING = 100

ANY_TEXT = "/(?s:.*)/"

# A model that may write any amount of white space between JSON's tokens sometimes never stops doing so.
_ROOMY_JSON = {"whitespace_pattern": r"[ \t]|\n[ \t]{0,40}"}
_ONE_LINE_JSON = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


class Grammar:
    """Each method that adds a rule or part returns what to write to refer to it. `origin` names a part in errors."""

    def __init__(self) -> None:
        self.parts: list[tuple[str, dict[str, Any]]] = []
        self._rules: list[str] = []

    def rule(self, body: str) -> str:
        return self._define(f"rule{len(self._rules)}", "", body)

    def shortest(self, pattern: str) -> str:
        """A terminal that ends as soon as it matches."""
        return self._define(f"rule{len(self._rules)}", "[lazy]", self.terminal(pattern))

    def terminal(self, pattern: str) -> str:
        return self._define(f"TERMINAL{len(self._rules)}", "", pattern)

    def schema(self, schema: Any, origin: str, *, one_line: bool = False) -> str:
        try:
            schema = json.loads(schema.removeprefix("\ufeff")) if isinstance(schema, str) else schema
        except (ValueError, RecursionError) as error:
            raise OptionError(f"{origin} is not valid JSON: {error}") from None
        if not isinstance(schema, dict) and schema is not True:
            raise OptionError(f"{origin} must be a JSON Schema object, not {schema!r:.80}")
        _check_nesting(schema, origin)
        _check_text(json.dumps(schema, ensure_ascii=False), origin)
        options = {"x-guidance": _ONE_LINE_JSON if one_line else _ROOMY_JSON}
        return self._part(origin, "json_schema", options | ({} if schema is True else schema))

    def regex(self, pattern: str, origin: str) -> str:
        from llguidance import regex_to_lark

        _check_text(pattern, origin)
        return self._part(origin, "lark_grammar", f"start: /{regex_to_lark(pattern, 'dw') or '(?:)'}/")

    def gbnf_or_lark(self, source: str, origin: str) -> str:
        from llguidance.gbnf_to_lark import gbnf_to_lark

        source = source.removeprefix("\ufeff").replace("\r\n", "\n")
        _check_text(source, origin)
        if re.search(r"^[ \t]*[\w-]+\s*::=", source, re.MULTILINE):
            try:
                source = gbnf_to_lark(source)
            except Exception as error:  # the converter raises nothing narrower
                raise OptionError(f"{origin} is not valid GBNF: {error!s:.300}") from None
        return self._part(origin, "lark_grammar", source)

    def serialize(self, start: str) -> str:
        main = {"lark_grammar": "\n".join([f"start: {start}", *self._rules])}
        return json.dumps({"grammars": [main, *(part for _, part in self.parts)]})

    def _define(self, name: str, attributes: str, body: str) -> str:
        self._rules.append(f"{name}{attributes}: {body}")
        return name

    def _part(self, origin: str, kind: str, content: Any) -> str:
        name = f"part{len(self.parts)}"
        self.parts.append((origin, {"name": name, kind: content}))
        return f"@{name}"


def _check_text(text: str, origin: str) -> None:
    if len(text) > MAX_CHARACTERS:
        raise OptionError(f"{origin} has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}")
    if re.search("[\ud800-\udfff]", text):
        raise OptionError(f"{origin} is not valid Unicode: it has a lone surrogate")


def _check_nesting(schema: Any, origin: str) -> None:
    level = [schema]
    for _ in range(MAX_NESTING):
        containers = (item for item in level if isinstance(item, dict | list))
        level = [inner for item in containers for inner in (item.values() if isinstance(item, dict) else item)]
    if level:
        raise OptionError(f"{origin} is nested more than {MAX_NESTING} levels deep")
