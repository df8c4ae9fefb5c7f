"""A checkpoint's config.json, of which nothing that matters may go unread."""

import reprlib
from collections.abc import Iterator, Mapping
from typing import Any

from ovenbird.formats.fields import Fields

_SHARED_DEFAULTS = {"is_causal": True}  # transformers heeds these in a model of any type


class _Recording(Mapping[str, Any]):
    def __init__(self, values: Mapping[str, Any]) -> None:
        self.plain = dict(values)
        self.read: set[str] = set()

    def __getitem__(self, key: str) -> Any:
        self.read.add(key)
        return self.plain[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self.plain)

    def __len__(self) -> int:
        return len(self.plain)


class Config(Fields):
    """A text model's settings over transformers' `defaults` for its type, with a record of which were read.

    A field among the defaults is one that changes the model's result. If a conversion does not read it, then only its
    default is implemented, and any other value is refused. Published checkpoints also carry many fields that
    transformers never looks at. Those are in no type's defaults, and do no harm.
    """

    def __init__(self, source: object, values: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
        self.defaults = {**_SHARED_DEFAULTS, **defaults}
        self._record = _Recording({**self.defaults, **values})
        super().__init__(source, self._record)

    def update(self, values: Mapping[str, Any]) -> None:
        self._record.plain.update(values)

    def skip(self, *keys: str) -> None:
        """Declare that these fields have no effect on this model."""
        self._record.read.update(keys)

    def spelling(self, *keys: str) -> str:
        self.skip(*keys)  # the others are overruled
        return super().spelling(*keys)

    def check_leftovers(self) -> None:
        for key, default in self.defaults.items():
            value = self._record.plain[key]
            is_default = value == default or not (value or default)  # null, false, 0 and [] all say "off"
            if key not in self._record.read and value is not None and not is_default:
                raise self.unsupported(f"{key} = {reprlib.repr(value)}")
