"""What a tool's schema says of one parameter, for the formats that write strings without quotes."""

import ast
import json
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

_STRING_RULES = {"enum", "const", "pattern", "format", "minLength", "maxLength", "not"}
_TYPE_NAMES = {bool: "boolean", int: "integer", float: "number", list: "array", dict: "object", type(None): "null"}
_MAX_PARTS = 1024
_MAX_DEPTH = 16


@dataclass(frozen=True)
class Parameter:
    """A summary of one parameter's schema.

    `types` is empty if the schema names none. `words` are the strings among the values that it lists.
    """

    types: frozenset[str]
    words: tuple[str, ...]
    takes_any_text: bool
    is_listed: bool
    is_optional: bool

    @classmethod
    def of(cls, name: str, root: dict[str, Any]) -> "Parameter":
        types: set[str] = set()
        words: list[str] = []
        takes_any_text = is_listed = False
        for schema in filter(None, islice(_alternatives(properties_of(root).get(name), root, 0), _MAX_PARTS)):
            kinds = {kind for kind in _as_list(schema.get("type")) if isinstance(kind, str)}
            listed = [schema["const"]] if "const" in schema else _as_list(schema.get("enum", []))
            types |= kinds | {_TYPE_NAMES.get(type(value), "string") for value in listed}
            words += [value for value in listed if isinstance(value, str)]
            takes_any_text |= "string" in kinds and not _STRING_RULES & schema.keys()
            is_listed |= bool(listed)
        return cls(
            frozenset(types), tuple(words), takes_any_text, is_listed, name not in _as_list(root.get("required"))
        )

    @property
    def is_text(self) -> bool:
        return self.types == {"string"}

    def to_json(self, written: str) -> str:
        """The value as JSON: a string exactly as written, unless it reads as something else that the schema admits."""
        try:
            value = _parse(written.strip())
            spelled = json.dumps(value, ensure_ascii=False, allow_nan=False)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return json.dumps(written, ensure_ascii=False)
        kind = _TYPE_NAMES.get(type(value), "string")
        is_admitted = kind in self.types or "string" not in self.types or (kind == "integer" and "number" in self.types)
        if is_admitted and kind != "string" and written not in self.words:
            return spelled
        return json.dumps(written, ensure_ascii=False)


def _parse(written: str) -> Any:
    """Templates write earlier calls in JSON or as Python prints them, and their models do the same."""
    try:
        return json.loads(written)
    except ValueError:
        if written in ("True", "False", "None") or written.startswith(("[", "{")):
            return ast.literal_eval(written)
        raise


def properties_of(schema: dict[str, Any]) -> dict[str, Any]:
    properties = schema.get("properties")
    return properties if isinstance(properties, dict) else {}


def _alternatives(schema: Any, root: dict[str, Any], depth: int) -> Iterator[dict[str, Any] | None]:
    """The plain schemas behind references and unions. Every other part gives None, so that a count bounds the work."""
    if not isinstance(schema, dict) or depth > _MAX_DEPTH:
        yield None
        return
    parts = _as_list(schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf") or [])
    if isinstance(reference := schema.get("$ref"), str):
        target: Any = root
        for key in reference.split("/")[1:]:
            target = target.get(key) if isinstance(target, dict) else None
        parts = [target]
    yield None if parts else schema
    for part in parts:
        yield from _alternatives(part, root, depth + 1)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
