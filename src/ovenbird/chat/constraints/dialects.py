"""One plain form for the JSON Schemas that people bring: any draft, OpenAPI's additions, and common slips.

The plain form is draft 2020-12 with no annotations, in which every `$ref` is `#/$defs/NUMBER`.
"""

import re
from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

Node = dict[str, Any] | bool

_SCHEMAS = {"items", "contains", "additionalProperties", "propertyNames", "not", "if", "then", "else"}
_SCHEMAS |= {"unevaluatedItems", "unevaluatedProperties"}
_SCHEMA_LISTS = {"allOf", "anyOf", "oneOf", "prefixItems"}
_SCHEMA_MAPS = {"properties", "patternProperties", "dependentSchemas"}
_VALUES = {"type", "enum", "const", "required", "dependentRequired", "pattern", "format", "uniqueItems", "multipleOf"}
_VALUES |= {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}
_COUNTS = {bound + what for bound in ("min", "max") for what in ("Length", "Items", "Properties", "Contains")}
_BASE = "file:///schema"  # only a name, against which `$id`s are resolved: nothing is read

_PATTERN_PIECE = re.compile(r"\\[pPux]\{[^}]*\}|\\.|\[(?:\[:\^?\w+:\]|\\.|[^\]\\])*\]|\{\d+(?:,\d*)?\}|[{}]", re.DOTALL)
_SET_PIECE = re.compile(r"-?\\[dDwWsS]-?|\\.", re.DOTALL)


def plain_form(schema: Node) -> dict[str, Any]:
    """Raises `ValueError` for a reference that leads nowhere."""
    return _Reader(schema).read()


def definition(root: dict[str, Any], reference: str) -> Node:
    return root["$defs"][reference.removeprefix("#/$defs/")]


class _Reader:
    def __init__(self, root: Node) -> None:
        self._root = root
        self._named: dict[str, Any] = {_BASE: root}
        self._bases: dict[int, str] = {}
        self._targets: list[Any] = []
        self._numbers: dict[int, int] = {}
        self._index(root, _BASE)

    def read(self) -> dict[str, Any]:
        root = self._node({"allOf": [self._root]} if isinstance(self._root, bool) else self._root)
        # Reading one target may add others to the list.
        root["$defs"] = {str(number): self._node(target) for number, target in enumerate(self._targets)}
        return root

    def _index(self, value: Any, base: str) -> None:
        if isinstance(value, dict):
            if isinstance(name := value.get("$id", value.get("id")), str):
                address = urljoin(base, name).removesuffix("#")
                self._named.setdefault(address, value)
                base = urldefrag(address).url
            if isinstance(name := value.get("$anchor", value.get("$dynamicAnchor")), str):
                self._named.setdefault(f"{base}#{name}", value)
            self._bases[id(value)] = base
        if isinstance(value, dict | list):
            for inner in value.values() if isinstance(value, dict) else value:
                self._index(inner, base)

    def _node(self, source: Any) -> Any:
        """What is malformed stays so, for the validator to name."""
        if not isinstance(source, dict):
            return source
        node: dict[str, Any] = {}
        for key, value in _upgraded(source).items():
            if key in _SCHEMAS:
                node[key] = self._node(value)
            elif key in _SCHEMA_LISTS and isinstance(value, list):
                node[key] = [self._node(inner) for inner in value]
            elif key in _SCHEMA_MAPS and isinstance(value, dict):
                rename = _strict_pattern if key == "patternProperties" else str
                node[key] = {rename(name): self._node(inner) for name, inner in value.items()}
            elif key in ("$dynamicRef", "$recursiveRef"):
                raise ValueError(f"{key} is not supported; use $ref")
            elif key == "$ref":
                node["$ref"] = self._reference(value, self._bases[id(source)])
            elif key in _COUNTS:
                node[key] = int(value) if isinstance(value, float) and value.is_integer() else value
            elif key in _VALUES or key in _SCHEMA_LISTS or key in _SCHEMA_MAPS:
                node[key] = value
        if source.get("nullable") is True:
            return {"anyOf": [node, {"type": "null"}]}
        return node

    def _reference(self, reference: Any, base: str) -> str:
        try:
            target = self._resolve(reference, base)
        except (LookupError, TypeError, ValueError, AttributeError):
            raise ValueError(f"the $ref {reference!r:.120} leads to nothing in this schema") from None
        if id(target) not in self._numbers:
            self._numbers[id(target)] = len(self._targets)
            self._targets.append(target)
        return f"#/$defs/{self._numbers[id(target)]}"

    def _resolve(self, reference: str, base: str) -> Any:
        address, _, fragment = reference.partition("#")
        address = urljoin(base, address)
        if fragment and not fragment.startswith("/"):
            return self._named[f"{address}#{fragment}"]
        target = self._named[address]
        for step in unquote(fragment).split("/")[1:]:
            target = target[int(step) if isinstance(target, list) else step.replace("~1", "/").replace("~0", "~")]
        return target


def _upgraded(source: dict[str, Any]) -> dict[str, Any]:
    """One level of a schema, in the words of draft 2020-12."""
    node = {key: value for key, value in source.items() if value is not None or key == "const"}
    if isinstance(node.get("items"), list):
        node["prefixItems"] = node.pop("items")
        node["items"] = node.get("additionalItems", True)
    if node.get("prefixItems") == []:
        del node["prefixItems"]
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(node.get(exclusive), bool) and node.pop(exclusive) and bound in node:
            node[exclusive] = node.pop(bound)
    if isinstance(dependencies := node.get("dependencies"), dict):
        node["dependentRequired"] = {name: each for name, each in dependencies.items() if isinstance(each, list)}
        node["dependentSchemas"] = {name: each for name, each in dependencies.items() if not isinstance(each, list)}
    if isinstance(node.get("required"), bool):  # draft 3, in which a property says so itself
        del node["required"]
    if isinstance(properties := node.get("properties"), dict) and isinstance(node.get("required", []), list):
        marked = [name for name, each in properties.items() if isinstance(each, dict) and each.get("required") is True]
        if marked:
            node["required"] = node.get("required", []) + marked
    for key in ("type", "required"):
        if isinstance(node.get(key), list) and all(isinstance(name, str) for name in node[key]):
            node[key] = list(dict.fromkeys(node[key]))
    if isinstance(node.get("pattern"), str):
        node["pattern"] = _strict_pattern(node["pattern"])
    return node


def _strict_pattern(pattern: str) -> str:
    r"""JavaScript and Python forgive `[\w-.]` and a lone brace, and Python has `\Z`."""

    def in_set(piece: re.Match[str]) -> str:
        return piece[0] if len(piece[0]) == 2 else piece[0].replace("-", r"\-")

    def outside(piece: re.Match[str]) -> str:
        if piece[0].startswith("["):
            return _SET_PIECE.sub(in_set, piece[0])
        return {"{": r"\{", "}": r"\}", r"\Z": "$"}.get(piece[0], piece[0])

    return _PATTERN_PIECE.sub(outside, pattern)
