"""From a JSON Schema in its plain form to the grammar of the values that fit it.

llguidance has such a compiler, and numbers are left to it. It is not used for the rest because it masks `\\u00e3` in
any string that has a pattern or a list of values, cannot close an object that is described in parts, and writes
nothing but JSON.
"""

import functools
import json
import math
from collections.abc import Iterator, Sequence
from typing import Any

from ovenbird.chat.constraints.conjunction import Conjunction, alternatives
from ovenbird.chat.constraints.dialects import Node
from ovenbird.chat.constraints.lark import MAX_DISTINCT, Rules, literal
from ovenbird.chat.constraints.notation import Notation
from ovenbird.chat.constraints.pattern import Patterns
from ovenbird.chat.constraints.string_formats import FORMATS

MAX_PROPERTIES = 4096
MAX_SUBSCHEMAS = 100_000
_MAX_COUNTING_RULES = 10_000  # past this, minProperties and maxProperties are left to the final check
_MAX_BOUND = 1e18  # the same for the bounds of a number

_INTEGER = "/-?(0|[1-9][0-9]*)/"
_NUMBER = _INTEGER + r" /(\.[0-9]+)?([eE](-[0-9]+|\+?[0-2]?[0-9]{1,2}))?/"  # an exponent that a double can hold
# A model that may write any amount of white space sometimes never stops doing so.
_SPACE = r"/[ \t]|\n[ \t]{0,40}/"
_BARE_KEY = r"/[^\s:,{}\[\]<]+/"


class SchemaRules:
    """A compiler from a JSON Schema to grammar rules.

    The methods that take a `Conjunction` return a symbol for the values of one type that fit it.
    """

    def __init__(self, root: dict[str, Any], notation: Notation, one_line: bool) -> None:
        self._root = root
        self._notation = notation
        self._rules = Rules()
        self._patterns = Patterns(self._rules, notation)
        self._values: dict[tuple[int, ...], str] = {}
        self._wanted: list[tuple[str, list[Node]]] = []
        self._subschemas = 0
        self._reason = "its keywords contradict each other"
        self._space = [] if one_line else [self._rules.rule([], [_SPACE])]
        after = self._space or [self._rules.rule([], ['" "'])]
        self._comma = [*self._space, '","', *after]
        self._colon = [*self._space, '":"', *after]

    def source(self, property: str | None) -> str:
        start = self._value([self._root])
        if property is not None:
            self._wanted.clear()
            self._values.clear()
            start = self._rules.rule(*([self._value(way.property(property))] for way in self._ways([self._root])))
        for name, schemas in self._wanted:  # grows meanwhile, so a long chain of references needs no recursion
            for way in self._ways(schemas):
                for symbol in self._symbols(way):
                    self._rules.add(name, [symbol])
        if source := self._rules.source(start):
            return source
        raise ValueError(f"no value fits it: {self._reason}")

    def _ways(self, schemas: Sequence[Node]) -> Iterator[Conjunction]:
        for way in alternatives(self._root, schemas):
            self._subschemas += max(len(way.nodes), 1) if way else 1
            if self._subschemas > MAX_SUBSCHEMAS:
                raise ValueError(f"its combinations of anyOf, oneOf and allOf have more than {MAX_SUBSCHEMAS:,} parts")
            if way:
                yield way

    def _value(self, schemas: Sequence[Node]) -> str:
        """The rule for a value that fits all of `schemas`. Its alternatives are filled in later."""
        distinct = {id(schema): schema for schema in schemas if schema is not True and schema != {}}
        key = tuple(distinct)
        if key not in self._values:
            self._values[key] = self._rules.rule()
            self._wanted.append((self._values[key], list(distinct.values())))
        return self._values[key]

    def _symbols(self, way: Conjunction) -> list[str]:
        if (choices := way.choices()) is not None:
            return self._choices(choices)
        symbols = []
        for kind in way.types():
            if kind == "object":
                symbols.append(self._object(way))
            elif kind == "array":
                symbols.append(self._array(way))
            elif kind == "string":
                symbols += map(self._quoted, self._contents(way))
            elif kind in ("number", "integer"):
                symbols.append(self._number(way, kind))
            else:
                symbols += map(self._constant, [True, False] if kind == "boolean" else [None])
        return symbols

    def _choices(self, choices: list[Any]) -> list[str]:
        symbols = [self._constant(choice) for choice in choices if not isinstance(choice, str)]
        if words := [self._notation.text(choice) for choice in choices if isinstance(choice, str)]:
            symbols.append(self._quoted(self._rules.terminal(" | ".join(words))))
        return symbols

    def _constant(self, value: Any) -> str:
        notation = self._notation
        if isinstance(value, str):
            return self._quoted(notation.text(value))
        if isinstance(value, list):
            items = [{"const": item} for item in value]
            return self._value([{"type": "array", "prefixItems": items, "items": False, "minItems": len(value)}])
        if isinstance(value, dict):
            properties = {name: {"const": item} for name, item in value.items()}
            return self._value([{"properties": properties, "required": list(value), "additionalProperties": False}])
        if value is None or isinstance(value, bool):
            return literal({None: notation.null, True: notation.true, False: notation.false}[value])
        spellings = [value, int(value), float(value)] if value % 1 == 0 and abs(value) < 2**53 else [value]
        return self._rules.terminal(" | ".join(dict.fromkeys(literal(json.dumps(each)) for each in spellings)))

    def _number(self, way: Conjunction, kind: str) -> str:
        keywords = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
        bounds = [{key: value} for key in keywords for value in way.all(key) if abs(value) < _MAX_BOUND]
        while bounds:
            schema = json.dumps({"x-guidance": {"whitespace_flexible": False}, "type": kind, "allOf": bounds})
            problem = _problem_with(schema)
            if not problem:
                exponents = [] if kind == "integer" or way.all("multipleOf") else _exponent_forms(way)
                return self._rules.rule([f"%json {schema}"], *([form] for form in exponents))
            if "Unsatisfiable" in problem:
                self._reason = problem.partition("\n")[0].rpartition("Unsatisfiable schema: ")[2]
                return self._rules.rule()
            bounds.pop()  # too fine to mask, and left to the final check
        return self._rules.terminal(_INTEGER if kind == "integer" else _NUMBER)

    def _contents(self, way: Conjunction) -> list[str]:
        """A terminal for what may stand between a string's quotes, unless nothing may."""
        low, high = way.bounds("Length")
        if high is not None and low > high:
            self._reason = f"minLength is {low} and maxLength is {high}"
            return []
        patterns = way.all("pattern") + [f"^(?:{FORMATS[name]})$" for name in way.all("format") if name in FORMATS]
        if len(patterns) + bool(low or high is not None) > 1 and _contradict(patterns, low, high):
            self._reason = "no string has both the pattern or format and the length that are asked for"
            return []
        conditions = [self._patterns.search(pattern) for pattern in patterns]
        if low or high is not None or not conditions:
            conditions.append(self._patterns.length(low, high))
        conditions += self._none_of([value for value in way.excluded_values() if isinstance(value, str)])
        return [self._rules.terminal(" & ".join(conditions))]

    def _none_of(self, words: list[str]) -> list[str]:
        return ["~" + self._rules.terminal(" | ".join(map(self._notation.text, words)))] if words else []

    def _quoted(self, content: str) -> str:
        quote = literal(self._notation.quote)
        if not self._notation.escapes:
            content = f"({content} & ~({self._patterns.any_text} {quote} {self._patterns.any_text}))"
        return self._rules.terminal(f"{quote} {content} {quote}" if self._notation.opens else f"{content} {quote}")

    def _array(self, way: Conjunction) -> str:
        low, high = way.bounds("Items")
        if high is not None and low > high:
            self._reason = f"minItems is {low} and maxItems is {high}"
            return self._rules.rule()
        array = self._rules.rule() if low else self._rules.rule(['"["', *self._space, '"]"'])
        if high != 0:
            items = self._distinct_items(way, low, high) or self._items(way, low, high)
            self._rules.add(array, ['"["', *self._space, items, *self._space, '"]"'])
        return array

    def _items(self, way: Conjunction, low: int, high: int | None) -> str:
        """One item or more: those that have schemas of their own, then the rest. Built from the end."""
        own = max([1, *map(len, way.all("prefixItems"))])
        own = own if high is None else min(own, high)
        further = self._rules.rule([*self._comma, self._value(way.item(own))])
        rest = self._rules.repeat(further, max(low - own, 0), None if high is None else high - own)
        for index in reversed(range(1, own)):
            rest = self._rules.rule([*self._comma, self._value(way.item(index)), rest])
            if index >= low:
                self._rules.add(rest, [])
        return self._rules.rule([self._value(way.item(0)), rest])

    def _distinct_items(self, way: Conjunction, low: int, high: int | None) -> str | None:
        """One item or more from a list of choices, none of them twice."""
        if not any(way.all("uniqueItems")) or way.all("prefixItems"):
            return None
        symbols: list[str] = []
        for item in self._ways(way.item(0)):
            choices = item.choices()
            if choices is None or any(isinstance(choice, list | dict) for choice in choices):
                return None
            symbols += map(self._constant, choices)
        symbols = list(dict.fromkeys(symbols))
        if len(symbols) > MAX_DISTINCT:
            return None
        return self._rules.distinct(symbols, self._comma, low, high)

    def _object(self, way: Conjunction) -> str:
        """Named properties in their order, then any others. Built from the end, for each number already written."""
        names = way.names()
        required = set(way.required())
        if len(names) > MAX_PROPERTIES:
            raise ValueError(f"an object has {len(names):,} properties, and the limit is {MAX_PROPERTIES:,}")
        low, high = way.bounds("Properties")
        other = self._other_member(way, names, must_be_open=low > len(names))
        further = self._rules.rule([*self._comma, other])
        most = min(low if high is None else high, len(names))  # counts past this are all alike
        if most * len(names) > _MAX_COUNTING_RULES:
            low = most = 0
            high = None
        counts = range(most + 1)

        # members[count]: at least one more member and the closing brace, once `count` members are written
        close = [*self._space, '"}"']
        members = [self._rules.rule() for _ in counts]
        for count in counts:
            if high is None or count < high:
                rest = self._rules.repeat(further, max(low - count - 1, 0), None if high is None else high - count - 1)
                self._rules.add(members[count], [other, rest, *close])
        may_close = True
        for name in reversed(names):
            member = [self._key(self._notation.text(name)), *self._colon, self._value(way.property(name))]
            later = members
            members = [self._rules.rule() if name in required else self._rules.rule([rule]) for rule in later]
            for count in counts:
                if high is None or count < high:
                    rest = self._rules.rule([*self._comma, later[min(count + 1, most)]])
                    if may_close and count + 1 >= low:
                        self._rules.add(rest, close)
                    self._rules.add(members[count], [*member, rest])
            may_close = may_close and name not in required
        whole = self._rules.rule(['"{"', *self._space, members[0]])
        if may_close and not low:
            self._rules.add(whole, ['"{"', *close])
        return whole

    def _other_member(self, way: Conjunction, names: list[str], must_be_open: bool) -> str:
        """A property that the schema does not name. One that lists properties, and is silent on others, has none."""
        patterns = list(dict.fromkeys(pattern for each in way.all("patternProperties") for pattern in each))
        is_root = way.nodes[:1] and way.nodes[0] is self._root  # where an empty list means a tool without parameters
        lists = patterns or any(way.all("properties")) or (is_root and way.all("properties"))
        speaks = way.all("additionalProperties") or way.all("unevaluatedProperties")
        is_open = speaks or not lists or (must_be_open and not patterns)
        member = self._rules.rule()
        taken = None
        for pattern in [*patterns, None] if is_open else patterns:
            schemas = way.unnamed_property(pattern)
            if taken is None:
                taken = self._none_of(names)
            matching = [] if pattern is None else [self._patterns.search(pattern)]
            if False not in schemas:
                for allowed in self._property_names(way):
                    key = self._key(self._rules.terminal(" & ".join([allowed, *matching, *taken])), is_free=True)
                    self._rules.add(member, [key, *self._colon, self._value(schemas)])
            taken += ["~" + each for each in matching]
        return member

    def _property_names(self, way: Conjunction) -> list[str]:
        contents = []
        named = set(way.names())
        for names in self._ways(way.all("propertyNames")):
            choices = names.choices()
            if choices is None:
                contents += self._contents(names)
            elif words := [word for word in choices if isinstance(word, str) and word not in named]:
                contents.append(self._rules.terminal(" | ".join(map(self._notation.text, words))))
        return contents

    def _key(self, content: str, is_free: bool = False) -> str:
        if self._notation.quoted_keys:
            return self._quoted(content)
        return self._rules.terminal(f"{content} & {_BARE_KEY}" if is_free else content)


def _exponent_forms(way: Conjunction) -> list[str]:
    """llguidance masks the exponent of a number with bounds, so 1e-05 would become 1. These forms are within them."""
    low = max(way.all("minimum") + way.all("exclusiveMinimum"), default=-math.inf)
    high = min(way.all("maximum") + way.all("exclusiveMaximum"), default=math.inf)
    forms = [("", "-", 0, 1), ("", r"\+?", 1, math.inf), ("-", "-", -1, 0), ("-", r"\+?", -math.inf, -1)]
    return [
        rf"/{sign}[1-9](\.[0-9]+)?[eE]{exponent_sign}0*[1-9][0-9]?/"
        for sign, exponent_sign, least, most in forms
        if low <= least and most <= high
    ]


def _contradict(patterns: list[str], low: int, high: int | None) -> bool:
    lengths = {"minLength": low} if high is None else {"minLength": low, "maxLength": high}
    schema = {"type": "string", "allOf": [{"pattern": pattern} for pattern in patterns], **lengths}
    return "Unsatisfiable" in _problem_with(json.dumps(schema))


@functools.lru_cache(maxsize=1024)
def _problem_with(schema: str) -> str:
    from llguidance import LLMatcher

    return LLMatcher.validate_grammar(f"start: %json {schema}")
