"""What several schemas demand of one value together, once `$ref`, `allOf`, `anyOf` and `oneOf` are spelled out."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

from ovenbird.chat.constraints.dialects import Node, definition

_KEYWORDS = {
    "object": {"properties", "required", "additionalProperties", "patternProperties", "propertyNames"},
    "array": {"items", "prefixItems", "minItems", "maxItems", "uniqueItems"},
    "string": {"pattern", "minLength", "maxLength"},
    "number": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
}
_TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
_SCALAR_KEYWORDS = {"type", *_KEYWORDS["string"], *_KEYWORDS["number"]}


class Conjunction:
    """Schemas that must all hold. `excluded` are schemas that must not, and are heeded where that is simple."""

    def __init__(self, nodes: Sequence[dict[str, Any]], excluded: Sequence[Node]) -> None:
        self.nodes = nodes
        self._excluded = [node for node in [*excluded, *self.all("not")] if isinstance(node, dict)]

    def all(self, keyword: str) -> list[Any]:
        return [node[keyword] for node in self.nodes if keyword in node]

    def bounds(self, what: str) -> tuple[int, int | None]:
        """Of "Length", "Items" or "Properties"."""
        return max(self.all("min" + what), default=0), min(self.all("max" + what), default=None)

    def types(self) -> list[str]:
        """A schema that names no type, but has the keywords of one, means that type."""
        allowed = set(_TYPES)
        for named in self.all("type"):
            allowed &= _type_set(named)
        if not self.all("type"):
            meant = [name for name, keywords in _KEYWORDS.items() if any(keywords & node.keys() for node in self.nodes)]
            allowed = _type_set(meant) or allowed
        for node in self._excluded:
            if node.keys() <= {"type"}:
                allowed -= _type_set(node.get("type", _TYPES))
        if "number" in allowed:
            allowed.discard("integer")
        return [name for name in _TYPES if name in allowed]

    def choices(self) -> list[Any] | None:
        """The values that `enum` and `const` leave, if there is either."""
        lists = [values for node in self.nodes for values in _listed(node)]
        if not lists:
            return None
        conditions: list[Node] = [{key: node[key] for key in _SCALAR_KEYWORDS & node.keys()} for node in self.nodes]
        conditions += [{"enum": values} for values in lists[1:]]
        if excluded := self.excluded_values():
            conditions.append({"not": {"enum": excluded}})
        return list(filter(_validator({"allOf": conditions}).is_valid, lists[0]))

    def excluded_values(self) -> list[Any]:
        return [value for node in self._excluded if len(node) == 1 for values in _listed(node) for value in values]

    def required(self) -> list[str]:
        names = [name for names in self.all("required") for name in names]
        for name in names:  # grows meanwhile
            for dependencies in self.all("dependentRequired"):
                names += [other for other in dependencies.get(name, ()) if other not in names]
        return names

    def names(self) -> list[str]:
        """The properties that are spoken of, in order."""
        conditional = [*self.all("then"), *self.all("else")]
        conditional += [node for nodes in self.all("dependentSchemas") for node in nodes.values()]
        names = [name for properties in self.all("properties") for name in properties] + self.required()
        names += [name for node in conditional if isinstance(node, dict) for name in node.get("properties", ())]
        return list(dict.fromkeys(names))

    def property(self, name: str) -> list[Node]:
        """The schemas of a property's value."""
        if {"required": [name]} in self._excluded:
            return [False]
        schemas = []
        for node in self.nodes:
            own = [each for pattern, each in node.get("patternProperties", {}).items() if _matches(pattern, name)]
            if name in node.get("properties", ()):
                own.insert(0, node["properties"][name])
            schemas += own or [node.get("additionalProperties", True)]
        return schemas

    def unnamed_property(self, pattern: str | None) -> list[Node]:
        """The schemas of a value whose key matches one of `patternProperties`, or none of them."""
        schemas = [
            node.get("patternProperties", {}).get(pattern, node.get("additionalProperties", True))
            for node in self.nodes
        ]
        is_unevaluated = pattern is None and not self.all("additionalProperties")
        return schemas + self.all("unevaluatedProperties") if is_unevaluated else schemas

    def item(self, index: int) -> list[Node]:
        """The schemas of an array's item."""
        schemas = []
        for node in self.nodes:
            if index < len(node.get("prefixItems", ())):
                schemas.append(node["prefixItems"][index])
            elif "items" in node:
                schemas.append(node["items"])
        return schemas or self.all("unevaluatedItems")


def alternatives(root: dict[str, Any], schemas: Sequence[Node]) -> Iterator[Conjunction | None]:
    """Each way to satisfy all of `schemas`, or None for a way that fails. `oneOf` is taken for `anyOf`, nearly."""
    stack: list[tuple[list[Node], list[dict[str, Any]], list[Node]]] = [(list(schemas), [], [])]
    while stack:
        pending, nodes, excluded = stack.pop()
        if not pending:
            yield Conjunction(nodes, excluded)
            continue
        node, *rest = pending
        if node is False:
            yield None
        elif node is True or any(node is seen for seen in nodes):
            stack.append((rest, nodes, excluded))
        elif branches := node.get("any"):
            for branch in reversed(branches):
                rivals = [rival for rival in node["rivals"] if rival is not branch]
                stack.append(([branch, *rest], nodes, excluded + rivals))
        else:
            stack.append(([*_parts(root, node), *rest], [*nodes, node], excluded))


def _parts(root: dict[str, Any], node: dict[str, Any]) -> Iterator[Node]:
    """The other schemas that apply to the same value. A choice is {"any": branches, "rivals": some of them}."""
    for keyword, value in node.items():
        if keyword == "$ref":
            yield definition(root, value)
        elif keyword == "allOf":
            yield from value
        elif keyword == "anyOf":
            yield {"any": value, "rivals": []}
        elif keyword == "oneOf":
            simple = [each for each in value if isinstance(each, dict) and each.keys() in ({"required"}, {"type"})]
            yield {"any": value, "rivals": simple}


def _type_set(named: str | Sequence[str]) -> set[str]:
    names = {named} if isinstance(named, str) else set(named)
    return names | {"integer"} if "number" in names else names


def _listed(node: dict[str, Any]) -> list[list[Any]]:
    return [node[key] if key == "enum" else [node[key]] for key in ("enum", "const") if key in node]


def _validator(schema: Node) -> Any:
    import jsonschema_rs

    return jsonschema_rs.Draft202012Validator(schema, offline=True)


@functools.lru_cache(maxsize=256)
def _pattern_validator(pattern: str) -> Any:
    return _validator({"pattern": pattern})


def _matches(pattern: str, text: str) -> bool:
    return _pattern_validator(pattern).is_valid(text)
