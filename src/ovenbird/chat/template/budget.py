"""The time and memory that one run of a template may use. Messages of errors read on from "the chat template"."""

import re
import time
from collections.abc import Callable, ItemsView, Iterable, KeysView, ValuesView
from dataclasses import dataclass
from typing import Any, TypeVar

from ovenbird.base.errors import TemplateError

SECONDS = 2.0
SECONDS_PER_MESSAGE = 0.002
CHARACTERS = 1 << 20
CHARACTERS_PER_INPUT = 8
ADVICE = "give another as chat_template"

T = TypeVar("T")

_ENDLESS = 1 << 60
_REWRITES = 16
_MAX_BITS = 4096
_MAX_FORMAT_LENGTH = 4096
_WIDE_FIELD = re.compile(r"%[^a-zA-Z%]*(\d{4}|\*)|%\(|\{[^{}]*:[^{}]*(\d{4}|\{)")
_CONTAINERS = (list, tuple, set, KeysView, ValuesView, ItemsView)


@dataclass
class Budget:
    """The time and size that one run of a template may take.

    `characters` limits each value that the template makes, and its output.
    """

    seconds: float
    deadline: float  # in this thread's CPU time, so that a busy machine fails no honest template
    characters: int
    written: int = 0

    @classmethod
    def starting_now(cls, variables: dict[str, Any]) -> "Budget":
        seconds = SECONDS + SECONDS_PER_MESSAGE * len(variables["messages"])
        characters = CHARACTERS + CHARACTERS_PER_INPUT * size_of(variables)
        return cls(seconds, time.thread_time() + seconds, characters)

    def allow(self, size: int = 0) -> None:
        if size > self.characters:
            raise TemplateError(f"makes more than {self.characters:,} characters of text; {ADVICE}")
        if time.thread_time() > self.deadline:
            raise TemplateError(f"was stopped after running for {self.seconds:.0f} s; {ADVICE}")

    def checked(self, value: T) -> T:
        self.allow(size_of(value, self.characters))
        return value

    def write(self, value: T) -> T:
        """Count output as it is made: blocks and macros hold theirs until they end, and then write it again."""
        self.written += size_of(value, self.characters)
        self.allow(self.written // _REWRITES)
        return value

    def collected(self, items: Iterable[T], extra: int = 0) -> list[T]:
        """The items in a list, provided that they fit together, with `extra` characters more for each."""
        size = 0
        collected = []
        for item in items:
            size += extra + size_of(item, self.characters)
            self.allow(size)
            collected.append(item)
        return collected

    def foresee(self, operation: str, subject: Any, *arguments: Any, **keywords: Any) -> None:
        """Check beforehand an operation that can cost the product of what it is given."""
        if cost := _COSTS.get(operation):
            self.allow(cost(subject, *arguments, **keywords))


def size_of(value: Any, most: int = _ENDLESS) -> int:
    """About the length of the value's text, counted no further than `most`."""
    if isinstance(value, str):
        return len(value)
    size = 0
    waiting = [value]
    while waiting and size <= most:
        item = waiting.pop()
        if isinstance(item, str):
            size += len(item)
        elif isinstance(item, int):
            size += item.bit_length() // 3 if item.bit_length() <= _MAX_BITS else _ENDLESS
        elif isinstance(item, dict):
            waiting += [*item, *item.values()]
            size += 4 * len(item)
        elif isinstance(item, _CONTAINERS):
            waiting += item
            size += 2 * len(item)
    return size


def _replace_cost(text: Any, old: Any, new: Any, count: Any = None) -> int:
    return str(text).count(str(old)) * len(str(new))


def _indent_cost(text: Any, width: int | str = 4, first: Any = False, blank: Any = False) -> int:
    return (len(str(text).splitlines()) + 1) * (len(width) if isinstance(width, str) else width)


def _strip_cost(text: Any, chars: Any = None) -> int:
    return len(str(text)) * size_of(chars) // 64


def _format_cost(pattern: Any, /, *arguments: Any, **keywords: Any) -> int:
    if not isinstance(pattern, str):
        return 0 if isinstance(pattern, int | float) else _ENDLESS
    if len(pattern) > _MAX_FORMAT_LENGTH or _WIDE_FIELD.search(pattern):
        return _ENDLESS
    return (pattern.count("%") + pattern.count("{")) * size_of([arguments, keywords]) // 4


def _repeat_cost(left: Any, right: Any) -> int:
    if isinstance(left, int) == isinstance(right, int):
        return 0
    return left * size_of(right) if isinstance(left, int) else right * size_of(left)


def _power_cost(base: Any, exponent: Any) -> int:
    are_whole = isinstance(base, int) and isinstance(exponent, int)
    return _ENDLESS if are_whole and base.bit_length() * exponent > _MAX_BITS else 0


_COSTS: dict[str, Callable[..., int]] = {
    "replace": _replace_cost,
    "indent": _indent_cost,
    "*": _repeat_cost,
    "**": _power_cost,
    **dict.fromkeys(("format", "%"), _format_cost),
    **dict.fromkeys(("strip", "lstrip", "rstrip", "trim"), _strip_cost),
}
