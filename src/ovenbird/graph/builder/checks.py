"""What the builder functions share."""

from ovenbird.base.errors import GraphError
from ovenbird.graph.node import Axis, DType, Node


def require(condition: object, rule: str, *nodes: Node) -> None:
    if not condition:
        raise GraphError(f"{rule}; got {', '.join(map(repr, nodes))}" if nodes else rule)


def require_floats(op: str, *nodes: Node) -> None:
    require(all(node.dtype == DType.F32 for node in nodes), f"{op} takes float32 values", *nodes)


def require_ids(op: str, ids: Node) -> None:
    require(ids.dtype == DType.I32, f"{op} takes int32 indices", ids)


def require_tokens(op: str, *nodes: Node) -> None:
    require_floats(op, *nodes)
    require(all(node.dynamic_axis == Axis.TOKENS for node in nodes), f"{op} needs the token axis first", *nodes)
