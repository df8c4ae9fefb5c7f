"""The settings of a session or of one call, checked by name."""

# ruff: noqa: RUF009 (`_setting` makes a field)

import difflib
import json
import math
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from numbers import Integral, Real
from typing import Any

from ovenbird.base.errors import OptionError

PER_SESSION = ("lora", "lora_scale", "overflow")
MAX_LOGPROBS = 1024
MAX_STOP_STRINGS = 256
_LARGE = 1e6

Check = Callable[[Any], Any]  # returns the value in its plain form, or raises ValueError with what it must be


def _whole(low: int, high: int) -> Check:
    def check(value: Any) -> int:
        if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
            raise ValueError(f"a whole number from {low:,} to {high:,}")
        return int(value)

    return check


def _number(low: float, high: float) -> Check:
    def check(value: Any) -> float:
        if isinstance(value, bool) or not isinstance(value, Real) or not low <= value <= high:  # type: ignore[operator]
            raise ValueError(f"a number from {low:g} to {high:g}")
        return float(value)

    return check


def _typed(description: str, *kinds: type) -> Check:
    """Also copies the value, through JSON: the caller may change theirs, and a saved session must hold it."""

    def check(value: Any) -> Any:
        if not isinstance(value, kinds):
            raise ValueError(description)
        try:
            return json.loads(json.dumps(dict(value) if isinstance(value, Mapping) else value))
        except (TypeError, ValueError, RecursionError) as error:
            raise ValueError(f"{description}, made of what JSON can hold ({error})") from error

    return check


def _stop_strings(value: Any) -> tuple[str, ...]:
    strings = (value,) if isinstance(value, str) else value
    if not isinstance(strings, list | tuple) or not all(isinstance(stop, str) and stop for stop in strings):
        raise ValueError("a string or a list of strings, none of them empty")
    if len(strings) > MAX_STOP_STRINGS:
        raise ValueError(f"at most {MAX_STOP_STRINGS} strings")
    return tuple(strings)


def _biases(value: Any) -> dict[int, float]:
    token, bias = _whole(0, 1 << 31), _number(-math.inf, _LARGE)
    try:
        return {token(int(key) if isinstance(key, str) else key): bias(amount) for key, amount in value.items()}
    except (AttributeError, ValueError, OverflowError):
        raise ValueError("a mapping from token ids to numbers") from None


def _path(value: Any) -> str:
    with suppress(TypeError, UnicodeError):
        if not isinstance(value, bytes) and b"\0" not in os.fsencode(value):
            return os.fsdecode(value)
    raise ValueError("a path")


def _overflow(value: Any) -> str:
    if value not in ("error", "drop_oldest"):
        raise ValueError("'error' or 'drop_oldest'")
    return value


def _setting(default: Any, check: Check) -> Any:
    return field(default=default, metadata={"check": check})


_FLAG = _typed("True or False", bool)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Every setting, with its value where neither the caller nor the model gives one. See docs/python.md."""

    max_tokens: int | None = _setting(None, _whole(0, 1 << 62))
    temperature: float = _setting(0.7, _number(0, _LARGE))
    top_k: int = _setting(0, _whole(0, 1 << 62))
    top_p: float = _setting(1.0, _number(0, 1))
    min_p: float = _setting(0.0, _number(0, 1))
    repeat_penalty: float = _setting(1.0, _number(1 / _LARGE, _LARGE))
    presence_penalty: float = _setting(0.0, _number(-_LARGE, _LARGE))
    frequency_penalty: float = _setting(0.0, _number(-_LARGE, _LARGE))
    logit_bias: Mapping[int, float] | None = _setting(None, _biases)
    seed: int | None = _setting(None, _whole(-(1 << 63), (1 << 64) - 1))
    stop: tuple[str, ...] = _setting((), _stop_strings)
    ignore_eos: bool = _setting(False, _FLAG)
    logprobs: int | None = _setting(None, _whole(0, MAX_LOGPROBS))
    json_schema: Any = _setting(None, _typed("a JSON Schema, as a dict or as text", Mapping, str, bool))
    regex: str | None = _setting(None, _typed("a string", str))
    grammar: str | None = _setting(None, _typed("the text of a GBNF or Lark grammar", str))
    tools: Any = _setting(None, _typed("a list of tool definitions", list, tuple))
    tool_choice: Any = _setting(None, _typed("'auto', 'none', 'required' or a named function", str, Mapping))
    parallel_tool_calls: bool = _setting(True, _FLAG)
    template_options: Mapping[str, Any] | None = _setting(None, _typed("a mapping from names to values", Mapping))
    lora: str | None = _setting(None, _path)
    lora_scale: float = _setting(1.0, _number(-_LARGE, _LARGE))
    overflow: str = _setting("error", _overflow)

    def updated(self, changes: Mapping[str, Any]) -> "Settings":
        """With `changes`, checked. `None` turns off a setting that can be off, and leaves any other as it is."""
        checked = {}
        for name, value in changes.items():
            described = self.__dataclass_fields__.get(name)
            if described is None:
                guess = difflib.get_close_matches(name, self.__dataclass_fields__, n=1)
                raise OptionError(f"there is no setting {name!r}" + (f"; did you mean {guess[0]!r}?" if guess else ""))
            if value is not None:
                try:
                    checked[name] = described.metadata["check"](value)
                except ValueError as error:
                    raise OptionError(f"{name} must be {error}, not {value!r:.80}") from None
            elif described.default in (None, ()):
                checked[name] = described.default
        return replace(self, **checked)

    def changed(self, names: Iterable[str]) -> dict[str, Any]:
        """Those of the named settings that differ from their defaults."""
        return {name: getattr(self, name) for name in names if getattr(self, name) != getattr(Settings, name)}

    def for_call(self, changes: Mapping[str, Any]) -> "Settings":
        for name in PER_SESSION:
            if name in changes:
                raise OptionError(f"{name} lasts for a whole session; give it to Engine.session()")
        updated = self.updated(changes)
        return replace(updated, seed=self.seed) if updated.seed is None else updated
