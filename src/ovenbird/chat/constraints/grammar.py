"""The grammar of one reply, in llguidance's dialect of Lark, with the caller's schemas and grammars as named parts."""

import functools
import json
from collections.abc import Callable
from typing import Any

from ovenbird.chat.constraints import gbnf, lexemes
from ovenbird.chat.constraints.notation import JSON, Notation
from ovenbird.chat.constraints.schema import Origin, Schema, check_text
from ovenbird.chat.constraints.tool_input import input_grammar
from ovenbird.chat.tools import InputFormat

ANY_TEXT = "/(?s:.*)/"


class Grammar:
    """A builder of one reply's grammar.

    Each method that adds a rule or part returns what to write to refer to it. `origin` names a part in errors.

    `find_token` gives the id of a token that GBNF names, such as `<think>`.
    """

    def __init__(self, find_token: Callable[[str], int | None] = lambda spelling: None) -> None:
        self.parts: list[tuple[Origin, str]] = []  # each with its source
        self._rules: list[str] = []
        self._find_token = find_token

    def rule(self, body: str) -> str:
        return self._define(f"rule{len(self._rules)}", "", body)

    def shortest(self, pattern: str) -> str:
        """A terminal that ends as soon as it matches."""
        return self._define(f"rule{len(self._rules)}", "[lazy]", self.terminal(pattern))

    def terminal(self, pattern: str) -> str:
        return self._define(f"TERMINAL{len(self._rules)}", "", pattern)

    def schema(
        self,
        schema: Any,
        origin: Origin,
        *,
        one_line: bool = False,
        notation: Notation = JSON,
        property: str | None = None,
    ) -> str:
        """A value that fits the schema, or that fits one `property` of it."""
        return self._part(origin, Schema.of(schema, origin).lark(notation, one_line, property))

    def regex(self, pattern: str, origin: Origin) -> str:
        from llguidance import regex_to_lark

        check_text(pattern, origin)
        return self._part(origin, f"start: /{regex_to_lark(pattern, 'dw') or '(?:)'}/")

    def gbnf_or_lark(self, source: str, origin: Origin) -> str:
        source = source.removeprefix("\ufeff").replace("\r\n", "\n")
        check_text(source, origin)
        if gbnf.is_gbnf(source):
            try:
                source = _gbnf_as_lark(
                    source, tuple((name, self._find_token(name)) for name in gbnf.token_names(source))
                )
            except ValueError as error:
                raise origin.error(f"is not valid GBNF: {error}") from None
        return self._part(origin, source)

    def string(self, format: InputFormat, origin: Origin, notation: Notation) -> str:
        """A string whose text follows a custom tool's grammar."""
        return self._part(origin, input_grammar(format, notation, origin))

    def serialize(self, start: str) -> str:
        main = {"lark_grammar": "\n".join([f"start: {start}", *self._rules])}
        parts = [{"name": f"part{index}", "lark_grammar": source} for index, (_, source) in enumerate(self.parts)]
        return json.dumps({"grammars": [main, *parts]})

    def _define(self, name: str, attributes: str, body: str) -> str:
        self._rules.append(f"{name}{attributes}: {body}")
        return name

    def _part(self, origin: Origin, source: str) -> str:
        self.parts.append((origin, source))
        return f"@part{len(self.parts) - 1}"


@functools.lru_cache(maxsize=16)
def _gbnf_as_lark(source: str, tokens: tuple[tuple[str, int | None], ...]) -> str:
    rules = gbnf.parse(source, dict(tokens).get)
    return lexemes.as_lark(rules, rules["root"])
