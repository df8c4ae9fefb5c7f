"""Typed, checked access to settings from an untrusted file: GGUF metadata, or a checkpoint's JSON."""

import reprlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from ovenbird.base.errors import ModelError

MAX_COUNT = 1 << 24
_FLOAT32_MAX = float(np.finfo(np.float32).max)


class UnsupportedError(ModelError):
    """The file is sound, but it is of a variant that is not implemented."""


class Fields:
    """A file's settings, with a getter for each type.

    Each getter raises a `ModelError` that names the file and the field. A field without a default is required.
    """

    def __init__(self, source: object, values: Mapping[str, Any], prefix: str = "") -> None:
        self.source = source
        self.values = values
        self.prefix = prefix

    def __contains__(self, key: str) -> bool:
        return self.values.get(self.prefix + key) is not None

    def items(self) -> list[tuple[str, Any]]:
        """The fields that are set, unchecked."""
        own = {
            key.removeprefix(self.prefix): value for key, value in self.values.items() if key.startswith(self.prefix)
        }
        return [(key, value) for key, value in own.items() if value is not None]

    def spelling(self, *keys: str) -> str:
        """Whichever name a field has here, or the last one."""
        return next((key for key in keys if key in self), keys[-1])

    def count(self, key: str, default: int | None = None, *, least: int = 1, most: int = MAX_COUNT) -> int:
        value = self._scalar(key, default)
        if type(value) is not int or not least <= value <= most:
            raise self._wrong(key, value, f"a whole number from {least} to {most:,}")
        return value

    def divisor(self, key: str, whole: int, default: int | None = None) -> int:
        value = self.count(key, default)
        if whole % value:
            raise self._wrong(key, value, f"a divisor of {whole}")
        return value

    def number(self, key: str, default: float | None = None, *, least: float = 1e-30) -> float:
        value = self._scalar(key, default)
        if type(value) not in (int, float) or not least <= value <= _FLOAT32_MAX:
            raise self._wrong(key, value, "a positive number" if least > 0 else f"a number of at least {least:g}")
        return float(value)

    def flag(self, key: str, default: bool | None = None) -> bool:
        value = self._scalar(key, default)
        if type(value) not in (bool, int) or value not in (0, 1):
            raise self._wrong(key, value, "true or false")
        return bool(value)

    def choice(self, key: str, known: Collection[str], default: str | None = None) -> str:
        value = self._scalar(key, default)
        if not isinstance(value, str) or value not in known:
            raise self.unsupported(f"{self.prefix}{key} = {reprlib.repr(value)}", f"use one of {', '.join(known)}")
        return value

    def is_list(self, key: str) -> bool:
        value = self.values.get(self.prefix + key)
        return isinstance(value, Sequence | np.ndarray) and not isinstance(value, str)

    def entry(self, key: str, length: int, index: int) -> "Fields":
        """One value of a list that must have `length`. It is read from the result, under the key ""."""
        if not self.is_list(key) or len(self.values[self.prefix + key]) != length:
            raise self._wrong(key, self.values.get(self.prefix + key), f"a list of {length} values")
        name = f"{self.prefix}{key}[{index}]"
        return Fields(self.source, {name: self.values[self.prefix + key][index]}, name)

    def entries(self, key: str, length: int) -> list["Fields"]:
        return [self.entry(key, length, index) for index in range(length)]

    def counts(self, key: str, length: int | None = None, *, most: int = MAX_COUNT) -> list[int]:
        """A list of whole numbers from 0. Without a `length` it may have any, or be absent."""
        if length is None and key not in self:
            return []
        if not self.is_list(key):
            raise self._wrong(key, self.values.get(self.prefix + key), "a list")
        entries = self.entries(key, len(self.values[self.prefix + key]) if length is None else length)
        return [entry.count("", least=0, most=most) for entry in entries]

    def section(self, key: str) -> "Fields":
        """A nested object, which may be absent."""
        nested = self._scalar(key, {})
        if not isinstance(nested, Mapping):
            raise self._wrong(key, nested, "an object")
        prefix = f"{self.prefix}{key}."
        return Fields(self.source, {prefix + name: value for name, value in nested.items()}, prefix)

    def refuse(self, *keys: str) -> None:
        """Refuse the variants that switch on any of these fields."""
        for key in keys:
            value = self._scalar(key, False)
            if self.is_list(key) or value:
                raise self.unsupported(f"{self.prefix}{key} = {reprlib.repr(value)}")

    def unsupported(self, what: str, advice: str = "docs/models.md lists what is") -> ModelError:
        return UnsupportedError(f"{self.source}: {what} is not supported; {advice}")

    def damaged(self, problem: str) -> ModelError:
        return ModelError(f"{self.source}: {problem}; download or convert the model again")

    def _scalar(self, key: str, default: Any) -> Any:
        value = self.values[self.prefix + key] if key in self else default
        if value is None:
            raise self.damaged(f"the field {self.prefix}{key} is missing")
        return value.item() if isinstance(value, np.generic) else value

    def _wrong(self, key: str, value: object, wanted: str) -> ModelError:
        return self.damaged(f"the field {self.prefix}{key} must be {wanted}, not {reprlib.repr(value)}")
