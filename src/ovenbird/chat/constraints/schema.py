"""A caller's JSON Schema: read and checked once, then used to mask tokens and to judge the finished value."""

import functools
import json
import re
from typing import TYPE_CHECKING, Any, NamedTuple

from ovenbird.base.errors import OptionError
from ovenbird.chat.constraints.dialects import definition, plain_form
from ovenbird.chat.constraints.notation import Notation
from ovenbird.chat.constraints.schema_rules import SchemaRules

if TYPE_CHECKING:
    from jsonschema_rs import ValidationError

MAX_CHARACTERS = 1 << 20
MAX_NESTING = 100


class Origin(NamedTuple):
    """Where a schema or a grammar came from: the setting, and what to call it in an error if not by that name."""

    field: str
    label: str = ""

    def error(self, problem: str) -> OptionError:
        return OptionError(f"{self.label or self.field} {problem}", field=self.field)


class Schema:
    """A JSON Schema, checked: it gives a grammar for the values that fit, and validates them."""

    def __init__(self, schema: Any, origin: Origin) -> None:
        import jsonschema_rs

        self.origin = origin
        self._sources: dict[tuple[Notation, bool, str | None], str] = {}
        try:
            self._root = plain_form(schema)
            _check_references(self._root)
            self._validator = jsonschema_rs.Draft202012Validator(self._root, validate_formats=False, offline=True)
        except jsonschema_rs.ValidationError as error:
            raise origin.error(f"is not a valid schema at {_path(error.instance_path)}: {error.message:.200}") from None
        except (ValueError, RecursionError) as error:
            raise origin.error(f"cannot be enforced: {error}") from None

    @staticmethod
    def of(schema: Any, origin: Origin) -> "Schema":
        """From a dict or from text. The schemas that were used last are remembered."""
        try:
            text = schema if isinstance(schema, str) else json.dumps(schema, ensure_ascii=False)
        except RecursionError:
            raise origin.error(f"is nested more than {MAX_NESTING} levels deep") from None
        check_text(text, origin)
        return _read(text, origin)

    def lark(self, notation: Notation, one_line: bool, property: str | None) -> str:
        """The grammar of the values that fit, or of one property's values."""
        key = (notation, one_line, property)
        if key not in self._sources:
            try:
                self._sources[key] = SchemaRules(self._root, notation, one_line).source(property)
            except RecursionError:
                raise self.origin.error("cannot be enforced: it is nested too deeply") from None
            except ValueError as error:
                raise self.origin.error(f"cannot be enforced: {error}") from None
        return self._sources[key]

    def problem(self, value: Any) -> str | None:
        """Why the value does not fit, if it does not."""
        import jsonschema_rs

        try:
            if not self._validator.is_valid(value):
                self._validator.validate(value)
        except jsonschema_rs.ValidationError as error:
            return _explained(error)
        except ValueError as error:  # nested too deeply, or not Unicode
            return str(error)
        return None

    def problem_with_property(self, name: str, value: Any) -> str | None:
        """Why an object cannot have this property, whatever its others are."""
        try:
            for error in self._validator.iter_errors({name: value}):
                if error.instance_path or error.schema_path[-1:] == ["additionalProperties"]:
                    return _explained(error)
        except ValueError as error:
            return str(error)
        return None


def _explained(error: "ValidationError") -> str:
    keyword = error.schema_path[-1] if error.schema_path else "false"
    return f"{keyword!r} fails at {_path(error.instance_path)}: {error.message:.200}"


def check_text(text: str, origin: Origin) -> None:
    if len(text) > MAX_CHARACTERS:
        raise origin.error(f"has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}")
    if not text.isascii() and re.search("[\ud800-\udfff]", text):
        raise origin.error("is not valid Unicode: it has a lone surrogate")


@functools.lru_cache(maxsize=128)
def _read(text: str, origin: Origin) -> Schema:
    try:
        schema = json.loads(text.removeprefix("\ufeff"))
    except (ValueError, RecursionError) as error:
        raise origin.error(f"is not valid JSON: {error}") from None
    if not isinstance(schema, dict) and schema is not True:
        raise origin.error(f"must be a JSON Schema object, not {schema!r:.80}")
    _check_nesting(schema, origin)
    return Schema(schema, origin)


def _check_nesting(schema: Any, origin: Origin) -> None:
    level = [schema]
    for _ in range(MAX_NESTING):
        containers = (item for item in level if isinstance(item, dict | list))
        level = [inner for item in containers for inner in (item.values() if isinstance(item, dict) else item)]
    if level:
        raise origin.error(f"is nested more than {MAX_NESTING} levels deep")


def _check_references(root: dict[str, Any]) -> None:
    """References that lead on and on without entering the value would keep a validator busy for ever."""
    sizes: dict[int, int] = {}

    def size(node: Any, depth: int) -> int:
        if depth > MAX_NESTING:
            raise ValueError(f"a $ref leads back to itself, or through more than {MAX_NESTING} others")
        if not isinstance(node, dict):
            return 1
        if id(node) not in sizes:
            inner = [node[key] for key in ("not", "if", "then", "else") if key in node]
            inner += [
                each for key in ("allOf", "anyOf", "oneOf") if isinstance(node.get(key), list) for each in node[key]
            ]
            inner += node["dependentSchemas"].values() if isinstance(node.get("dependentSchemas"), dict) else []
            inner += [definition(root, node["$ref"])] if "$ref" in node else []
            sizes[id(node)] = 1 + sum(size(each, depth + 1) for each in inner)
        return sizes[id(node)]

    if max(size(node, 0) for node in [root, *root["$defs"].values()]) > MAX_CHARACTERS:
        raise ValueError(f"its $refs expand to more than {MAX_CHARACTERS:,} schemas for one value")


def _path(steps: list[str | int]) -> str:
    return "$" + "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps)[:200]
