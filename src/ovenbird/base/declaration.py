"""Declaring a setting or an option once. Its check, its flag, its request field, its type and its manual follow."""

import json
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Any

from ovenbird.base.errors import OptionError


@dataclass(frozen=True)
class Domain:
    """The values that are allowed. `convert` returns one in its plain form, or raises `ValueError`.

    `accepts` is the annotation of what a caller may pass, where `type` and `choices` do not say it all.
    """

    type: type
    description: str  # completes "it must be ..."
    convert: Callable[[Any], Any]
    low: float | None = None
    high: float | None = None
    choices: tuple[str, ...] = ()
    accepts: str = ""

    @property
    def annotation(self) -> str:
        if self.choices:
            return f"Literal[{', '.join(map(json.dumps, self.choices))}]"
        return self.accepts or _union(self.type)


@dataclass(frozen=True)
class Declaration:
    """One option or setting. `unset` says in words what a default of `None` stands for.

    A `neutral` one decides how fast a result comes, or where things are kept, and never what the result is.
    """

    name: str
    default: Any
    domain: Domain
    help: str
    unset: str = ""
    neutral: bool = False

    def check(self, value: Any) -> Any:
        try:
            return self.domain.convert(value)
        except ValueError as error:
            cause = f" ({error})" if error.args else ""
            message = f"{self.name} must be {self.domain.description}{cause}, not {value!r:.80}"
            raise OptionError(message, field=self.name) from None


def declare(default: Any, domain: Domain, help: str, *, unset: str = "", neutral: bool = False) -> Any:
    """A dataclass field that `declarations` can describe."""
    metadata = {"declared": (default, domain, help, unset, neutral)}
    if isinstance(default, dict):
        return field(default_factory=default.copy, metadata=metadata)
    return field(default=default, metadata=metadata)


def declarations(owner: Any) -> dict[str, Declaration]:
    """The declared fields of a dataclass, by name."""
    return {each.name: Declaration(each.name, *each.metadata["declared"]) for each in fields(owner) if each.metadata}


def whole(low: int, high: int) -> Domain:
    def convert(value: Any) -> int:
        if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
            raise ValueError
        return int(value)

    return Domain(int, f"a whole number from {low:,} to {high:,}", convert, low, high)


def number(low: float, high: float) -> Domain:
    def convert(value: Any) -> float:
        if isinstance(value, bool) or not isinstance(value, Real) or not low <= value <= high:  # type: ignore[operator]
            raise ValueError
        return float(value)

    return Domain(float, f"a number from {low:g} to {high:g}", convert, low, high)


def one_of(*choices: str) -> Domain:
    def convert(value: Any) -> str:
        if not isinstance(value, str) or value not in choices:
            raise ValueError
        return value

    return Domain(str, f"one of {', '.join(choices)}", convert, choices=choices)


def instance(description: str, *kinds: type) -> Domain:
    """A value of one of `kinds`, taken as it is."""

    def convert(value: Any) -> Any:
        if not isinstance(value, kinds):
            raise ValueError
        return value

    return Domain(kinds[0], description, convert, accepts=_union(*kinds))


def json_value(description: str, *kinds: type) -> Domain:
    """A value of one of `kinds`, copied through JSON: the caller may change theirs, and a saved session holds it."""

    def convert(value: Any) -> Any:
        if not isinstance(value, kinds):
            raise ValueError
        try:
            return json.loads(json.dumps(dict(value) if isinstance(value, Mapping) else value))
        except (TypeError, ValueError, RecursionError) as error:
            raise ValueError(f"made of what JSON can hold: {error}") from error

    return Domain(kinds[0], description, convert, accepts=_union(*kinds))


def _union(*kinds: type) -> str:
    generic: dict[type, str] = {Mapping: "Mapping[str, Any]", list: "Sequence[Any]"}
    return " | ".join(generic.get(kind, kind.__name__) for kind in kinds)


def _path(value: Any) -> str:
    with suppress(TypeError, UnicodeError):
        if not isinstance(value, bytes) and b"\0" not in os.fsencode(value):
            return os.fsdecode(value)
    raise ValueError


PATH = Domain(str, "a path", _path, accepts="str | PathLike[str]")
BOOLEAN = instance("True or False", bool)
